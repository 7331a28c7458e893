import gc
import os

import pytest
from fake_device import FakeDevice
from hypothesis import HealthCheck, settings

# Before JAX loads: with libtpu installed, it would otherwise ask the cloud's metadata server for a TPU.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
# Each program runs once or twice, so compiling it is most of its time.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)
# No test asserts how fast a kernel is, and on a busy machine each timing would take its full 8 s.
os.environ["MAXAGENT_TIMING_SECONDS"] = "0.1"
# A developer's own key must not make the tests call a real model.
for name in [name for name in os.environ if name.startswith(("GEMINI_", "GOOGLE_", "OPENAI_"))]:
    del os.environ[name]

gc.set_threshold(20_000)  # With PyTorch and JAX loaded, each full collection takes a good part of a second.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def device(tmp_path, monkeypatch):
    return FakeDevice(tmp_path / "device", monkeypatch)

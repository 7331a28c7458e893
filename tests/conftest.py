import gc
import os
import random
import secrets
import sys

import pytest
from fake_device import FakeDevice
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from maxagent.judge.protocol.quick_compile import QUICK_COMPILE_ENVIRONMENT

# Before JAX loads: with libtpu installed, it would otherwise ask the cloud's metadata server for a TPU.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
# Each program runs once or twice, so compiling it is most of its time.
os.environ["XLA_FLAGS"] = QUICK_COMPILE_ENVIRONMENT["XLA_FLAGS"] + " --xla_backend_optimization_level=0"
# No test asserts how fast a kernel is, and on a busy machine each timing would take its full 8 s.
os.environ["MAXAGENT_TIMING_SECONDS"] = "0.1"
# The idle threads of PyTorch and NumPy would spin, on cores that other tests need.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="16")
# A developer's own key must not make the tests call a real model.
for name in [name for name in os.environ if name.startswith(("GEMINI_", "GOOGLE_", "OPENAI_"))]:
    del os.environ[name]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis would parse each of our modules for constants to try, so any edit or import could change its examples.
providers.is_local_module_file = lambda path: False

# The judge draws its secret with this, and a migrated model its default seed. No test should pass or fail by chance.
_SEEDED_BITS = random.Random(0)
secrets.randbits = _SEEDED_BITS.getrandbits


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    """Each fixture and each test gets the same draws, whatever ran before it."""
    _SEEDED_BITS.seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    _SEEDED_BITS.seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay. The garbage collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    # A test that runs the tests of a migration needs none of the plugins, which are slow to import.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if "jax" in sys.modules:
        from maxagent.sandbox.worker.lowering import share_contexts

        share_contexts()


@pytest.fixture
def device(tmp_path, monkeypatch):
    return FakeDevice(tmp_path / "device", monkeypatch)

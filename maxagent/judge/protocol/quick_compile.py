"""XLA's options for programs that run on the CPU a few times and are never timed. They cut compiling to a third."""

import importlib.metadata
from typing import Any

QUICK_COMPILE: dict[str, Any] = {
    "xla_backend_optimization_level": 1,  # At 0, a large program runs several times slower.
    "xla_cpu_parallel_codegen_split_count": 1,
}
# Later releases lack this option, and XLA aborts on one that it does not know.
if any(jaxlib.version.startswith("0.10.") for jaxlib in importlib.metadata.distributions(name="jaxlib")):
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False
# The same, for every program of a process.
QUICK_COMPILE_ENVIRONMENT = {
    "XLA_FLAGS": " ".join(f"--{name}={value}".lower() for name, value in QUICK_COMPILE.items())
}

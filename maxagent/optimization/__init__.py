"""From a whole model to its hot spots, and from their kernels back into the model."""

from maxagent.optimization.optimizing import OptimizeResult, optimize
from maxagent.optimization.profiling import profile
from maxagent.optimization.records import Profile

__all__ = ["OptimizeResult", "Profile", "optimize", "profile"]

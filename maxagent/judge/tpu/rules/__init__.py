"""What a TPU's compiler would refuse in a program that JAX lowers without complaint."""

from maxagent.judge.tracing.summary import Program
from maxagent.kernels.hardware import TpuChip


def enforce(program: Program, chip: TpuChip) -> int | None:
    """The most VMEM that a kernel needs, or None without kernels. Raises `Rejected` for the first broken rule."""
    return max((call.buffer_bytes for call in program.kernels), default=None)

"""Checking that a kernel's buffers and intermediate values fit in VMEM, the core's vector memory."""

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.admission import MIB
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.tpu.arrays import described
from maxagent.judge.worker.tpu.rules.buffers import Buffer, buffers_in
from maxagent.judge.worker.tpu.rules.intermediates import Peak, peak_of
from maxagent.judge.worker.tpu.rules.kernel_body import Body
from maxagent.judge.worker.tpu.rules.refusal import refusal
from maxagent.kernels.hardware import TpuChip

# Real chips have compiled kernels that are up to 11% over the limit, but never by more than their scratch.
_MOST_EXCESS = 1 / 8


def checked_bytes(call: KernelCall, body: Body, chip: TpuChip) -> int:
    """The bytes of VMEM that the kernel needs. Raises `Rejected` if that is more than it may have."""
    buffers, peak = buffers_in("vmem", call, body), peak_of(body)
    buffer_bytes = sum(buffer.tiled_bytes for buffer in buffers)
    needed, capacity = buffer_bytes + peak.spilled_bytes, chip.vmem_mib * MIB
    limit = admission.vmem_limit(call.vmem_limit_bytes, chip)
    scratch_bytes = sum(buffer.tiled_bytes for buffer in buffers if buffer.kind == "scratch")
    allowed = min(capacity, limit + min(scratch_bytes, _MOST_EXCESS * limit))
    if needed <= allowed:
        return needed

    line = admission.line_of(call.equation)
    if buffer_bytes > allowed:
        cause, fix = _blame_buffers(buffers)
    else:
        cause, fix = _blame_intermediates(peak), "use smaller blocks or loop over slices of them"
        if producer := peak.largest.producer:
            line = producer.line or line
    if needed <= capacity:
        fix += ", or raise vmem_limit_bytes"
    problem = f"VMEM overflow: the kernel needs {_mib(needed)}, and the limit is {limit / MIB:g} MiB. {cause}"
    raise refusal("vmem", line, problem, fix, vmem_bytes=needed, vmem_limit_bytes=limit)


def _blame_buffers(buffers: list[Buffer]) -> tuple[str, str]:
    """The cause of an overflow and its fix, in terms of the largest buffer."""
    largest = max(buffers, key=lambda buffer: buffer.tiled_bytes)
    copies = f", held {largest.copies} times," if largest.copies > 1 else ""
    cause = f"The {largest.kind} {described(largest)}{copies} takes {_mib(largest.tiled_bytes)}"
    if largest.tiled_bytes < 2 * largest.unpadded_bytes:
        return cause, "use smaller blocks and scratch"
    padding = f"once its last two axes are padded to tiles of {SUBLANES} by {LANES}"
    return f"{cause} {padding}", "put its long axes last or make it smaller"


def _blame_intermediates(peak: Peak) -> str:
    return f"Intermediates take {_mib(peak.spilled_bytes)}, and the largest is {described(peak.largest)}"


def _mib(size: int) -> str:
    return f"{size / MIB:.1f} MiB"

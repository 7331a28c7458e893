"""Describing a kernel to the cost model."""

from dataclasses import replace

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.pipeline import BlockTraffic, KernelSummary, StepCycles
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.tpu.kernel_time import copies
from maxagent.judge.worker.tpu.kernel_time.step_cycles import step_cycles
from maxagent.kernels.hardware import TpuChip


def summarise_with_cycles(call: KernelCall, cycles: StepCycles) -> KernelSummary:
    """The summary of a kernel whose cycles are known. Each copy is charged for the bytes of its elements alone."""
    walk = call.walk
    return KernelSummary(
        compute=cycles,
        flops=walk.flops,
        matrix_flops=walk.matrix_flops,
        inputs=[BlockTraffic(use.moved, use.is_double_buffered) for use in call.inputs],
        outputs=[BlockTraffic(use.moved, use.is_double_buffered) for use in call.outputs],
        copied_bytes=walk.copied_bytes,
        unoverlapped_flops=walk.unoverlapped_flops,
        stalls=walk.stalls,
        parallel_steps=call.parallel_steps,
        runs_per_device=call.repeats / call.devices,
    )


def summarise_from_jaxpr(call: KernelCall, chip: TpuChip, rates: TpuRates, fitted: FittedConstants) -> KernelSummary:
    """The summary of a kernel that no compiler has seen. Its copies are charged for their overheads too."""
    summary = summarise_with_cycles(call, step_cycles(call, chip, fitted))
    blocks = copies.block_traffic(call)
    return replace(
        summary,
        inputs=blocks[: len(call.inputs)],
        outputs=blocks[len(call.inputs) :],
        copied_bytes=copies.manual_copy_bytes(call, rates),
    )

"""The time of one Pallas kernel, whose pipeline overlaps each grid step's computation with other steps' copies."""

from dataclasses import dataclass, field

import numpy as np

from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, TpuRates
from maxagent.judge.cost_model.tpu.units import UnitUsage
from maxagent.judge.protocol.diagnosis import Bound


@dataclass(frozen=True)
class StepCycles:
    """The cycles for which a core computes at each step of a kernel's grid, and its units' usage, if known."""

    cycles: np.ndarray
    usage: UnitUsage | None
    blind_spots: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class BlockTraffic:
    """The bytes that the pipeline copies for one operand at each grid step."""

    moved: np.ndarray
    is_double_buffered: bool


@dataclass(frozen=True)
class KernelSummary:
    """All that the model needs to know about a kernel. Each array has an entry for each grid step."""

    compute: StepCycles
    flops: np.ndarray
    matrix_flops: np.ndarray
    inputs: list[BlockTraffic]
    outputs: list[BlockTraffic]
    # The next three describe the copies that the kernel starts itself, outside the pipeline.
    copied_bytes: np.ndarray
    unoverlapped_flops: np.ndarray  # The work that is done while none of those copies is under way.
    stalls: np.ndarray  # The waits after which none of those copies is under way.
    parallel_steps: int
    runs_per_device: float

    @property
    def grid_steps(self) -> int:
        return len(self.flops)


def kernel_seconds(kernel: KernelSummary, rates: TpuRates, chip_cores: int) -> dict[Bound, float]:
    """The time of one run, split by what sets the pace.

    Each grid step takes the longer of its computation and the copies that overlap with it.
    """
    cores = min(chip_cores, kernel.parallel_steps) or 1
    at_peak = kernel.matrix_flops * chip_cores / rates.peak_flops_per_second
    computing = np.maximum(kernel.compute.cycles * rates.seconds_per_bundle, at_peak) / cores

    overlapped_bytes, exposed_bytes = _pipeline_traffic(kernel)
    moving = (overlapped_bytes + kernel.copied_bytes) / rates.bytes_per_second
    waiting = np.where(overlapped_bytes > 0, DMA_LATENCY_SECONDS / cores, 0.0)

    # A kernel that makes its own copies overlaps only the work that it does while one is under way.
    between_copies = computing * kernel.unoverlapped_flops / np.maximum(kernel.flops, 1)
    unoverlapped = np.where(kernel.copied_bytes > 0, between_copies, 0.0)
    is_compute_bound = computing - unoverlapped >= moving + waiting

    pipeline_stalls = 2 if exposed_bytes else 0  # Nothing hides the first fetch and the last write.
    stalling = (kernel.stalls.sum() / cores + pipeline_stalls) * DMA_LATENCY_SECONDS
    return {
        "compute": float(np.where(is_compute_bound, computing, unoverlapped).sum()),
        "memory": float(moving[~is_compute_bound].sum() + exposed_bytes / rates.bytes_per_second),
        "latency": float(waiting[~is_compute_bound].sum() + stalling),
    }


def _pipeline_traffic(kernel: KernelSummary) -> tuple[np.ndarray, float]:
    """The bytes that move during each step, and the total of those that no step hides."""
    overlapped, exposed = np.zeros(kernel.grid_steps), 0.0
    # A step fetches the next one's inputs, and writes back the outputs of the one before.
    for operands, hiding_steps in ((kernel.inputs, slice(None, -1)), (kernel.outputs, slice(1, None))):
        for operand in operands:
            if operand.is_double_buffered:
                exposed += operand.moved[0]
                overlapped[hiding_steps] += operand.moved[1:]
            else:
                exposed += operand.moved[0] + operand.moved[1:].sum()
    return overlapped, exposed

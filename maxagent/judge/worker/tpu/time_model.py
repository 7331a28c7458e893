"""The TPU time model. `docs/speed.md` gives the method, and its error against published timings.

A step's cycles and XLA's time come from the jaxpr, or from libtpu where that is installed. All else is shared.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, TpuRates
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis.summary import KernelCall, ProgramSummary
from maxagent.kernels.hardware import TpuChip


@dataclass(frozen=True)
class StepCycles:
    """How long a core computes at each step of a kernel's grid, and what the diagnosis says of its units."""

    cycles: np.ndarray
    diagnosis: dict[str, Any] = field(default_factory=dict)
    blind_spots: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class OutsideTime:
    """The time of the operations that are left to XLA. `seconds` includes that of the transfers between devices."""

    seconds: float
    link_seconds: float
    traffic_seconds: float  # However well prefetches overlap, the program takes this long.
    bound: str
    blind_spots: set[str] = field(default_factory=set)


@dataclass
class Estimate:
    """`parts` splits the time by what sets the pace: compute, memory, latency, links, or operations left to XLA."""

    parts: dict[str, float]
    blind_spots: set[str] = field(default_factory=set)
    diagnosis: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def estimate_program(
    program: ProgramSummary, steps: Sequence[StepCycles], around: OutsideTime, chip: TpuChip, task: Task
) -> Estimate:
    """The kernels one after another, and the XLA operations around them. `steps` has an entry for each kernel."""
    pace = TpuRates.of(chip, task.dtype)
    parts: dict[str, float] = collections.defaultdict(
        float, xla=around.seconds - around.link_seconds, links=around.link_seconds
    )
    total = Estimate(parts, program.blind_spots | around.blind_spots)
    longest = 0.0
    for call, step in zip(program.kernels, steps, strict=True):
        own = estimate_kernel(call, step, pace, chip.cores)
        total.blind_spots |= own.blind_spots
        turns = call.repeats / call.devices
        for part, seconds in own.parts.items():
            parts[part] += turns * seconds
        if turns * own.seconds > longest:
            longest, total.diagnosis = turns * own.seconds, own.diagnosis
    # Even a program that XLA folds away must write its outputs.
    written = sum(spec.nbytes for spec in task.full.outputs) / chip.devices / pace.bytes_per_second
    parts["memory"] += max(0.0, max(written, around.traffic_seconds) + DMA_LATENCY_SECONDS - total.seconds)
    bound = max(parts, key=lambda part: parts[part])
    total.diagnosis = {
        "bound": around.bound if bound == "xla" else bound,
        "time_shares": {part: round(seconds / total.seconds, 3) for part, seconds in parts.items() if seconds},
        **total.diagnosis,
    }
    return total


def estimate_kernel(call: KernelCall, step: StepCycles, pace: TpuRates, chip_cores: int) -> Estimate:
    """Each grid step takes the longer of its computation and the copies that the pipeline overlaps with it."""
    walk, steps = call.walk, call.walk.grid.steps
    cores = min(chip_cores, steps) if call.has_parallel_axis else 1
    at_peak = walk.matrix_flops * chip_cores / pace.peak_flops_per_second
    computing = np.maximum(step.cycles * pace.seconds_per_bundle, at_peak) / cores

    overlapped, exposed = _pipeline_traffic(call)
    moving = (overlapped + walk.copied_bytes) / pace.bytes_per_second
    waiting = DMA_LATENCY_SECONDS * (overlapped > 0) / cores
    # A kernel that makes its own copies overlaps only the work that it does while one is under way.
    alone = computing * walk.unoverlapped_flops / np.maximum(walk.flops, 1) * (walk.copied_bytes > 0)
    is_compute_bound = computing - alone >= moving + waiting
    stalls = (walk.stalls.sum() / cores + 2 * bool(exposed)) * DMA_LATENCY_SECONDS
    parts = {
        "compute": float(np.where(is_compute_bound, computing, alone).sum()),
        "memory": float(moving[~is_compute_bound].sum() + exposed / pace.bytes_per_second),
        "latency": float(waiting[~is_compute_bound].sum() + stalls),
    }
    return Estimate(parts, step.blind_spots, {"grid_steps": steps, **step.diagnosis})


def _pipeline_traffic(call: KernelCall) -> tuple[np.ndarray, float]:
    """The bytes that move during each step, and those that no step hides, such as the first fetch and last write."""
    overlapped, exposed = np.zeros(call.walk.grid.steps), 0.0
    for uses, is_input in ((call.inputs, True), (call.outputs, False)):
        for use in uses:
            later = use.moved[1:]
            exposed += use.moved[0] + (0 if use.is_double_buffered else later.sum())
            if use.is_double_buffered:
                # A step fetches the next one's inputs, and writes back the outputs of the one before.
                overlapped[slice(None, -1) if is_input else slice(1, None)] += later
    return overlapped, exposed

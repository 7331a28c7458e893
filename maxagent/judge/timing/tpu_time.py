"""The TPU time model. `docs/speed.md` gives the method, and its error against published timings."""

import collections
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.judge.result import Rejected
from maxagent.judge.task import Task
from maxagent.judge.timing.tpu_pace import DMA_LATENCY_SECONDS, Pace
from maxagent.judge.timing.tpu_schedule import DUMP_FOLDER, Dumps, Schedule, Span
from maxagent.judge.timing.xla_time import XlaModel
from maxagent.judge.tracing.grid_walk import GridWalk
from maxagent.judge.tracing.summary import KernelCall, Program
from maxagent.kernels.hardware import TpuChip

_SPILL_UNITS = ("VLOAD:FILL", "VSTORE:SPILL")


@dataclass
class Estimate:
    """`parts` splits the time by what sets the pace: compute, memory, latency, links, or operations left to XLA."""

    parts: dict[str, float]
    blind_spots: set[str] = field(default_factory=set)
    diagnosis: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def estimate_program(program: Program, names: list[str], module: str, chip: TpuChip, task: Task) -> Estimate:
    """The kernels one after another, and the XLA operations around them. `module` is the compiled HLO."""
    dumps, pace = Dumps(Path(DUMP_FOLDER)), Pace.of(chip, task.dtype)
    around = XlaModel(module, dumps, pace, chip.cores, skipped=names)
    parts: dict[str, float] = collections.defaultdict(
        float, xla=around.seconds - around.link_seconds, links=around.link_seconds
    )
    total = Estimate(parts, program.blind_spots | around.blind_spots)
    longest = 0.0
    for call, name in zip(program.kernels, names, strict=True):
        schedule = dumps.of_kernel(name)
        if schedule is None or not len(schedule.owners):
            raise Rejected("unverified", "libtpu left no schedule that we can read, so the kernel's time is unknown")
        own = estimate_kernel(call, schedule, pace, chip.cores)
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


def estimate_kernel(call: KernelCall, schedule: Schedule, pace: Pace, chip_cores: int) -> Estimate:
    """Each grid step takes the longer of its computation and the copies that the pipeline overlaps with it."""
    walk, steps = call.walk, call.walk.grid.steps
    cores = min(chip_cores, steps) if call.has_parallel_axis else 1
    frequencies, blind_spots = span_frequencies(schedule, walk)
    bundles = sum(count * runs for count, runs in zip(schedule.own_bundles(), frequencies, strict=True))
    at_peak = walk.matrix_flops * chip_cores / pace.peak_flops_per_second
    computing = np.maximum(bundles * pace.seconds_per_bundle, at_peak) / cores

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
    weights = np.array([runs.sum() for runs in frequencies])[schedule.owners]
    return Estimate(parts, blind_spots, {"grid_steps": steps, **_units(schedule, weights)})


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


def span_frequencies(schedule: Schedule, walk: GridWalk) -> tuple[list[np.ndarray], set[str]]:
    """How often each of the schedule's spans runs at each grid step."""
    steps, spans = walk.grid.steps, schedule.spans
    bodies = [_body_of(span, schedule, walk) for span in spans]
    # An unrolled loop holds several copies of each branch inside it, which share that branch's runs.
    copies = collections.Counter(body for span, body in zip(spans, bodies, strict=True) if body != bodies[span.parent])
    frequencies, is_looped, blind_spots = [np.full(steps, 1 / steps)], [steps == 1], set()
    for span, body in zip(spans[1:], bodies[1:], strict=True):
        outer = frequencies[span.parent]
        if body and body != bodies[span.parent]:
            runs = walk.runs.get(body, np.zeros(steps)) / copies[body] / walk.unrolled.get(body, 1)
            frequencies.append(runs if span.is_loop or not is_looped[span.parent] else np.minimum(runs, outer))
        elif span.is_loop and not is_looped[span.parent]:
            frequencies.append(np.ones(steps))  # The loop over the grid.
        else:
            frequencies.append(outer)
            # Where XLA keeps a small operand in VMEM, a loop copies its blocks. That is charged as traffic already.
            if span.is_loop and outer.any() and not schedule.only_copies(span):
                blind_spots.add("a loop that the compiler made is counted once")
        is_looped.append(is_looped[span.parent] or span.is_loop)
    return frequencies, blind_spots


def _body_of(span: Span, schedule: Schedule, walk: GridWalk) -> str | None:
    """The place of the branch or loop body that the span is. The guard before a loop is neither."""
    bodies = [body for body in walk.runs if body.rpartition(".")[0] == span.place]
    if span.is_loop or not bodies:
        return bodies[0] if len(bodies) == 1 else None
    mentions = {body: schedule.mentions(span, body) for body in bodies}
    return max(mentions, key=lambda body: mentions[body]) if len(bodies) > 1 and any(mentions.values()) else None


def _units(schedule: Schedule, weights: np.ndarray) -> dict[str, Any]:
    if not schedule.usage or not weights.sum():
        return {}
    shares = {unit: round(float(used @ weights / weights.sum()), 3) for unit, used in schedule.usage.items()}
    working = {unit: share for unit, share in shares.items() if unit not in _SPILL_UNITS}
    spilling = sum(schedule.usage[unit] for unit in _SPILL_UNITS if unit in schedule.usage) > 0
    return {
        "busiest_unit": max(working, key=lambda unit: working[unit]),
        "unit_usage": working,
        "spill_share": round(float(np.sum(spilling * weights) / weights.sum()), 3),
    }

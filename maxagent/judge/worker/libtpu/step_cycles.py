"""A grid step's cycles, from the kernel's compiled schedule and from how often the step runs each part of it."""

import collections
from typing import Any

import numpy as np

from maxagent.judge.worker.analysis.grid_walk import GridWalk
from maxagent.judge.worker.libtpu.schedule import Schedule, Span
from maxagent.judge.worker.tpu.time_model import StepCycles

_SPILL_UNITS = ("VLOAD:FILL", "VSTORE:SPILL")


def scheduled_cycles(schedule: Schedule, walk: GridWalk) -> StepCycles:
    frequencies, blind_spots = _span_frequencies(schedule, walk)
    bundles = np.zeros(walk.grid.steps)
    for count, runs in zip(schedule.own_bundles(), frequencies, strict=True):
        bundles += count * runs
    weights = np.array([runs.sum() for runs in frequencies])[schedule.owners]
    return StepCycles(bundles, _units(schedule, weights), blind_spots)


def _span_frequencies(schedule: Schedule, walk: GridWalk) -> tuple[list[np.ndarray], set[str]]:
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

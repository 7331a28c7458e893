"""A grid step's cycles, from the kernel's compiled schedule and from how often the step runs each part of it."""

import collections

import numpy as np

from maxagent.judge.cost_model.tpu.pipeline import StepCycles
from maxagent.judge.cost_model.tpu.units import UnitUsage
from maxagent.judge.worker.analysis.grid_walk import GridWalk
from maxagent.judge.worker.libtpu.schedule import Schedule, Span

_SPILL_UNITS = ("VLOAD:FILL", "VSTORE:SPILL")


def scheduled_cycles(schedule: Schedule, walk: GridWalk) -> StepCycles:
    """The bundles that a core issues at each step of the kernel's grid."""
    span_runs, blind_spots = _runs_of_spans(schedule, walk)
    bundles = np.zeros(walk.grid.steps)
    for count, runs in zip(schedule.own_bundles(), span_runs, strict=True):
        bundles += count * runs
    bundle_runs = np.array([runs.sum() for runs in span_runs])[schedule.owners]
    return StepCycles(bundles, _unit_usage(schedule, bundle_runs), blind_spots)


def _runs_of_spans(schedule: Schedule, walk: GridWalk) -> tuple[list[np.ndarray], set[str]]:
    """How often each of the schedule's spans runs at each grid step, and the blind spots of that count."""
    steps, spans = walk.grid.steps, schedule.spans
    bodies = [_body_of(span, schedule, walk) for span in spans]
    # An unrolled loop holds several copies of each branch inside it, which share that branch's runs.
    copies = collections.Counter(body for span, body in zip(spans, bodies, strict=True) if body != bodies[span.parent])

    span_runs = [np.full(steps, 1 / steps)]  # The code outside the loop over the grid runs once in all.
    is_in_grid_loop = [steps == 1]  # A grid of one step has no such loop.
    blind_spots = set()
    for span, body in zip(spans[1:], bodies[1:], strict=True):
        parent_runs, is_parent_in_grid_loop = span_runs[span.parent], is_in_grid_loop[span.parent]
        if body and body != bodies[span.parent]:  # It is one of the kernel's own branches or loops.
            runs = walk.runs.get(body, np.zeros(steps)) / copies[body] / walk.unrolled.get(body, 1)
            if is_parent_in_grid_loop and not span.is_loop:
                runs = np.minimum(runs, parent_runs)
        elif span.is_loop and not is_parent_in_grid_loop:  # It is the loop over the grid.
            runs = np.ones(steps)
        else:
            runs = parent_runs
            # Where XLA keeps a small operand in VMEM, a loop copies its blocks. That is charged as traffic already.
            if span.is_loop and runs.any() and not schedule.only_copies(span):
                blind_spots.add("a loop that the compiler made is counted once")
        span_runs.append(runs)
        is_in_grid_loop.append(is_parent_in_grid_loop or span.is_loop)
    return span_runs, blind_spots


def _body_of(span: Span, schedule: Schedule, walk: GridWalk) -> str | None:
    """The place of the branch or loop body that the span is. The guard before a loop is neither."""
    candidates = [body for body in walk.runs if body.rpartition(".")[0] == span.place]
    if span.is_loop:
        return candidates[0] if len(candidates) == 1 else None
    if len(candidates) < 2:
        return None
    # It is the branch of the `cond` from which most of its operations come.
    mentions = {body: schedule.mentions(span, body) for body in candidates}
    return max(mentions, key=lambda body: mentions[body]) if any(mentions.values()) else None


def _unit_usage(schedule: Schedule, bundle_runs: np.ndarray) -> UnitUsage | None:
    """Each unit's mean usage over all bundles that run, or None if libtpu did not dump it."""
    total_runs = bundle_runs.sum()
    if not schedule.usage or not total_runs:
        return None
    shares = {}
    is_spilling = np.zeros(len(bundle_runs), bool)
    for unit, used in schedule.usage.items():
        if unit in _SPILL_UNITS:
            is_spilling |= used > 0
        else:
            shares[unit] = round(float(used @ bundle_runs / total_runs), 3)
    return UnitUsage(shares, spill_share=round(float(bundle_runs[is_spilling].sum() / total_runs), 3))

"""Fit the constants in `maxagent/judge/cost_model/tpu/fitted.py`, to the fitted families and to nothing else.

    PYTHONPATH=TOKAMAX python evals/kernels/tpu_fit.py JAXBENCH TOKAMAX

It needs what `tokamax_estimates.py` needs. Each constant in turn takes the best of a few round values, from those
that the product has now: first the kernels' own, and then XLA's.
"""

import collections
import dataclasses
import math
import statistics
import sys
from pathlib import Path

import jax
from tpu_timings import Row, described, jaxbench_rows, kernelbench_rows, print_errors, tokamax_rows

from maxagent.judge.cost_model.tpu.fitted import FITTED, FittedConstants
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis.summary import ProgramSummary, summarise
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.serialisation import read_program
from maxagent.judge.worker.tpu.estimation import estimate_from_jaxpr
from maxagent.kernels.hardware import TpuChip

RECORDS = 12  # Of each of tokamax's operations on each chip.
KERNEL_CHOICES = {"unhidden_share": (0, 0.025, 0.05, 0.075, 0.1, 0.15), "copy_start_cycles": (10, 12, 14, 16, 18)}
XLA_CHOICES = {
    "fusion_overlap_loss": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6),
    "cross_lane_cycles": (2, 4, 8),
    "vmem_share": (0.125, 0.25, 0.5),
    "fusion_start_seconds": (0.5e-6, 1e-6, 2e-6),
}
LEAST_GAIN = 0.01  # For which a constant is changed.
WORST = 0.5  # A row that the model misses altogether must not steer the fit.

Case = tuple[Row, ProgramSummary, TpuChip, Task]


def traced(row: Row) -> list[Case]:
    """Nothing if it cannot be traced."""
    try:
        with described(row) as (task, platform), jaxprs.as_chip(platform):
            program = summarise(read_program(task.folder / "0.json", "tpu"), task.known_inputs())
    except (jax.errors.JAXTypeError, IndexError):
        return []
    return [(row, program, platform.chip, task)]


def loss(cases: list[Case], fitted: FittedConstants) -> float:
    """The mean logarithmic error. Each family weighs the same, and JAXBench's XLA programs count as one."""
    families = collections.defaultdict(list)
    for row, program, chip, task in cases:
        row.estimate_ms = 1e3 * estimate_from_jaxpr(program, chip, task, fitted).seconds
        family = "JAXBench" if "baseline.py" in row.name else row.family
        families[family].append(min(abs(math.log1p(row.error)), WORST))
    return statistics.mean(map(statistics.mean, families.values()))


def main(jaxbench: str, tokamax: str) -> None:
    rows = [*jaxbench_rows(Path(jaxbench)), *kernelbench_rows(Path(jaxbench)), *tokamax_rows(Path(tokamax), RECORDS)]
    cases, fitted = [case for row in rows if row.is_fitted for case in traced(row)], FITTED
    for choices, is_pallas in ((KERNEL_CHOICES, True), (XLA_CHOICES, False)):
        chosen = [case for case in cases if case[0].is_pallas == is_pallas]
        for name, values in choices.items():
            losses = {value: loss(chosen, dataclasses.replace(fitted, **{name: value})) for value in values}
            print(name, {value: round(amount, 4) for value, amount in losses.items()}, flush=True)
            if losses[best := min(losses, key=losses.get)] < (1 - LEAST_GAIN) * losses[getattr(fitted, name)]:
                fitted = dataclasses.replace(fitted, **{name: best})
    loss(cases, fitted)
    print(fitted)
    print_errors([case[0] for case in cases], by_family=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

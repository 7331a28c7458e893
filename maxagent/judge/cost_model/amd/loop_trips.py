"""How often a wave runs each loop of a kernel's assembly.

LLVM unrolls and peels loops, so those of the assembly are not those that the interpreter ran. Their runs are therefore
fitted: they are the ones with which the assembly does as much as the interpreter counted.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from maxagent.judge.cost_model.amd.isa import Region
from maxagent.judge.cost_model.amd.launch import LaunchSummary

# How much each guess weighs against the counts, which weigh 1.
_OUTER_CODE_WEIGHT = 0.3  # The code outside all loops runs once, unless a branch skips it.
_LOOP_WEIGHT = 1e-3  # A loop runs as often as the longest one that the interpreter saw.


@dataclass(frozen=True)
class RegionRuns:
    """How often a wave runs each region in all."""

    runs: dict[Region, float]
    has_uncounted_loop: bool  # An innermost loop does nothing that was counted, so its runs are only a guess.


def fit_region_runs(code: Region, launch: LaunchSummary) -> RegionRuns:
    """Solve for the runs of the kernel's regions by non-negative least squares."""
    regions, counts = list(code.regions()), launch.per_wave
    # There is a row for each quantity that survives compilation, and a column for each region.
    counted = np.array([counts.mfmas, counts.barriers, counts.global_load_bytes, counts.global_write_bytes], float)
    per_run = np.array([_quantities_in(region) for region in regions], float).T
    is_usable = per_run.any(axis=1) & (counted > 0)
    counted, per_run = counted[is_usable], per_run[is_usable]

    loop_count = len(regions) - 1
    guesses = np.array([1] + [max(launch.most_trips, 1)] * loop_count, float)
    weights = np.array([_OUTER_CODE_WEIGHT] + [_LOOP_WEIGHT] * loop_count)
    # Each equation is divided by its target, so that relative errors are minimised.
    coefficients = np.vstack([per_run / counted[:, None], np.diag(weights / guesses)])
    targets = np.concatenate([np.ones(len(counted)), weights])
    runs, _ = nnls(coefficients, targets)

    uncounted = [region for region, column in zip(regions, per_run.T, strict=True) if not column.any()]
    has_uncounted_loop = any(region is not code and not region.loops for region in uncounted)
    return RegionRuns(dict(zip(regions, runs.tolist(), strict=True)), has_uncounted_loop)


def _quantities_in(region: Region) -> list[int]:
    """The MFMAs, barriers, loaded bytes and stored bytes of one run, without those of its inner loops."""
    instructions = region.own_instructions
    return [
        sum(instruction.unit == "mfma" for instruction in instructions),
        sum(instruction.unit == "barrier" for instruction in instructions),
        sum(instruction.nbytes for instruction in instructions if instruction.unit == "load"),
        sum(instruction.nbytes for instruction in instructions if instruction.unit == "store"),
    ]

"""The one ranking of kernels, which the store, the search and every view follow, and what may be claimed from it.

A result here is a mapping of the `check` fields.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from maxagent.evidence import describe_evidence

# The kinds of time, in their order of rank. Times of different kinds are never compared.
MEASURED, COMPILED_ESTIMATE, LOWERED_ESTIMATE, COMPILED_BOUND, LOWERED_BOUND, UNTIMED, FAILED = range(7)
LOWER_BOUNDS = COMPILED_BOUND, LOWERED_BOUND


class Rank(NamedTuple):
    """Sorts best first. Of two that cost the same, the earlier candidate wins."""

    kind: int
    cost: float
    number: int


def cost_of(result: Mapping[str, Any]) -> float | None:
    """What orders the results of one kind: an estimate's time, or a measured time as a share of the baseline's.

    A machine's speed drifts, so raw times from different minutes say little. The baseline ran in turns with the kernel,
    and drifted with it.
    """
    if result["verdict"] != "correct" or not result["time_ms"]:
        return None
    if result["evidence"] != "measured":
        return float(result["time_ms"])
    return 1 / result["speedup"] if result["speedup"] else None


def kind_of(result: Mapping[str, Any]) -> int:
    if result["verdict"] != "correct":
        return FAILED
    if cost_of(result) is None:
        return UNTIMED
    if result["evidence"] == "measured":
        return MEASURED
    is_lowered = result["basis"] == "lowered"
    if result.get("time_is_lower_bound"):
        return LOWERED_BOUND if is_lowered else COMPILED_BOUND
    return LOWERED_ESTIMATE if is_lowered else COMPILED_ESTIMATE


def rank_of(result: Mapping[str, Any], number: int) -> Rank:
    return Rank(kind_of(result), cost_of(result) or 0.0, number)


def beats_baseline(result: Mapping[str, Any]) -> bool | None:
    """Whether it is faster than the reference, by more than a measurement's noise. None if there is no speed-up."""
    if not result["speedup"]:
        return None
    least, _ = result.get("speedup_interval") or (result["speedup"], None)
    return bool(least > 1)


@dataclass(frozen=True)
class Gain:
    """A kernel against its `seed`. `speedup` is None unless the evidence shows that the two differ.

    `interval` is the 95% confidence interval of a timing of the two in turns, if there was one.
    """

    seed: str
    evidence: str
    speedup: float | None = None
    interval: list[float] | None = None

    def __str__(self) -> str:
        spread = " (95% within {:.2f}× to {:.2f}×)".format(*self.interval) if self.interval else ""
        if self.speedup:
            return f"{self.speedup:.2f}× its speed, {self.evidence}{spread}"
        if self.interval:
            return f"no gain beyond the noise{spread}"
        if self.evidence == "measured":
            return "unknown, since the two were not timed in turns"
        return "unknown, since their times do not compare"


def gain_over_seed(result: Mapping[str, Any], seed: str, seed_result: Mapping[str, Any]) -> Gain:
    kind, evidence = kind_of(result), describe_evidence(result["evidence"], result["basis"])
    if kind == MEASURED and (interval := result.get("seed_speedup_interval")):
        is_noise = interval[0] <= 1 <= interval[1]
        return Gain(seed, evidence, None if is_noise else result["seed_speedup"], interval)
    if kind in (COMPILED_ESTIMATE, LOWERED_ESTIMATE) and kind == kind_of(seed_result):
        return Gain(seed, evidence, seed_result["time_ms"] / result["time_ms"])
    return Gain(seed, evidence)

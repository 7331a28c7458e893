"""The one ranking of kernels, which the store, the search and every view follow, and what may be claimed from it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from maxagent.evidence import describe_evidence
from maxagent.runs.results import StoredResult, presumed_correct


class Tier(enum.IntEnum):
    """How much is known of a kernel's time. A lower tier ranks first, and times are compared only within a tier.

    The store holds these numbers, so they cannot change without a new format.
    """

    MEASURED = 0
    COMPILED_ESTIMATE = 1
    LOWERED_ESTIMATE = 2
    COMPILED_BOUND = 3
    LOWERED_BOUND = 4
    UNTIMED = 5
    FAILED = 6


class Rank(NamedTuple):
    """A key that sorts candidates best first. Of two that cost the same, the earlier one wins."""

    tier: Tier
    cost: float
    number: int


def cost_of(result: StoredResult) -> float | None:
    """What orders the results of one tier: an estimate's time, or a measured time as a share of the baseline's.

    A machine's speed drifts, so raw times from different minutes say little. The baseline ran in turns with the kernel,
    and drifted with it.
    """
    if result["verdict"] != "correct" or not result["time_ms"]:
        return None
    if result["evidence"] != "measured":
        return float(result["time_ms"])
    return 1 / result["speedup"] if result["speedup"] else None


def tier_of(result: StoredResult) -> Tier:
    if result["verdict"] != "correct":
        return Tier.FAILED
    if cost_of(result) is None:
        return Tier.UNTIMED
    if result["evidence"] == "measured":
        return Tier.MEASURED
    is_lowered = result["basis"] == "lowered"
    if result.get("time_is_lower_bound"):
        return Tier.LOWERED_BOUND if is_lowered else Tier.COMPILED_BOUND
    return Tier.LOWERED_ESTIMATE if is_lowered else Tier.COMPILED_ESTIMATE


def rank_of(result: StoredResult, number: int) -> Rank:
    return Rank(tier_of(result), cost_of(result) or 0.0, number)


def beats_baseline(result: StoredResult) -> bool | None:
    """Whether a kernel is faster than the reference, by more than a measurement's noise. None without a speed-up."""
    if not result["speedup"]:
        return None
    interval = result.get("speedup_interval")
    least_speedup = interval[0] if interval else result["speedup"]
    return least_speedup > 1


@dataclass(frozen=True)
class Gain:
    """How a kernel compares with its `seed`. `speedup` is None unless the evidence shows that the two differ.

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


def gain_over_seed(result: StoredResult, seed: str, seed_result: StoredResult) -> Gain:
    """Compare measured kernels only if they were timed in turns, and estimates only within one tier."""
    tier = tier_of(result)
    evidence = describe_evidence(result["evidence"], result["basis"])
    if tier == Tier.MEASURED and (interval := result.get("seed_speedup_interval")):
        is_noise = interval[0] <= 1 <= interval[1]
        return Gain(seed, evidence, None if is_noise else result["seed_speedup"], interval)
    seed_tier = tier_of(presumed_correct(seed_result))  # A search may leave a slow draft unchecked.
    are_like_estimates = tier in (Tier.COMPILED_ESTIMATE, Tier.LOWERED_ESTIMATE) and tier == seed_tier
    if are_like_estimates and seed_result["time_ms"] and result["time_ms"]:
        return Gain(seed, evidence, seed_result["time_ms"] / result["time_ms"])
    return Gain(seed, evidence)

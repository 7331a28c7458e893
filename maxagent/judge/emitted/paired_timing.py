"""Timing a candidate in turns with its baseline, so that whatever slows the machine slows both.

This file imports only the standard library, since it is shipped with every exported kernel.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Call = Callable[[], Any]
Clock = Callable[[Sequence[Call]], float]

DEFAULT_SECONDS = 8.0
_SAMPLE_SECONDS = 0.004  # Shorter calls are timed in batches.
_MAX_BATCH = 100
_MIN_SECONDS = 1.0
_MIN_ROUNDS = 6  # The fewest whose extremes make a 95% interval.
_PRECISION = 0.02  # The goal for the interval's half-width, as a share of the speed-up.
_HOPELESS_SLOWDOWN = 10  # One round is enough to place a kernel this far behind the baseline.
_TICK = 1e-9  # It stands in for a time of zero.


@dataclass(frozen=True)
class PairedTiming:
    """The times of a candidate and its baseline, with 95% confidence intervals if there were enough rounds.

    `baseline_seconds` is `seconds` times the rounds' median speed-up, so that drift cancels in the ratio of the two.
    """

    seconds: float
    baseline_seconds: float
    seconds_interval: tuple[float, float] | None
    speedup_interval: tuple[float, float] | None


def time_in_pairs(
    candidate: Call, baseline: Call, clock: Clock, limit: float, now: Callable[[], float] = time.monotonic
) -> PairedTiming:
    """Time the two in rounds, until the speed-up is precise or `limit` seconds have passed."""
    candidate_batch, baseline_batch = _batch(candidate, clock), _batch(baseline, clock)
    times: list[float] = []
    speedups: list[float] = []
    start = now()
    while not _is_settled(speedups, now() - start, limit):
        if len(times) % 2 == 0:
            candidate_seconds, baseline_seconds = _time_round(candidate_batch, baseline_batch, clock)
        else:
            baseline_seconds, candidate_seconds = _time_round(baseline_batch, candidate_batch, clock)
        times.append(max(candidate_seconds, _TICK / 2))
        speedups.append(baseline_seconds / times[-1])
    seconds = statistics.median(times)
    return PairedTiming(
        seconds, seconds * statistics.median(speedups), median_interval(times), median_interval(speedups)
    )


def _batch(call: Call, clock: Clock) -> list[Call]:
    """Warm a call up, and repeat it often enough to fill one sample."""
    clock([call])
    seconds = max(clock([call]), _TICK)
    return [call] * min(math.ceil(_SAMPLE_SECONDS / seconds), _MAX_BATCH)


def _time_round(a: list[Call], b: list[Call], clock: Clock) -> tuple[float, float]:
    """Return the mean seconds of each, timed in the order ABBA, as a call pays for what the last left in the caches."""
    first_a, first_b, second_b, second_a = clock(a), clock(b), clock(b), clock(a)
    return (first_a + second_a) / 2, (first_b + second_b) / 2


def _is_settled(speedups: list[float], elapsed: float, limit: float) -> bool:
    if not speedups or elapsed < min(_MIN_SECONDS, limit):
        return False
    if len(speedups) < _MIN_ROUNDS:  # There is no interval yet, and one is worth going past the limit for.
        is_hopeless = max(speedups) < 1 / _HOPELESS_SLOWDOWN
        is_far_past_limit = elapsed > 4 * max(limit, DEFAULT_SECONDS)
        return is_hopeless or is_far_past_limit
    low, high = median_interval(speedups) or (0.0, math.inf)
    is_precise = high - low < _PRECISION * (high + low)
    return is_precise or elapsed > limit


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return a 95% confidence interval of the median, or None for too few values. It assumes no distribution.

    The number of values below the median is binomial. The interval runs from the value of some rank to its mirror
    image, and the rank is the highest that leaves at most 1 outcome in 40 on each side.
    """
    count = len(values)
    rank, outcomes_in_tail = 0, 1
    while 40 * outcomes_in_tail <= 2**count:
        rank += 1
        outcomes_in_tail += math.comb(count, rank)
    ordered = sorted(values)
    return (ordered[rank - 1], ordered[-rank]) if rank else None

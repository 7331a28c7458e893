"""Timing a candidate in turns with its baseline, so that whatever slows the machine slows both.

Exports hold a copy of this file, so it imports only the standard library.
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
_LEAST_SECONDS = 1.0
_FEWEST_ROUNDS = 6  # The fewest whose extremes make a 95% interval.
_PRECISION = 0.02
_HOPELESS_SLOWDOWN = 10  # One round is enough to place a kernel this far behind the baseline.


@dataclass(frozen=True)
class PairedTiming:
    """`baseline_seconds` is `seconds` times the rounds' median ratio, so that drift cancels in the speed-up."""

    seconds: float
    baseline_seconds: float
    seconds_interval: tuple[float, float] | None
    speedup_interval: tuple[float, float] | None


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% confidence interval of the median, which assumes nothing about the distribution."""
    count, ordered, rank, below = len(values), sorted(values), 0, 0
    while 40 * (below := below + math.comb(count, rank)) <= 2**count:
        rank += 1
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def time_in_pairs(
    candidate: Call, baseline: Call, clock: Clock, limit: float, now: Callable[[], float] = time.monotonic
) -> PairedTiming:
    """It goes on until the speed-up is precise, or for `limit` seconds."""
    sides = []
    for call in (candidate, baseline):
        clock([call])  # Warm-up.
        sides.append([call] * min(math.ceil(_SAMPLE_SECONDS / max(clock([call]), 1e-9)), 100))
    times: list[float] = []
    ratios: list[float] = []
    start = now()
    while not _is_settled(ratios, now() - start, limit):
        # Each side goes first as often as second, since a call pays for what the one before it left in the caches.
        first, second, third, fourth = (clock(sides[(side + len(times)) % 2]) for side in (0, 1, 1, 0))
        own, other = (first + fourth, second + third)[:: -1 if len(times) % 2 else 1]
        times.append(max(own, 1e-9) / 2)
        ratios.append(other / 2 / times[-1])
    seconds = statistics.median(times)
    return PairedTiming(seconds, seconds * statistics.median(ratios), median_interval(times), median_interval(ratios))


def _is_settled(ratios: list[float], elapsed: float, limit: float) -> bool:
    if not ratios or elapsed < min(_LEAST_SECONDS, limit):
        return False
    if len(ratios) < _FEWEST_ROUNDS:
        return max(ratios) < 1 / _HOPELESS_SLOWDOWN or elapsed > 4 * max(limit, DEFAULT_SECONDS)
    low, high = median_interval(ratios) or (0.0, math.inf)
    return high - low < _PRECISION * (high + low) or elapsed > limit

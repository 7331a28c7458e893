"""The fastest kernel at each shape, found by turning the knobs of those that were fastest at the shapes nearby.

A kernel is its source here, and None stands for the reference.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from maxagent.evolve.mutations.knobs import moved
from maxagent.evolve.population import knobs_in
from maxagent.evolve.shapes.judges import Judges, ShapeKey, key_of
from maxagent.judge import CheckResult
from maxagent.kernels.knobs import write_knobs
from maxagent.kernels.shapes import Shape, describe_shape
from maxagent.progress import Listener, Update
from maxagent.runs import ranking

_NEIGHBOURS = 2
_SHAPES_WITH_ALL_STARTS = 4  # Later shapes start from their neighbours' kernels alone, if one of those beats XLA.
_MOST_ESTIMATES, _MOST_MEASUREMENTS = 14, 6  # At one shape.
_PATIENCE = 4  # A move of one knob is given up once it has gained nothing this often in a row.
_FAR_SLOWER = 1e3  # Stands for the slowdown where two times do not compare.


class Move(NamedTuple):
    """One place up or down among the choices of a knob, or without a `knob`, of all that are numbers."""

    knob: str | None
    direction: int


class Timing(NamedTuple):
    """How a kernel did at one shape, on the presumption that its outputs are right."""

    rank: ranking.Rank
    may_serve: bool  # It runs, and is not known to be as slow as XLA.
    speedup: float | None
    reason: str

    @classmethod
    def of(cls, result: CheckResult) -> "Timing":
        runs = result.roofline_ms is not None  # A kernel that failed has no figures.
        stored = result.to_json()
        rank = ranking.rank_of(stored | {"verdict": "correct"} if runs else stored, number=0)
        return cls(rank, runs and ranking.beats_baseline(stored) is not False, result.speedup, result.reason)

    @property
    def runs(self) -> bool:
        return self.rank.tier != ranking.Tier.FAILED

    def over(self, other: "Timing") -> float:
        """This time as a multiple of the other. Kernels that have no times are all alike."""
        if self.rank.tier != other.rank.tier:
            return _FAR_SLOWER if self.rank.tier > other.rank.tier else 1 / _FAR_SLOWER
        return self.rank.cost / other.rank.cost if other.rank.cost else 1.0


Timings = dict[str, Timing]  # By source.


class Tuner:
    """Tunes at each shape when it is first asked about it. `starts` are the searches' best kernels."""

    def __init__(
        self, judges: Judges, starts: Sequence[str], is_usable: Callable[[str], bool], on_progress: Listener
    ) -> None:
        self._judges = judges
        self._starts = [source for source in starts if is_usable(source)]
        self._is_usable = is_usable
        self._on_progress = on_progress
        self._timings: dict[ShapeKey, Timings] = {}
        self._misses: collections.Counter[Move] = collections.Counter()
        self._most_tries = _MOST_MEASUREMENTS if judges.target.has_device else _MOST_ESTIMATES
        # A smaller difference is not worth another kernel, or is noise.
        self.tolerance = 0.1 if judges.target.has_device else 0.04

    @property
    def shapes_tuned(self) -> int:
        return len(self._timings)

    def tried_at(self, shape: Shape) -> list[str]:
        return list(self._tuned(shape))

    def fastest(self, shape: Shape) -> str | None:
        return _fastest({source: timing for source, timing in self._tuned(shape).items() if timing.may_serve})

    def failure(self, shape: Shape) -> str | None:
        """Why no kernel works at a shape, if none does."""
        timings = self._tuned(shape)
        return None if _fastest(timings) else next((timing.reason for timing in timings.values()), None)

    def slowdown(self, source: str | None, shape: Shape) -> float:
        """A kernel's time as a multiple of the fastest's. It is infinite if the kernel fails, or does not beat XLA."""
        timings = self._tuned(shape)
        if source and not self._time(source, shape).may_serve:
            return math.inf
        fastest = self.fastest(shape)
        if fastest is None:
            return 1.0
        return timings[source].over(timings[fastest]) if source else timings[fastest].speedup or _FAR_SLOWER

    def _time(self, source: str, shape: Shape) -> Timing:
        timings = self._timings[key_of(shape)]
        if source not in timings:
            timings[source] = Timing.of(self._judges.time(source, shape))
        return timings[source]

    def _tuned(self, shape: Shape) -> Timings:
        if key_of(shape) not in self._timings:
            self._on_progress(Update(f"Tuning for {describe_shape(shape)}"))
            sources = self._fastest_nearby(shape)
            self._timings[key_of(shape)] = {}
            inherited = [self._time(source, shape) for source in sources]
            if self.shapes_tuned <= _SHAPES_WITH_ALL_STARTS or not any(timing.may_serve for timing in inherited):
                for source in self._starts:
                    self._time(source, shape)
            if self._judges.target.gives_times:
                self._climb(shape)
        return self._timings[key_of(shape)]

    def _fastest_nearby(self, shape: Shape) -> list[str]:
        def distance(key: ShapeKey) -> float:
            return sum(abs(math.log(size / shape[name])) for name, size in key)

        nearest = sorted(self._timings, key=distance)[:_NEIGHBOURS]
        return [source for key in nearest if (source := _fastest(self._timings[key]))]

    def _climb(self, shape: Shape) -> None:
        """Take any move that gains, until none does. If no kernel works at the shape, one with smaller blocks may."""
        timings = self._timings[key_of(shape)]
        current = _fastest(timings) or next(iter(timings), None)
        while current:
            parent, current = current, None
            for move, child in self._children(parent):
                if child in timings or len(timings) >= self._most_tries:
                    continue
                if timings[parent].over(self._time(child, shape)) > 1 + self.tolerance / 2:
                    self._misses[move], current = 0, child
                    break
                self._misses[move] += 1

    def _children(self, source: str) -> Iterator[tuple[Move, str]]:
        for name in [None, *(knob.name for knob in knobs_in(source))]:
            for move in (Move(name, -1), Move(name, 1)):
                if name and self._misses[move] >= _PATIENCE:
                    continue
                # The next setting may have been rejected, which must not hide those beyond it.
                children = (_with_moved(source, name, places * move.direction) for places in (1, 2))
                if child := next(filter(self._is_usable, children), None):
                    yield move, child


@functools.lru_cache(maxsize=256)
def _with_moved(source: str, name: str | None, places: int) -> str:
    chosen = [knob for knob in knobs_in(source) if (knob.name == name if name else knob.is_numeric)]
    values = {knob.name: moved(knob, places) for knob in chosen if moved(knob, places) != knob.value}
    return write_knobs(source, values) if values else source


def _fastest(timings: Timings) -> str | None:
    running = [source for source, timing in timings.items() if timing.runs]
    return min(running, key=lambda source: timings[source].rank, default=None)

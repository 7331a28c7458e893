"""The fastest kernel at each shape, found by turning the knobs of those that were fastest at the shapes nearby.

A kernel is its source here, and None stands for the reference.
"""

import collections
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
_MOST_TRIES = 14  # At one shape.
_PATIENCE = 4  # A move of one knob is given up once it has gained nothing this often in a row.
_FAR_SLOWER = 1e3  # Stands for the slowdown where two times do not compare.
_ALL_KNOBS = ""


class Move(NamedTuple):
    """One place up or down among the choices of a knob, or of all that are numbers."""

    knob: str
    direction: int


class Tuner:
    """Tunes at each shape when it is first asked about it. `starts` are the searches' best kernels."""

    def __init__(
        self, judges: Judges, starts: Sequence[str], is_usable: Callable[[str], bool], on_progress: Listener
    ) -> None:
        self._judges = judges
        self._starts = [source for source in starts if is_usable(source)]
        self._is_usable = is_usable
        self._on_progress = on_progress
        self._results: dict[ShapeKey, dict[str, CheckResult]] = {}
        self._misses: collections.Counter[Move] = collections.Counter()
        # A smaller difference is not worth another kernel, or is noise.
        self.tolerance = 0.1 if judges.target.has_device else 0.04

    @property
    def shapes_tuned(self) -> int:
        return len(self._results)

    def tried_at(self, shape: Shape) -> list[str]:
        return list(self._tuned(shape))

    def result(self, source: str, shape: Shape) -> CheckResult:
        results = self._tuned(shape)
        if source not in results:
            results[source] = self._judges.time(source, shape)
        return results[source]

    def fastest(self, shape: Shape) -> str | None:
        return _fastest({source: result for source, result in self._tuned(shape).items() if _may_serve(result)})

    def failure(self, shape: Shape) -> CheckResult | None:
        """Why no kernel works at a shape, if none does."""
        results = self._tuned(shape)
        return None if _fastest(results) else next(iter(results.values()), None)

    def slowdown(self, source: str | None, shape: Shape) -> float:
        """A kernel's time as a multiple of the fastest's. It is infinite if the kernel fails, or does not beat XLA."""
        if source and not _may_serve(self.result(source, shape)):
            return math.inf
        fastest = self.fastest(shape)
        if fastest is None:
            return 1.0
        best = self.result(fastest, shape)
        return _ratio(self.result(source, shape), best) if source else best.speedup or _FAR_SLOWER

    def _tuned(self, shape: Shape) -> dict[str, CheckResult]:
        if key_of(shape) not in self._results:
            self._on_progress(Update(f"Tuning for {describe_shape(shape)}"))
            inherited = list(filter(None, map(_fastest, self._nearest_results(shape))))
            results = self._results[key_of(shape)] = {source: self._judges.time(source, shape) for source in inherited}
            if len(self._results) <= _PATIENCE or not any(map(_may_serve, results.values())):
                results |= {source: self._judges.time(source, shape) for source in self._starts}
            if self._judges.target.gives_times:
                self._climb(shape, results)
        return self._results[key_of(shape)]

    def _nearest_results(self, shape: Shape) -> list[dict[str, CheckResult]]:
        def distance(key: ShapeKey) -> float:
            return sum(abs(math.log(size / shape[name])) for name, size in key)

        return [self._results[key] for key in sorted(self._results, key=distance)[:_NEIGHBOURS]]

    def _climb(self, shape: Shape, results: dict[str, CheckResult]) -> None:
        """Take any move that gains, until none does. If no kernel works at the shape, one with smaller blocks may."""
        current = _fastest(results) or next(iter(results), None)
        while current:
            parent, current = current, None
            for move, child in self._children(parent):
                if child in results or len(results) >= _MOST_TRIES:
                    continue
                result = results[child] = self._judges.time(child, shape)
                if _runs(result) and _ratio(results[parent], result) > 1 + self.tolerance / 2:
                    self._misses[move], current = 0, child
                    break
                self._misses[move] += 1

    def _children(self, source: str) -> Iterator[tuple[Move, str]]:
        knobs = knobs_in(source)
        for name in [_ALL_KNOBS, *(knob.name for knob in knobs)]:
            chosen = [knob for knob in knobs if knob.name == name or (name == _ALL_KNOBS and knob.is_numeric)]
            for move in (Move(name, -1), Move(name, 1)):
                changed = [knob for knob in chosen if moved(knob, move.direction) != knob.value]
                child = write_knobs(source, {knob.name: moved(knob, move.direction) for knob in changed})
                if (name == _ALL_KNOBS or self._misses[move] < _PATIENCE) and self._is_usable(child):
                    yield move, child


def _runs(result: CheckResult) -> bool:
    return result.roofline_ms is not None  # A kernel that failed has no figures.


def _may_serve(result: CheckResult) -> bool:
    return _runs(result) and ranking.beats_baseline(result.to_json()) is not False


def _rank(result: CheckResult) -> ranking.Rank:
    stored = result.to_json()
    return ranking.rank_of(stored | {"verdict": "correct"} if _runs(result) else stored, number=0)


def _fastest(results: dict[str, CheckResult]) -> str | None:
    running = [source for source, result in results.items() if _runs(result)]
    return min(running, key=lambda source: _rank(results[source]), default=None)


def _ratio(result: CheckResult, other: CheckResult) -> float:
    """One time as a multiple of another. Kernels that have no times are all alike."""
    rank, other_rank = _rank(result), _rank(other)
    if rank.tier != other_rank.tier:
        return _FAR_SLOWER if rank.tier > other_rank.tier else 1 / _FAR_SLOWER
    return rank.cost / other_rank.cost if other_rank.cost else 1.0

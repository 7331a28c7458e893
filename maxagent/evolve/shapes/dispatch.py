"""Deciding which kernel serves which of a job's shapes, once its searches have ended."""

import collections
import functools
import math
from collections.abc import Sequence

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evolve.emitted.regions import Region, Signature
from maxagent.evolve.population import Population, structure_of
from maxagent.evolve.shapes.checking import RangeChecker, SizeCheck
from maxagent.evolve.shapes.formulas import fit_region, forward_signature
from maxagent.evolve.shapes.judges import Judges, ShapeKey, key_of
from maxagent.evolve.shapes.partition import ServedRange, partition, samples_of
from maxagent.evolve.shapes.records import stored_check, stored_region, stored_time
from maxagent.evolve.shapes.tuning import Tuner
from maxagent.judge import CheckResult, tool_versions
from maxagent.kernels.shapes import Shape, ShapeRange, SizeRange, describe_shape, highest, lowest, only, varying
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, SearchRun, Store, ranking
from maxagent.runs.dispatch import StoredCheck, StoredDispatch, StoredPiece, StoredRegion
from maxagent.runs.settings import stored_workload
from maxagent.source_files import fingerprint

# How many shapes of one range are tuned for. A measurement takes several times as long as an estimate.
_MOST_ESTIMATED_SHAPES = 48
_MOST_MEASURED_SHAPES = 12
_STEP_HINT = "If only multiples of some size work, give the range a step, as in 512..8192:128."
_STRUCTURES_PER_SEARCH = 3
_FAILURES_PER_STRUCTURE = 2  # After these, or after one wrong result, no setting of its knobs serves a range.


def require_one_function(judges: Judges, all_ranges: Sequence[ShapeRange]) -> None:
    """Raise `InputError` unless a function could tell these shapes apart. That should not show only after a search."""
    seen: dict[Signature, Shape] = {}
    for ranges in all_ranges:
        samples = [(shape, _signature_at(judges, shape, ranges)) for shape in samples_of(ranges)]
        fit_region(ranges, samples)
        for shape, signature in samples:
            if seen.setdefault(signature, shape) != shape:
                raise InputError(
                    f"{describe_shape(seen[signature])} and {describe_shape(shape)} have the same arguments, so no one "
                    "function can serve both. Search for each in a command of its own."
                )


def _signature_at(judges: Judges, shape: Shape, ranges: ShapeRange) -> Signature:
    try:
        return forward_signature(judges.task(shape).full, grad=judges.workload.grad)
    except sandbox.Outage:
        raise
    except InputError as error:
        is_between = shape not in (lowest(ranges), highest(ranges))
        hint = f" {_STEP_HINT}" if is_between else ""
        raise InputError(f"At {describe_shape(shape)}: {error}{hint}") from None


class Dispatcher:
    """Chooses and checks the kernels for the shapes of `searches`, which are the runs of one job and one workload."""

    def __init__(self, store: Store, searches: Sequence[SearchRun], judges: Judges, on_progress: Listener) -> None:
        self._store = store
        self._searches = searches
        self._judges = judges
        self._on_progress = on_progress
        self._winners: dict[ShapeKey, Candidate] = {}
        self._candidates: dict[str, Candidate] = {}  # The correct ones, by their sources.
        self._starts: list[str] = []
        self._unusable: set[bytes] = set()  # The fingerprints of sources, and of whole structures.
        self._failures: collections.Counter[bytes] = collections.Counter()
        self._checkers: dict[str, RangeChecker] = {}
        self._checks: dict[str, dict[ShapeKey, StoredCheck]] = collections.defaultdict(dict)
        self._notes: list[str] = []
        for search in searches:
            self._learn_from(search)

    def dispatch(self, all_ranges: Sequence[ShapeRange]) -> StoredDispatch:
        # A single shape has had a search of its own, so it goes before a range that holds it too.
        singles = [self._single_shape(highest(ranges)) for ranges in all_ranges if not varying(ranges)]
        served = self._serve([ranges for ranges in all_ranges if varying(ranges)])
        regions = singles + [region for ranges, pieces in served for region in self._regions_of(ranges, pieces)]
        checks = {candidate: list(checks.values()) for candidate, checks in self._checks.items()}
        return StoredDispatch(regions=regions, checks=checks, notes=self._notes)

    def _learn_from(self, search: SearchRun) -> None:
        population, barred = Population(), self._store.standings.barred(search.id)
        for candidate in self._store.each_candidate(search):
            if candidate.id in barred or candidate.result["verdict"] == "wrong":
                self._unusable.add(fingerprint(candidate.source))
                continue
            population.add(candidate.as_presumed())
            if candidate.is_correct:
                self._candidates.setdefault(candidate.source, candidate)
        if winner := self._store.best_candidate(search):
            self._winners[key_of(search.settings["workload"]["shape"])] = winner
            self._starts.append(winner.source)
        leaders = [leader for leader in population.family_leaders() if leader.cost]
        self._starts += [self._store.candidate(leader.id).source for leader in leaders[:_STRUCTURES_PER_SEARCH]]

    def _is_usable(self, source: str) -> bool:
        return self._unusable.isdisjoint(_digests(source))

    def _serve(self, all_ranges: list[ShapeRange]) -> list[tuple[ShapeRange, list[ServedRange]]]:
        """Cut the ranges and check their kernels. After a failure they are cut afresh, from the times at hand."""
        most_shapes = _MOST_MEASURED_SHAPES if self._judges.target.has_device else _MOST_ESTIMATED_SHAPES
        while True:
            tuner = Tuner(self._judges, self._starts, self._is_usable, self._on_progress)
            served = [(ranges, partition(ranges, tuner, most_shapes)) for ranges in all_ranges]
            if all(self._passes(source, pieces) for _, pieces in served for source in _kernels_of(pieces)):
                for _, pieces in served:
                    self._explain_gaps(pieces, tuner)
                return served

    def _explain_gaps(self, pieces: list[ServedRange], tuner: Tuner) -> None:
        """Name one shape that is left to the reference because no kernel works there, and not for speed."""
        for shape in (shape for piece in pieces if piece.kernel is None for shape in piece.samples):
            if failure := tuner.failure(shape):
                self._notes.append(f"No kernel works at {describe_shape(shape)}: {failure}. {_STEP_HINT}")
                return

    def _passes(self, source: str, all_pieces: list[ServedRange]) -> bool:
        """Check a kernel over all that it serves, or at each shape if it serves only single ones."""
        pieces = [piece.ranges for piece in all_pieces if piece.kernel == source]
        checker = self._checkers.setdefault(source, RangeChecker(self._judges, source, self._on_progress, timed=True))
        for ranges in [_hull(pieces)] if any(map(varying, pieces)) else pieces:
            self._on_progress(Update(f"Checking the kernel for {describe_shape(ranges)}", notable=True))
            if failure := checker.first_failure(ranges):
                self._drop(source, failure)
                return False
        if source not in self._candidates:
            self._candidates[source] = self._add_candidate(source, checker.at(highest(ranges)))
        if not self._store.standings.get(self._candidates[source].id).may_win:  # It was rejected in another run.
            self._unusable.add(fingerprint(source))
            return False
        return True

    def _drop(self, source: str, failure: SizeCheck) -> None:
        structure, result = structure_of(source), failure.result
        self._failures[structure] += 1
        is_hopeless = result.verdict == "wrong" or self._failures[structure] >= _FAILURES_PER_STRUCTURE
        self._unusable.add(structure if is_hopeless else fingerprint(source))
        note = f"A kernel serves no range, since at {describe_shape(failure.shape)} it is {result.verdict}: "
        self._notes.append(f"{note}{result.reason}.")
        self._on_progress(Update(self._notes[-1], notable=True))

    def _add_candidate(self, source: str, check: SizeCheck) -> Candidate:
        """Store a kernel that no search has checked, so that it can be reviewed and measured as any other."""
        workload = self._judges.workload_at(check.shape)
        run = self._store.add_check_run(
            workload.name, self._judges.target.name, {"workload": stored_workload(workload)}
        )
        note = f"tuned for the range of {self._searches[0].id}"
        result = check.result.to_json()
        return self._store.add_candidate(run, source, result, tool_versions(), operator="step", note=note)

    def _regions_of(self, ranges: ShapeRange, pieces: list[ServedRange]) -> list[StoredRegion]:
        """The range's region. Before it comes each end that only its own search's winner can serve."""
        shapes = samples_of(ranges)
        for piece in pieces:
            if piece.kernel:
                shapes += piece.samples + [check.shape for check in self._passed_checks(piece.kernel, ranges)]
        region = fit_region(ranges, [(shape, _signature_at(self._judges, shape, ranges)) for shape in shapes])
        unserved = [shape for piece in pieces if piece.kernel is None for shape in piece.samples]
        ends = [end for end in (lowest(ranges), highest(ranges)) if end in unserved and self._winner_at(end)]
        stored_pieces = [self._stored_piece(piece, ranges) for piece in pieces]
        return [*map(self._single_shape, ends), stored_region(ranges, region, stored_pieces)]

    def _passed_checks(self, source: str, ranges: ShapeRange) -> list[SizeCheck]:
        checks = self._checkers[source].checks
        return [check for check in checks if all(sizes.holds(check.shape[name]) for name, sizes in ranges.items())]

    def _stored_piece(self, piece: ServedRange, whole: ShapeRange) -> StoredPiece:
        ranges = {name: list(piece.ranges[name]) for name in varying(whole)}
        if piece.kernel is None:
            return StoredPiece(ranges=ranges, candidate=None, times=[])
        candidate = self._candidates[piece.kernel]
        for check in self._passed_checks(piece.kernel, whole):
            self._record(candidate, check)
        shapes = sorted(piece.samples, key=lambda shape: math.prod(shape.values()))
        times = [stored_time(shape, self._judges.time(piece.kernel, shape).to_json()) for shape in shapes]
        return StoredPiece(ranges=ranges, candidate=candidate.id, times=times)

    def _winner_at(self, shape: Shape) -> Candidate | None:
        winner = self._winners.get(key_of(shape))
        return winner if winner and ranking.beats_baseline(winner.result) is not False else None

    def _single_shape(self, shape: Shape) -> StoredRegion:
        piece = StoredPiece(ranges={}, candidate=None, times=[])
        if winner := self._winner_at(shape):
            candidate = self._candidates[winner.source]  # Several searches may have the same winner.
            self._record(candidate, SizeCheck(shape, CheckResult.from_json(winner.result)))
            piece = StoredPiece(ranges={}, candidate=candidate.id, times=[stored_time(shape, winner.result)])
        region = Region(shape, _signature_at(self._judges, shape, only(shape)), [], [])
        return stored_region(only(shape), region, [piece])

    def _record(self, candidate: Candidate, check: SizeCheck) -> None:
        task, grad = self._judges.task(check.shape), self._judges.workload.grad
        stored = stored_check(check.shape, task, check.result.to_json(), grad=grad)
        self._checks[candidate.id][key_of(check.shape)] = stored


@functools.lru_cache(maxsize=256)
def _digests(source: str) -> tuple[bytes, bytes]:
    return fingerprint(source), structure_of(source)


def _kernels_of(pieces: list[ServedRange]) -> list[str]:
    return list(dict.fromkeys(piece.kernel for piece in pieces if piece.kernel))


def _hull(pieces: list[ShapeRange]) -> ShapeRange:
    """The smallest range that holds them all."""
    return {
        name: SizeRange(min(piece[name].low for piece in pieces), max(piece[name].high for piece in pieces), sizes.step)
        for name, sizes in pieces[0].items()
    }

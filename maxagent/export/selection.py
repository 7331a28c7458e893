"""What an export holds: its kernels, the shapes that each serves, and where each was checked and timed."""

import contextlib
import dataclasses
from dataclasses import dataclass

from maxagent.errors import InputError
from maxagent.evolve.emitted.regions import Region
from maxagent.evolve.shapes.formulas import forward_signature
from maxagent.evolve.shapes.records import stored_check, stored_region, stored_time
from maxagent.judge import Judge, Target, open_judge, stored_target
from maxagent.judge.protocol.task import InputTree
from maxagent.kernels.shapes import only
from maxagent.kernels.workload import Workload
from maxagent.runs import Candidate, KernelRun, SearchRun, Store
from maxagent.runs.dispatch import StoredCheck, StoredDispatch, StoredPiece, StoredRegion
from maxagent.source_files import fingerprint

_SLACK = 2  # The judge compares with a more precise result. An export has only the reference, which errs too.

Tolerances = list[tuple[float, float]]  # For each output, the bounds on the typical and on the worst error.


@dataclass(frozen=True)
class ExportedKernel:
    """A candidate, the name of its module in the export, and the checks that it passed."""

    module: str
    candidate: Candidate
    checks: list[StoredCheck]


@dataclass(frozen=True)
class Selection:
    """The kernels of one export, of which the first is `evolved.py`. `run` is the one that the export is named for."""

    run: KernelRun
    kernels: list[ExportedKernel]
    regions: list[StoredRegion]
    tolerances: Tolerances
    notes: list[str]
    has_many_shapes: bool
    input_tree: InputTree | None

    @property
    def workload(self) -> Workload:
        return Workload(**self.run.settings["workload"])

    @property
    def target(self) -> Target:
        return stored_target(self.run.target)


def select(store: Store, name: str) -> Selection:
    """The candidate that is named, or the winner of the run that is named, or all the kernels for that run's shapes."""
    found = store.run_or_candidate(name)
    if isinstance(found, Candidate):
        return _one_kernel(store, _unless_barred(store, found))
    run = store.kernel_run(found.id)
    if isinstance(run, SearchRun) and "shapes" in run.settings:
        return _many_kernels(store, store.searches_of_workload(run))
    return _one_kernel(store, _winner_of(store, run))


def _one_kernel(store: Store, candidate: Candidate) -> Selection:
    run = store.kernel_run(candidate.run)
    shape = run.settings["workload"]["shape"]
    with _forward_judge(run, shape) as judge:
        check = stored_check(shape, judge.task, candidate.result, grad=False)
        tolerances = _tolerances(judge, check)
        region = Region(shape, forward_signature(judge.task.full, grad=False), [], [])
    piece = StoredPiece(ranges={}, candidate=candidate.id, times=[stored_time(shape, candidate.result)])
    kernels, regions = [ExportedKernel("evolved", candidate, [check])], [stored_region(only(shape), region, [piece])]
    return Selection(run, kernels, regions, tolerances, [], has_many_shapes=False, input_tree=judge.task.input_tree)


def _many_kernels(store: Store, searches: list[SearchRun]) -> Selection:
    run = searches[0]
    dispatch = run.result.get("dispatch") if run.result else None
    if dispatch is None:
        raise InputError(
            f"The run {run.id} has not yet chosen the kernels for its shapes. Finish it with `maxagent evolve --resume "
            f"{run.id}`, or name one candidate."
        )
    barred = _barred_since(store, searches, dispatch)
    regions = [_without(barred, region) for region in dispatch["regions"]]
    notes = dispatch["notes"] + [
        f"{candidate} has been rejected or has failed since, so the reference runs in its place. "
        f"`maxagent evolve --resume {run.id}` chooses another kernel."
        for candidate in barred
    ]
    serving = [candidate for candidate in dispatch["checks"] if candidate not in barred]
    if not serving:  # The winner is still of use to `allow`.
        winner = _one_kernel(store, _winner_of(store, run))
        notes.append("No kernel is both correct and faster than XLA at these shapes, so the reference runs at all.")
        return dataclasses.replace(winner, regions=regions, notes=notes, has_many_shapes=True)

    kernels, bounds = [], []
    for number, candidate in enumerate(serving, start=1):
        checks = dispatch["checks"][candidate]
        module = f"evolved_{number}" if number > 1 else "evolved"
        kernels.append(ExportedKernel(module, store.candidate(candidate), checks))
        largest = max(checks, key=lambda check: sum(check["shape"].values()))
        with _forward_judge(run, largest["shape"]) as judge:
            bounds.append(_tolerances(judge, largest))
    loosest = [(max(pair[0] for pair in pairs), max(pair[1] for pair in pairs)) for pairs in zip(*bounds, strict=False)]
    return Selection(run, kernels, regions, loosest, notes, has_many_shapes=True, input_tree=judge.task.input_tree)


def _barred_since(store: Store, searches: list[SearchRun], dispatch: StoredDispatch) -> list[str]:
    """The kernels that may no longer win. One that failed on the device at any of the shapes serves none."""
    barred = {candidate for search in searches for candidate in store.standings.barred(search.id)}
    sources = {fingerprint(store.candidate(candidate).source) for candidate in barred}
    return [
        candidate
        for candidate in dispatch["checks"]
        if not store.standings.get(candidate).may_win or fingerprint(store.candidate(candidate).source) in sources
    ]


def _without(barred: list[str], region: StoredRegion) -> StoredRegion:
    pieces = [
        StoredPiece(ranges=piece["ranges"], candidate=None, times=[]) if piece["candidate"] in barred else piece
        for piece in region["pieces"]
    ]
    return region | {"pieces": pieces}


def _forward_judge(run: KernelRun, shape: dict[str, int]) -> contextlib.AbstractContextManager[Judge]:
    workload = dataclasses.replace(Workload(**run.settings["workload"]), shape=shape, grad=False)
    return open_judge(workload, stored_target(run.target))


def _tolerances(judge: Judge, check: StoredCheck) -> Tolerances:
    """Run the reference at a check's reduced shape, to find the error that the exported test is to allow."""
    sizes = {name: size for name, (_, size) in check["reduced_sizes"].items() if name in judge.task.dimensions}
    try:
        judge.task.at(sizes)
    except (KeyError, ValueError):  # They were chosen with the backward pass, or by another version of the judge.
        sizes = {}
    expectation = judge.oracle.at(sizes, only_one_variant=True).expectation
    if not expectation.variants:
        raise InputError(f"No test can be written for {judge.workload.name}: {expectation.flaw}.")
    outputs = next(iter(expectation.variants.values()))
    return [(_loosened(output.tolerance.typical), _loosened(output.tolerance.worst)) for output in outputs]


def _loosened(bound: float) -> float:
    return float(f"{_SLACK * bound:.2g}")


def _winner_of(store: Store, run: KernelRun) -> Candidate:
    if (winner := store.best_candidate(run)) is None:
        raise InputError(f"The run {run.id} has no correct kernel that was not rejected. See `maxagent leaderboard`.")
    return winner


def _unless_barred(store: Store, candidate: Candidate) -> Candidate:
    standing = store.standings.get(candidate.id)
    if rejected := standing.rejected_as:
        copy = "" if rejected == candidate.id else f" as {rejected}, which has the same source"
        raise InputError(
            f"{candidate.id} was rejected{copy}. To export it, run `maxagent review {candidate.id} --approve`."
        )
    if not standing.may_win:
        verdict = f"{standing.verdict} on the device" if standing.device_verdict else standing.verdict
        raise InputError(f"{candidate.id} is {verdict}, so it is not exported. Name its run, for the winner.")
    return candidate

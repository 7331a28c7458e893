"""Taking stored runs to their ends, one after another, on one pool of workers."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evolve.assistance import Assistant
from maxagent.evolve.budget import Budget
from maxagent.evolve.cluster import ClusterEvaluator, JudgeSpec
from maxagent.evolve.cluster_devices import ClusterDevices
from maxagent.evolve.confirmation import confirm_winner
from maxagent.evolve.evaluation import DirectEvaluator, Evaluator, LocalEvaluator
from maxagent.evolve.mutations import Operator, rewrites_for
from maxagent.evolve.search import Proposal, Search
from maxagent.evolve.shapes.dispatch import Dispatcher, require_one_function
from maxagent.evolve.shapes.judges import Judges
from maxagent.evolve.shapes.records import read_ranges
from maxagent.judge import FULL_SHAPE_SECONDS, Judge, Target, find_target, open_judge
from maxagent.kernels.imports.record import imports_of
from maxagent.kernels.shapes import describe_shape
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, SearchRun, Store, StoreError, Usage, ranking
from maxagent.runs.database import DISK_FULL_ERRORS
from maxagent.runs.dispatch import StoredDispatch
from maxagent.runs.results import SearchOutcome

_MEMORY_PER_SLOT = 3 * 2**30  # What a large kernel takes to compile or to interpret.


@dataclass(frozen=True)
class EvolveResult:
    """How one search ended.

    `best` is None if no candidate was correct, or all were rejected. `gain` compares it with its own seed. With several
    shapes, this is the search for the largest, and `dispatch` says which kernel serves which.
    """

    run: str
    evaluations: int
    seed: Candidate
    best: Candidate | None
    stopped_because: str
    workload: str = ""
    usage: Usage = field(default_factory=Usage)
    gain: ranking.Gain | None = None
    shape: dict[str, int] = field(default_factory=dict)
    other_searches: list["EvolveResult"] = field(default_factory=list)
    dispatch: StoredDispatch | None = None

    @property
    def beats_baseline(self) -> bool | None:
        """Whether the best is faster than the reference under `jax.jit`. None if that has no time."""
        return ranking.beats_baseline(self.best.result) if self.best else False

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "seed": self.seed.to_json(),
            "best": self.best and self.best.to_json(),
            "usage": vars(self.usage),
            "gain": self.gain and vars(self.gain),
            "other_searches": [search.to_json() for search in self.other_searches],
            "beats_baseline": self.beats_baseline,
        }


class Runner:
    """Takes runs to their ends. Ray starts when the first one needs it, and stops with `close`."""

    def __init__(
        self,
        store: Store,
        ray_address: str | None,
        allow_unconfined: bool,
        on_progress: Listener,
        operators: Sequence[Operator],
        assistant: Assistant | None = None,
    ) -> None:
        self._store = store
        self._address = ray_address
        self._allow_unconfined = allow_unconfined
        self._on_progress = on_progress
        self._operators = operators
        self._assistant = assistant
        self._cleanup = contextlib.ExitStack()
        self._pool: sandbox.Pool | None = None
        self._devices: dict[str, ClusterDevices] = {}
        if operators or assistant:  # A model may be behind them.
            sandbox.require_confinement(allow_unconfined)
        sandbox.remove_abandoned_scratch()

    def close(self) -> None:
        self._cleanup.close()

    def finish(self, run: SearchRun) -> EvolveResult:
        """Search until the run ends, unless it has ended, and report on it."""
        with self._store.claimed(run):
            outcome = run.result or self._search(run)
            self._store.set_result(run, outcome)
            best = self._store.best_candidate(run)  # A review or a measurement may have changed it since.
            return EvolveResult(
                run=run.id,
                evaluations=self._store.count(run),
                seed=next(self._store.each_candidate(run)),
                best=best,
                stopped_because=outcome["stopped_because"],
                workload=run.subject,
                usage=self._store.calls.usage([run]),
                gain=self._store.gain_over_seed(best) if best else None,
                shape=run.settings["workload"]["shape"],
            )

    def finish_workload(self, searches: Sequence[SearchRun]) -> EvolveResult:
        """Finish all of one workload's searches. If there are several, then decide which kernel serves which shape."""
        first, *later = searches
        if not later:
            return self.finish(first)
        with self._store.claimed(first, "shapes"):
            dispatch = (first.result and first.result.get("dispatch")) or self._dispatch(first, later)
            result, *others = (self.finish(run) for run in self._store.searches_of_workload(first) if run.result)
        usage = self._store.calls.usage(list(searches))
        return dataclasses.replace(result, usage=usage, other_searches=others, dispatch=dispatch)

    def _dispatch(self, first: SearchRun, later: Sequence[SearchRun]) -> StoredDispatch:
        settings = first.settings
        all_ranges = list(map(read_ranges, settings["shapes"]["ranges"]))
        workload, target = Workload(**settings["workload"]), find_target(first.target)
        with Judges(workload, target, settings["timeout"], self._store.folder) as judges:
            self._on_progress(Update(f"Tracing {workload.name} at its shapes"))
            require_one_function(judges, all_ranges)
            ended = self.finish(first)
            failures = [failure for run in later if (failure := self._finish_or_explain(run))]
            dispatch = Dispatcher(self._store, [first, *later], judges, self._on_progress).dispatch(all_ranges)
        dispatch["notes"] += failures
        best = ended.best.id if ended.best else None
        self._store.set_result(
            first, SearchOutcome(stopped_because=ended.stopped_because, best=best, dispatch=dispatch)
        )
        return dispatch

    def _finish_or_explain(self, run: SearchRun) -> str | None:
        """Nothing may be drafted for a tiny shape, and the other shapes can be served all the same."""
        try:
            self.finish(run)
        except sandbox.Outage:
            raise
        except InputError as error:
            return f"There was no search at {describe_shape(run.settings['workload']['shape'])}. {error}"
        return None

    def _search(self, run: SearchRun) -> SearchOutcome:
        settings = run.settings
        workload = Workload(**settings["workload"])
        has_many_shapes = "shapes" in settings
        where = f" at {describe_shape(workload.shape)}" if has_many_shapes else ""
        for source in (workload.source, settings["seed_source"] or ""):
            if problem := imports_of(source).changed_installation():
                raise InputError(f"The run {run.id} would judge other code than it began with: {problem}.")
        self._on_progress(Update(f"Run {run.id}: {run.subject} for {run.target}{where}", notable=True))
        session = self._assistant.join(self._store, run, self._on_progress) if self._assistant else None
        if self._address:  # A wrong one should not take minutes to show.
            self._started_pool()
        target = find_target(run.target)
        has_times = self._has_times(target)
        if not has_times and any(standing.is_timed for standing in self._store.standings.of(run.id)):
            raise InputError(f"This run has times, and {target.name} gives none here. Resume it beside the device.")
        with open_judge(workload, target, settings["timeout"], self._store.folder) as judge:
            seeds = _seeds(judge, settings["seed_source"]) + self._earlier_winners(run)
            if session:
                seeds += map(Proposal.of, session.earlier_children())
            judge.test_itself()
            evaluator = self._evaluator(judge, run)
            slow_operators = session.operators(judge) if session else ()
            operators = [*rewrites_for(target), *self._operators]
            # A cluster has cores to spare, and measures only what it has checked.
            may_screen = evaluator.time_source != "measured" and not self._address
            screens = may_screen and (judge.task.is_large or has_many_shapes)
            search = Search(self._store, run, evaluator, self._on_progress, operators, slow_operators, screens=screens)
            budget = Budget(settings["evaluations"], settings["seconds"], settings.get("stagnation"))
            reason = search.go(seeds, budget) if has_times else search.judge_only(seeds, budget)
            confirm_seconds = settings.get("confirm_seconds", FULL_SHAPE_SECONDS)
            best = confirm_winner(
                self._store, run, evaluator, confirm_seconds, self._on_progress, search.check_next_fastest
            )
        return SearchOutcome(stopped_because=reason, best=best.id if best else None)

    def _earlier_winners(self, run: SearchRun) -> list[Proposal]:
        """The winners at the workload's last two shapes. They bring their structures, and not only their knobs."""
        ids = [search.id for search in self._store.searches_of_workload(run)]
        earlier = map(self._store.search_run, ids[: ids.index(run.id)][-2:])
        winners = filter(None, map(self._store.best_candidate, earlier))
        return [Proposal(winner.source, "recall", f"{winner.id}, the winner at another shape") for winner in winners]

    def _has_times(self, target: Target) -> bool:
        """Whether candidates can be ranked: the target gives times here, or a cluster's devices are to give them."""
        return target.gives_times or bool(self._address)

    def _started_pool(self) -> sandbox.Pool:
        if self._pool is None:
            slots = max(1, min(sandbox.usable_cpus(), psutil.virtual_memory().total // _MEMORY_PER_SLOT))
            self._pool = self._cleanup.enter_context(sandbox.Pool(slots, self._address))
        return self._pool

    def _evaluator(self, judge: Judge, run: SearchRun) -> Evaluator:
        if self._address:
            return self._cluster_evaluator(judge, self._started_pool())
        evaluations_left = (run.settings["evaluations"] or math.inf) - self._store.count(run)
        # There is nothing to schedule, and Ray takes seconds to start.
        if evaluations_left <= 1 or not self._has_times(judge.target):
            return DirectEvaluator(judge)
        return LocalEvaluator(judge, self._started_pool())

    def _cluster_evaluator(self, judge: Judge, pool: sandbox.Pool) -> ClusterEvaluator:
        devices = self._cluster_devices(judge.target, pool)
        basis = judge.target.basis_on_cluster(pool)
        if judge.target.has_estimates and judge.target.basis == "compiled" and basis == "lowered":
            self._on_progress(Update("Not every node has libtpu, so all of them only lower.", notable=True))
        spec = JudgeSpec(judge.workload, judge.target.name, judge.timeout, self._allow_unconfined, basis=basis)
        return ClusterEvaluator(judge, pool, spec, devices)

    def _cluster_devices(self, target: Target, pool: sandbox.Pool) -> ClusterDevices | None:
        """The cluster's devices for a target, or None if it is not one whose devices can be found."""
        chip = target.platform.chip
        needs_device = not target.has_estimates
        if chip is None or not target.is_detectable:
            return None
        devices = self._devices.setdefault(target.name, ClusterDevices(pool, target.name, chip, self._on_progress))
        if not devices.is_offered(waits=needs_device) and needs_device:
            raise sandbox.Outage(
                f"{target.name} needs a device, and the cluster has no GPU of that kind that JAX can drive. Add a "
                "node with one, or give --target the kind that it has."
            )
        return devices


def _seeds(judge: Judge, given: str | None) -> list[Proposal]:
    """The kernels that a search starts from: the `given` one, or else drafts."""
    workload = judge.workload
    if given:
        # A built-in's seed that has no gradient is of no use under `--grad`.
        lacks_gradient = workload.grad and given == workload.seed_source and "custom_vjp" not in given
        if not lacks_gradient:
            return [Proposal(given, "seed", is_built_in=given == workload.seed_source)]
    drafts = judge.drafts()
    if not drafts.kernels:
        raise InputError(
            f"No kernel can be drafted for {workload.name}: {drafts.reason}. Give a first one with --from KERNEL.py."
        )
    return [Proposal(draft.source, "draft", f"draft: {draft.summary}") for draft in drafts.kernels]


@contextlib.contextmanager
def stopping_at_a_full_disk() -> Iterator[None]:
    """Turn a full disk, under the store or elsewhere, into an error that says how to go on."""
    try:
        yield
    except (OSError, StoreError) as error:
        is_full = error.is_disk_failure if isinstance(error, StoreError) else error.errno in DISK_FULL_ERRORS
        if not is_full:
            raise
        raise sandbox.Outage(
            "The disk is full, or cannot be written. Every verdict so far is stored: free some space, "
            "and run `maxagent evolve --resume`."
        ) from None

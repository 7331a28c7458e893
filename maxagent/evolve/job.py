"""`maxagent evolve` as functions: start runs, or go on with them."""

import contextlib
import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evolve.assistance import Assistant
from maxagent.evolve.budget import Budget
from maxagent.evolve.mutations import Operator
from maxagent.evolve.plan import Plan, plans_for
from maxagent.evolve.runner import EvolveResult, Runner, stopping_at_a_full_disk
from maxagent.evolve.shapes.records import stored_ranges
from maxagent.evolve.shapes.searches import ranges_of, shapes_to_search, share_of
from maxagent.judge import (
    DEFAULT_TIMEOUT,
    FULL_SHAPE_SECONDS,
    Target,
    find_target,
    lint,
    read_kernel,
    require_jax_reference,
    require_timeout,
)
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.workload import Workload, load_workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, SearchRun, Store
from maxagent.runs.settings import SearchSettings, StoredShapes, stored_workload


@dataclasses.dataclass(frozen=True)
class JobResult:
    """The searches of one job, and in `failures` the reason for each workload that could not be searched."""

    runs: list[EvolveResult]
    failures: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {"runs": [run.to_json() for run in self.runs], "failures": self.failures}


def evolve(
    workload: str | Path,
    *,
    target: str | None = None,
    start_from: str | Path | None = None,
    shape: str | Mapping[str, int | str] | Sequence[str | Mapping[str, int | str]] | None = None,
    dtype: str | None = None,
    grad: bool = False,
    evaluations: int | None = None,
    seconds: float | None = None,
    stagnation: int | None = None,
    confirm_seconds: float = FULL_SHAPE_SECONDS,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    operators: Sequence[Operator] = (),
    llm: Assistant | None = None,
    ray_address: str | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> EvolveResult:
    """Search for a faster kernel, starting from the file `start_from`, a built-in's seed, or a draft.

    `timeout` limits each candidate, and `confirm_seconds` the winner's check at the full shape. With no other limit, it
    makes 40 evaluations. `operators` are used beside the built-in ones. No model is called without an `llm`.
    `shape` may be a range, as in "seq=512..8192", or a list of shapes and ranges. The result then has a `dispatch`.
    """
    arguments = locals()  # Each field of a plan is the argument of the same name.
    plan = Plan(**{name: arguments[name] for name in Plan.model_fields})
    with stopping_at_a_full_disk(), Store(runs) as store:
        added = add_runs(store, [plan], ray_address, allow_unconfined, llm)
        with contextlib.closing(Runner(store, ray_address, allow_unconfined, on_progress, operators, llm)) as runner:
            return runner.finish_workload(added)


def evolve_all(
    workloads: Sequence[str | Path],
    *,
    operators: Sequence[Operator] = (),
    llm: Assistant | None = None,
    ray_address: str | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
    **options: Any,
) -> JobResult:
    """Run one search after another, as one job.

    Folders in JAXBench's layout and TOML job files stand for their workloads. `options` are those of `evolve`, and hold
    for each workload.
    """
    plans = [plan for name in workloads for plan in plans_for(name, **options)]
    with stopping_at_a_full_disk(), Store(runs) as store:
        added = add_runs(store, plans, ray_address, allow_unconfined, llm)
        runner = Runner(store, ray_address, allow_unconfined, on_progress, operators, llm)
        return _finish_all(_by_workload(store, added), runner, on_progress)


def resume(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER, **options: Any) -> EvolveResult:
    """Go on with one run, the latest by default. `options` are those of `resume_all`."""
    with Store(runs, create=False) as store:
        name = store.search_run(run).id
    return resume_all(name, runs=runs, **options).runs[0]


def resume_all(
    run: str | None = None,
    *,
    evaluations: int | None = None,
    seconds: float | None = None,
    stagnation: int | None = None,
    operators: Sequence[Operator] = (),
    llm: Assistant | None = None,
    ray_address: str | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> JobResult:
    """Go on with a run, or without one, with all those of the latest job. Without new limits, they keep theirs."""
    with stopping_at_a_full_disk(), Store(runs, create=False) as store:
        found = store.search_run(run)
        workloads = _by_workload(store, [found] if run else store.runs_of_job(found))
        if any(limit is not None for limit in (evaluations, seconds, stagnation)):
            budget = Budget(evaluations, seconds, stagnation)
            for searches in workloads:
                for position, search in enumerate(searches):
                    store.reopen(search, _with_limits(search.settings, share_of(budget, position, len(searches))))
        elif len(workloads) == 1:  # In a job of several workloads, those that have ended stay so.
            for search in workloads[0]:
                store.reopen(search, search.settings)
        chosen = [store.search_run(search.id) for searches in workloads for search in searches]
        if llm:
            chosen = [store.update_settings(search, search.settings | {"llm": llm.to_json()}) for search in chosen]
        if any(_runs_foreign_code(search.settings) for search in chosen):
            sandbox.require_confinement(allow_unconfined)
        address = ray_address or found.settings.get("ray_address")
        runner = Runner(store, address, allow_unconfined, on_progress, operators, llm)
        return _finish_all(_by_workload(store, chosen), runner, on_progress)


def add_runs(
    store: Store, plans: list[Plan], ray_address: str | None, allow_unconfined: bool, llm: Assistant | None
) -> list[SearchRun]:
    """Store a run for each plan, or several if it has several shapes, as one job.

    All are checked before any is stored, so that a typing mistake in the last one does not surface hours from now.
    """
    job = secrets.token_hex(4)
    checked: list[tuple[Target, SearchSettings]] = []
    for number, plan in enumerate(plans):
        target = find_target(plan.target)
        all_ranges = ranges_of(plan, target.backend)
        shapes = shapes_to_search(all_ranges) or [{}]
        for position, shape in enumerate(shapes):
            workload = load_workload(plan.workload, target.backend, shape or None, plan.dtype, grad=plan.grad)
            require_jax_reference(workload)
            settings = settings_of(plan, workload, llm) | {"job": job, "ray_address": ray_address}
            if plan.start_from:
                settings["seed_source"] = _read_seed(Path(plan.start_from), target, allow_unconfined)
            if len(shapes) > 1:
                budget = Budget(plan.evaluations, plan.seconds, plan.stagnation)
                settings = _with_limits(settings, share_of(budget, position, len(shapes)))
                settings["shapes"] = StoredShapes(workload_number=number, ranges=list(map(stored_ranges, all_ranges)))
            checked.append((target, settings))
    return [store.add_search_run(settings["workload"]["name"], target.name, settings) for target, settings in checked]


def settings_of(plan: Plan, workload: Workload, llm: Assistant | None) -> SearchSettings:
    """Check a plan's limits, and return the settings of a search from the workload's own seed."""
    require_timeout(plan.timeout)
    budget = Budget(plan.evaluations, plan.seconds, plan.stagnation)
    return SearchSettings(
        seconds=plan.seconds,
        stagnation=plan.stagnation,
        confirm_seconds=plan.confirm_seconds,
        seed=plan.seed,
        timeout=plan.timeout,
        workload=stored_workload(workload),
        seed_source=workload.seed_source,
        evaluations=budget.evaluations,
        llm=llm.to_json() if llm else None,
    )


def _with_limits(settings: SearchSettings, budget: Budget) -> SearchSettings:
    return settings | {"evaluations": budget.evaluations, "seconds": budget.seconds, "stagnation": budget.stagnation}


def _runs_foreign_code(settings: SearchSettings) -> bool:
    """Whether a search judges code that a model or a user wrote, and not only maxagent's own seeds and drafts."""
    has_given_seed = settings["seed_source"] != settings["workload"]["seed_source"]
    return bool(settings.get("llm")) or has_given_seed


def _read_seed(path: Path, target: Target, allow_unconfined: bool) -> str:
    """The source of the kernel that `--from` names, if it may be run."""
    source = read_kernel(path, target)
    try:
        lint(source)
    except Rejected as rejection:
        raise InputError(f"Cannot start from {path}: {rejection.reason}.") from None
    sandbox.require_confinement(allow_unconfined)
    return source


def _by_workload(store: Store, runs: list[SearchRun]) -> list[list[SearchRun]]:
    """The searches of each workload that has one among `runs`."""
    groups = map(store.searches_of_workload, runs)
    return list({searches[0].id: searches for searches in groups}.values())


def _finish_all(workloads: list[list[SearchRun]], runner: Runner, on_progress: Listener) -> JobResult:
    """Take each workload's searches to their ends. One workload that cannot be searched does not stop the others."""
    result = JobResult([], {})
    with contextlib.closing(runner):
        for searches in workloads:
            try:
                result.runs.append(runner.finish_workload(searches))
            except InputError as error:
                if len(workloads) == 1 or isinstance(error, sandbox.Outage):
                    raise
                result.failures[searches[0].subject] = str(error)
                on_progress(Update(str(error), notable=True))
    return result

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
from maxagent.evolve.operators import Operator
from maxagent.evolve.plan import Plan, plans_for
from maxagent.evolve.runner import EvolveResult, Runner, stopping_at_a_full_disk, timed_target
from maxagent.judge import (
    DEFAULT_TIMEOUT,
    FULL_SHAPE_SECONDS,
    Target,
    lint,
    read_kernel,
    require_jax_reference,
    require_timeout,
)
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.workload import Workload, load_workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, SearchRun, Store
from maxagent.runs.settings import SearchSettings, stored_workload


@dataclasses.dataclass(frozen=True)
class JobResult:
    """`failures` gives the reason for each workload that could not be searched."""

    runs: list[EvolveResult]
    failures: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {"runs": [one.to_json() for one in self.runs], "failures": self.failures}


def evolve(
    workload: str | Path,
    *,
    target: str | None = None,
    start_from: str | Path | None = None,
    shape: str | Mapping[str, int] | None = None,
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
    """
    given = locals()
    plan = Plan(**{name: given[name] for name in Plan.model_fields})
    with stopping_at_a_full_disk(), Store(runs) as store:
        added = add_runs(store, [plan], ray_address, allow_unconfined, llm)
        return _work_through(
            added, Runner(store, ray_address, allow_unconfined, on_progress, operators, llm), on_progress
        ).runs[0]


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
    """One search after another, as one job. Folders in JAXBench's layout and TOML job files stand for their workloads.

    `options` are those of `evolve`, and hold for each workload.
    """
    plans = [plan for name in workloads for plan in plans_for(name, **options)]
    with stopping_at_a_full_disk(), Store(runs) as store:
        added = add_runs(store, plans, ray_address, allow_unconfined, llm)
        return _work_through(
            added, Runner(store, ray_address, allow_unconfined, on_progress, operators, llm), on_progress
        )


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
    limits = {"evaluations": evaluations, "seconds": seconds, "stagnation": stagnation}
    with stopping_at_a_full_disk(), Store(runs, create=False) as store:
        found = store.search_run(run)
        chosen = [found] if run else store.runs_of_job(found)
        if any(limit is not None for limit in limits.values()):
            Budget(evaluations, seconds, stagnation)
            chosen = [
                store.reopen(
                    one, one.settings | {"evaluations": evaluations, "seconds": seconds, "stagnation": stagnation}
                )
                for one in chosen
            ]
        elif len(chosen) == 1:
            chosen = [store.reopen(found, found.settings)]
        if llm:
            chosen = [store.update_settings(one, one.settings | {"llm": llm.to_json()}) for one in chosen]
        if any(map(_holds_foreign_code, chosen)):
            sandbox.require_confinement(allow_unconfined)
        address = ray_address or found.settings.get("ray_address")
        return _work_through(chosen, Runner(store, address, allow_unconfined, on_progress, operators, llm), on_progress)


def _holds_foreign_code(run: SearchRun) -> bool:
    return bool(run.settings.get("llm") or run.settings["seed_source"] != run.settings["workload"]["seed_source"])


def add_runs(
    store: Store, plans: list[Plan], ray_address: str | None, allow_unconfined: bool, llm: Assistant | None
) -> list[SearchRun]:
    """All are checked first, so that a typing mistake in the last one does not surface hours from now."""
    job, checked = secrets.token_hex(4), []
    for plan in plans:
        target = timed_target(plan.target, ray_address)
        workload = load_workload(plan.workload, target.backend, plan.shape, plan.dtype, grad=plan.grad)
        require_jax_reference(workload)
        settings = settings_of(plan, workload, llm) | {"job": job, "ray_address": ray_address}
        if plan.start_from:
            settings["seed_source"] = _given_seed(Path(plan.start_from), target, allow_unconfined)
        checked.append((workload.name, target.name, settings))
    return [store.add_search_run(*one) for one in checked]


def settings_of(plan: Plan, workload: Workload, llm: Assistant | None) -> SearchSettings:
    require_timeout(plan.timeout)
    return {
        "seconds": plan.seconds,
        "stagnation": plan.stagnation,
        "confirm_seconds": plan.confirm_seconds,
        "seed": plan.seed,
        "timeout": plan.timeout,
        "workload": stored_workload(workload),
        "seed_source": workload.seed_source,
        "evaluations": Budget(plan.evaluations, plan.seconds, plan.stagnation).evaluations,
        "llm": llm.to_json() if llm else None,
    }


def _given_seed(path: Path, target: Target, allow_unconfined: bool) -> str:
    source = read_kernel(path, target)
    try:
        lint(source)
    except Rejected as rejection:
        raise InputError(f"Cannot start from {path}: {rejection.reason}.") from None
    sandbox.require_confinement(allow_unconfined)
    return source


def _work_through(runs: list[SearchRun], runner: Runner, on_progress: Listener) -> JobResult:
    """One workload that cannot be searched does not stop the others."""
    result = JobResult([], {})
    with contextlib.closing(runner):
        for run in runs:
            try:
                result.runs.append(runner.finish(run))
            except InputError as error:
                if len(runs) == 1 or isinstance(error, sandbox.Outage):
                    raise
                result.failures[run.subject] = str(error)
                on_progress(Update(str(error), notable=True))
    return result

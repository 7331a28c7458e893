"""`maxagent evolve` as functions: start a run, or go on with one."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evolve.budget import Budget
from maxagent.evolve.search import Search
from maxagent.judge import DEFAULT_TIMEOUT, Judge, open_judge
from maxagent.judge.lint import lint
from maxagent.judge.result import Rejected
from maxagent.judge.targets import find_target
from maxagent.judge.targets.base import Target
from maxagent.kernels.workload import Workload, load_workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Candidate, Run, Store
from maxagent.source_files import read_source

_MEMORY_PER_SLOT = 3 * 2**30  # What libtpu takes to compile a large kernel.


@dataclass(frozen=True)
class EvolveResult:
    """`best` is None if no candidate was correct."""

    run: str
    evaluations: int
    seed: Candidate
    best: Candidate | None
    stopped_because: str

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "seed": self.seed.to_json(), "best": self.best and self.best.to_json()}


def evolve(
    workload: str | Path,
    *,
    target: str | None = None,
    start_from: str | Path | None = None,
    shape: str | Mapping[str, int] | None = None,
    dtype: str | None = None,
    evaluations: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> EvolveResult:
    """Search for a faster kernel, starting from the file `start_from` or a built-in workload's own seed.

    `timeout` limits each candidate. With neither `evaluations` nor `seconds`, it makes 40 evaluations.
    """
    budget = Budget(evaluations, seconds)
    chosen = _timed_target(target)
    loaded = load_workload(workload, chosen.backend, shape, dtype)
    settings = {
        "workload": dataclasses.asdict(loaded),
        "seed_source": _seed_source(loaded, start_from, allow_unconfined),
        "seed": seed,
        "timeout": timeout,
        "evaluations": budget.evaluations,
        "seconds": seconds,
    }
    with Store(runs) as store:
        on_progress(Update(f"Running the reference of {loaded.name}"))
        with open_judge(loaded, chosen, timeout, store.folder) as judge:
            judge.test_itself()
            return _search(
                store, store.add_run("evolve", loaded.name, chosen.name, settings), judge, budget, on_progress
            )


def resume(
    run: str | None = None,
    *,
    evaluations: int | None = None,
    seconds: float | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> EvolveResult:
    """Go on with a run, the latest by default. Without new limits, it keeps those that it had."""
    with Store(runs, create=False) as store:
        found = store.run(run, ("evolve",))
        settings = found.settings
        if evaluations is not None or seconds is not None:
            settings = {**settings, "evaluations": evaluations, "seconds": seconds}
        budget = Budget(settings["evaluations"], settings["seconds"])
        workload = Workload(**settings["workload"])
        if settings["seed_source"] != workload.seed_source:
            sandbox.require_confinement(allow_unconfined)
        store.update_settings(found, settings)
        on_progress(Update(f"Running the reference of {workload.name}"))
        with open_judge(workload, _timed_target(found.target), settings["timeout"], store.folder) as judge:
            judge.test_itself()
            return _search(store, found, judge, budget, on_progress)


def _timed_target(name: str | None) -> Target:
    target = find_target(name)
    if target.evidence is None:
        raise InputError(f"A search needs times, and {name} gives none without the device. Run it where there is one.")
    return target


def _seed_source(workload: Workload, start_from: str | Path | None, allow_unconfined: bool) -> str:
    if start_from is None:
        if workload.seed_source is None:
            raise InputError(f"The workload {workload.name} has no seed kernel. Give one with --from KERNEL.py.")
        return workload.seed_source
    source = read_source(Path(start_from), "kernel")
    try:
        lint(source)
    except Rejected as rejection:
        raise InputError(f"Cannot start from {start_from}: {rejection.reason}.") from None
    sandbox.require_confinement(allow_unconfined)
    return source


def _search(store: Store, run: Run, judge: Judge, budget: Budget, on_progress: Listener) -> EvolveResult:
    on_progress(Update(f"Run {run.id}: {run.subject} for {run.target}", notable=True))
    slots = max(1, min(sandbox.usable_cpus(), psutil.virtual_memory().total // _MEMORY_PER_SLOT))
    with sandbox.Pool(slots) as pool:
        stopped_because = Search(store, run, budget, on_progress).go(judge, pool)
    candidates = store.candidates(run)
    best = min(candidates, key=lambda candidate: candidate.rank_key)
    return EvolveResult(run.id, len(candidates), candidates[0], best if best.is_correct else None, stopped_because)

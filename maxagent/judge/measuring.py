"""`maxagent measure` as a function: a run's best estimates, checked and timed on the real device."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge.pipeline import DEFAULT_TIMEOUT, open_judge
from maxagent.judge.protocol.result import CheckResult
from maxagent.judge.targets.registry import find_target
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Candidate, Store


@dataclass(frozen=True)
class MeasuredCandidate:
    """A candidate as the run judged it, and what the device made of it."""

    candidate: Candidate
    measured: CheckResult

    @property
    def error(self) -> float | None:
        """The run's time over the device's, less one. Below zero, the run was too hopeful."""
        before, now = self.candidate.result["time_ms"], self.measured.time_ms
        return before / now - 1 if before and now else None

    def to_json(self) -> dict[str, Any]:
        return {"candidate": self.candidate.to_json(), "measured": self.measured.to_json(), "error": self.error}


@dataclass(frozen=True)
class MeasureResult:
    """What the device made of a run's best candidates, and the id of the one that now wins."""

    run: str
    comparisons: list[MeasuredCandidate]
    winner: str | None

    @property
    def median_error(self) -> float | None:
        """The median size of the run's relative errors, or None if no candidate has both times."""
        errors = [abs(comparison.error) for comparison in self.comparisons if comparison.error is not None]
        return statistics.median(errors) if errors else None

    def to_json(self) -> dict[str, Any]:
        comparisons = [comparison.to_json() for comparison in self.comparisons]
        return {**vars(self), "comparisons": comparisons, "median_error": self.median_error}


def measure(
    run: str | None = None,
    *,
    top: int = 5,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> MeasureResult:
    """Judge a run's `top` candidates on its target, which must be present. Their estimates stay in the store."""
    if top < 1:
        raise InputError(f"--top is {top}. Give 1 or more.")
    with Store(runs, create=False) as store:
        found = store.kernel_run(run)
        store.require_writable()
        target = find_target(found.target)
        if not target.has_device:
            raise InputError(
                f"This machine has no {target.name} that JAX can drive. Copy {store.folder} to one that has, and run "
                "`maxagent measure` there."
            )
        if not (leaders := store.standings.leaders(found.id, top)):
            raise InputError(f"The run {found.id} has no correct candidate to measure. See `maxagent leaderboard`.")
        sandbox.require_confinement(allow_unconfined)
        comparisons = []
        with open_judge(Workload(**found.settings["workload"]), target, timeout) as judge:
            for number, leader in enumerate(leaders):
                candidate = store.candidate(leader.id).as_in_its_run()
                on_progress(Update(f"Measuring {candidate.id}", number, len(leaders)))
                seed = store.seed_of(candidate)
                result = judge.evaluate(candidate.source, seed=seed.source if seed else None)
                comparisons.append(MeasuredCandidate(candidate, result))
                store.standings.add_measurement(candidate.id, result.to_json())
        winner = store.standings.winner(found.id)
    return MeasureResult(found.id, comparisons, winner.id if winner else None)

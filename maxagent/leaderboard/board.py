"""`maxagent leaderboard` and `maxagent diff` as functions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxagent.leaderboard.spreadsheet import as_csv
from maxagent.runs import DEFAULT_FOLDER, Candidate, Store
from maxagent.runs.ranking import Gain
from maxagent.runs.standings import Standing
from maxagent.source_files import unified_diff


@dataclass(frozen=True)
class Leaderboard:
    """A run's `candidates`: the best first, then the rejected, unchecked and failed ones. `gain` is the winner's."""

    run: str
    workload: str
    target: str | None
    candidates: list[Candidate]
    winner: str | None = None
    standings: dict[str, Standing] = field(default_factory=dict, repr=False)
    gain: Gain | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "workload": self.workload,
            "target": self.target,
            "winner": self.winner,
            "gain": self.gain and vars(self.gain),
            "candidates": [self._row(candidate) for candidate in self.candidates],
        }

    def to_csv(self) -> str:
        return as_csv(self.to_json()["candidates"])

    def _row(self, candidate: Candidate) -> dict[str, Any]:
        """A candidate as JSON, with what reviewers and devices found after its run had judged it."""
        standing = self.standings.get(candidate.id)
        return candidate.to_json() | {
            "rejected_as": standing.rejected_as if standing else None,
            "device_verdict": standing.device_verdict if standing else None,
            "device_ms": standing.device_ms if standing else None,
        }


@dataclass(frozen=True)
class Diff:
    """The change from `other` to `candidate`. A seed has no `other`, so all of it is new."""

    candidate: Candidate
    other: Candidate | None
    diff: str

    def to_json(self) -> dict[str, Any]:
        return {"candidate": self.candidate.to_json(), "other": self.other and self.other.to_json(), "diff": self.diff}


def leaderboard(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> Leaderboard:
    """The standings of a run, by default the latest search. Any unique start of an id will do."""
    with Store(runs, create=False) as store:
        found = store.kernel_run(run)
        candidates = store.candidates(found)
        standings = {standing.id: standing for standing in store.standings.of(found.id)}
        ranked = sorted(candidates, key=lambda candidate: standings[candidate.id].table_key)
        winner = ranked[0] if ranked and standings[ranked[0].id].may_win else None
        gain = store.gain_over_seed(winner) if winner else None
    return Leaderboard(found.id, found.subject, found.target, ranked, winner.id if winner else None, standings, gain)


def diff(candidate: str, other: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> Diff:
    """A unified diff of `candidate` against `other`, by default its parent."""
    with Store(runs, create=False) as store:
        after = store.candidate(candidate)
        other = after.parent if other is None else other
        before = None if other is None else store.candidate(other)
    old, old_name = (before.source, f"{before.id}.py") if before else ("", "/dev/null")
    return Diff(after, before, unified_diff(old, after.source, old_name, f"{after.id}.py"))

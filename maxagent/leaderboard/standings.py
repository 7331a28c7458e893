"""`maxagent leaderboard` and `maxagent diff` as functions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.runs import DEFAULT_FOLDER, Candidate, Store
from maxagent.runs.store import unified_diff


@dataclass(frozen=True)
class Leaderboard:
    """`candidates` are best first, with the failures last."""

    run: str
    workload: str
    target: str | None
    candidates: list[Candidate]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "candidates": [candidate.to_json() for candidate in self.candidates]}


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
        found = store.run(run, ("evolve", "check"))
        ranked = sorted(store.candidates(found), key=lambda candidate: candidate.rank_key)
    return Leaderboard(found.id, found.subject, found.target, ranked)


def diff(candidate: str, other: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> Diff:
    """A unified diff of `candidate` against `other`, by default its parent."""
    with Store(runs, create=False) as store:
        after = store.candidate(candidate)
        other = other or after.parent
        before = store.candidate(other) if other else None
    old, old_name = (before.source, f"{before.id}.py") if before else ("", "/dev/null")
    return Diff(after, before, unified_diff(old, after.source, old_name, f"{after.id}.py"))

"""A run's candidates in brief, with what reviewers said of them and what a device measured. It decides the winner."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import sqlite_utils

Decision = Literal["approved", "rejected"]

# The kinds of time, in their order of rank. Times of different kinds are never compared.
MEASURED, COMPILED_ESTIMATE, LOWERED_ESTIMATE, COMPILED_BOUND, LOWERED_BOUND, UNTIMED, FAILED = range(7)
MEASURED_LATER = -1  # By `maxagent measure`, perhaps on another machine.
LOWER_BOUNDS = COMPILED_BOUND, LOWERED_BOUND


@dataclass(frozen=True)
class Review:
    """Without a `decision` it is only a comment. A candidate's latest decision holds."""

    candidate: str
    created: str
    decision: Decision | None
    comment: str

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True)
class Measurement:
    """A later verdict from a device. `result` holds the `check` fields."""

    candidate: str
    created: str
    result: dict[str, Any]


class Standing(NamedTuple):
    """A candidate without its source.

    `device_verdict` and `device_ms` are from its latest `Measurement`, and so then are its speed-up and roofline share.
    """

    id: str
    run: str
    number: int
    created: str
    parent: str | None
    operator: str
    note: str
    verdict: str
    reason: str
    rule: str | None
    basis: str | None
    kind: int
    time_ms: float | None
    speedup: float | None
    roofline_fraction: float | None
    decision: Decision | None
    device_verdict: str | None
    device_ms: float | None
    rank_kind: int
    rank_ms: float
    may_win: bool

    @property
    def rank_key(self) -> tuple[int, float, int]:
        """Sorts best first."""
        return self.rank_kind, self.rank_ms, self.number

    @property
    def evidence(self) -> str:
        """That of `time_ms`."""
        return "measured" if self.kind == MEASURED else "estimated"

    @property
    def time_is_lower_bound(self) -> bool:
        return self.kind in LOWER_BOUNDS


# The ranking. It is in SQL so that a winner is found without reading its whole run.
_DERIVED = {
    "rank_kind": f"iif(device_verdict != 'correct', {FAILED}, iif(device_ms IS NULL, kind, {MEASURED_LATER}))",
    "rank_ms": f"iif(device_verdict != 'correct', 0.0, coalesce(device_ms, iif(kind < {UNTIMED}, time_ms, 0.0)))",
    "may_win": f"kind != {FAILED} AND decision IS NOT 'rejected' AND coalesce(device_verdict, 'correct') = 'correct'",
}
_SELECT = f"SELECT {', '.join(f'{_DERIVED.get(name, name)} AS {name}' for name in Standing._fields)} FROM standings"


class Standings:
    def __init__(self, database: sqlite_utils.Database) -> None:
        self._database = database

    def of(self, run: str) -> list[Standing]:
        """In the order in which they were judged."""
        return self._select("WHERE run = ? ORDER BY number", run)

    def one(self, candidate: str) -> Standing:
        return self._select("WHERE id = ?", candidate)[0]

    def leaders(self, run: str, count: int) -> list[Standing]:
        """The best of those that may win, the winner first."""
        return self._select("WHERE run = ? AND may_win ORDER BY rank_kind, rank_ms, number LIMIT ?", run, count)

    def winner(self, run: str) -> Standing | None:
        return next(iter(self.leaders(run, 1)), None)

    def seed_of(self, candidate: str) -> Standing:
        """Its earliest ancestor."""
        ancestors = "SELECT ? UNION SELECT parent FROM standings JOIN line USING (id) WHERE parent IS NOT NULL"
        line = f"WITH RECURSIVE line (id) AS ({ancestors}) SELECT id FROM line"
        return self._select(f"WHERE id IN ({line}) ORDER BY number LIMIT 1", candidate)[0]

    def counts(self) -> dict[str, int]:
        """How many candidates each run has."""
        return dict(self._database.execute("SELECT run, count(*) FROM standings GROUP BY run").fetchall())

    def rejected_twin(self, candidate: str) -> str | None:
        """A candidate with the same source, in any run, that was rejected."""
        same = "source = (SELECT source FROM candidates WHERE id = ?)"
        query = f"SELECT id FROM standings CROSS JOIN candidates USING (id) WHERE decision = 'rejected' AND {same}"
        return next((str(row[0]) for row in self._database.execute(query, [candidate]).fetchall()), None)

    def add_review(self, candidate: str, decision: Decision | None, comment: str) -> Review:
        review = Review(candidate, datetime.now(UTC).isoformat(), decision, comment)
        self._database.table("reviews").insert(vars(review))
        return review

    def reviews(self, candidate: str) -> list[Review]:
        query = "SELECT candidate, created, decision, comment FROM reviews WHERE candidate = ? ORDER BY id"
        return [Review(*row) for row in self._database.execute(query, [candidate]).fetchall()]

    def add_measurement(self, candidate: str, result: dict[str, Any]) -> Measurement:
        measurement = Measurement(candidate, datetime.now(UTC).isoformat(), result)
        self._database.table("measurements").insert(vars(measurement))
        return measurement

    def measurements(self, candidate: str) -> list[Measurement]:
        query = "SELECT created, result FROM measurements WHERE candidate = ? ORDER BY id"
        rows = self._database.execute(query, [candidate]).fetchall()
        return [Measurement(candidate, created, json.loads(result)) for created, result in rows]

    def _select(self, clause: str, *values: Any) -> list[Standing]:
        rows = self._database.execute(f"{_SELECT} {clause}", values).fetchall()
        return [Standing._make((*facts, bool(may_win))) for *facts, may_win in rows]

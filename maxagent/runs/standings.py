"""A run's candidates in brief, with what reviewers said of them and what a device measured. It decides the winner."""

import json
import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlite_utils

from maxagent.runs.database import read_result, transaction
from maxagent.runs.ranking import FAILED, LOWER_BOUNDS, MEASURED, Rank, rank_of
from maxagent.runs.records import Decision, current_result
from maxagent.source_files import fingerprint

_LONGEST_TEXT = 500
_DEVICE_VERDICTS = "correct", "wrong", "invalid"  # A time-out or a lost process says nothing against the kernel.
_TASK = "json_extract({}.settings, '$.workload.source', '$.workload.shape', '$.workload.dtype', '$.workload.grad')"
_FAILURES_ON_THE_DEVICE = f"""
    SELECT measurement, measurements.result FROM standings
    JOIN measurements ON measurements.id = measurement AND candidate = standings.id
    JOIN runs AS theirs ON theirs.id = run JOIN runs AS ours ON ours.id = ?
    WHERE fingerprint = ? AND device_verdict != 'correct'
    AND theirs.target = ours.target AND {_TASK.format("theirs")} = {_TASK.format("ours")}"""
_UNMEASURED_COPIES = """
    SELECT standings.id FROM standings LEFT JOIN measurements ON measurements.id = measurement
    WHERE fingerprint = ? AND candidate IS NOT standings.id"""

_DeviceVerdict = tuple[int | None, dict[str, Any] | None]  # A measurement's id and its result, if there is one.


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
    """A candidate without its source. Its verdict and figures are the current ones, as in `Candidate.result`.

    It has a `device_verdict` if they are from a `Measurement`. If it is rejected, `rejected_as` is the candidate whose
    review says so: itself, or another with the same source.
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
    cost: float
    time_ms: float | None
    speedup: float | None
    roofline_fraction: float | None
    decision: Decision | None
    rejected_as: str | None
    device_verdict: str | None

    @property
    def rank_key(self) -> Rank:
        return Rank(self.kind, self.cost, self.number)

    @property
    def group(self) -> int:
        """A table sorts figures only within a group: each kind of time, those again if rejected, then the failures."""
        if self.kind == FAILED:
            return 2 * FAILED
        return self.kind + FAILED if self.decision == "rejected" else self.kind

    @property
    def table_key(self) -> tuple[int, Rank]:
        return self.group, self.rank_key

    @property
    def may_win(self) -> bool:
        return self.kind != FAILED and self.decision != "rejected"

    @property
    def device_ms(self) -> float | None:
        return self.time_ms if self.device_verdict else None

    @property
    def evidence(self) -> str:
        """That of `time_ms`."""
        return "measured" if self.kind == MEASURED else "estimated"

    @property
    def time_is_lower_bound(self) -> bool:
        return self.kind in LOWER_BOUNDS


class Standings:
    """The `standings` table is derived from the others, so that a run is ranked without reading its sources."""

    def __init__(self, database: sqlite_utils.Database) -> None:
        self._database = database

    def of(self, run: str) -> list[Standing]:
        """In the order in which they were judged."""
        return self._select("WHERE run = ? ORDER BY number", run)

    def one(self, candidate: str) -> Standing:
        return self._first("WHERE id = ?", candidate)

    def leaders(self, run: str, count: int) -> list[Standing]:
        """The best of those that may win, the winner first."""
        may_win = f"kind != {FAILED} AND decision IS NOT 'rejected'"
        return self._select(f"WHERE run = ? AND {may_win} ORDER BY {', '.join(Rank._fields)} LIMIT ?", run, count)

    def winner(self, run: str) -> Standing | None:
        return next(iter(self.leaders(run, 1)), None)

    def seed_of(self, candidate: str) -> Standing:
        """Its earliest ancestor."""
        ancestors = "SELECT ? UNION SELECT parent FROM standings JOIN line USING (id) WHERE parent IS NOT NULL"
        line = f"WITH RECURSIVE line (id) AS ({ancestors}) SELECT id FROM line"
        return self._first(f"WHERE id IN ({line}) ORDER BY number LIMIT 1", candidate)

    def counts(self) -> dict[str, int]:
        """How many candidates each run has."""
        return dict(self._database.execute("SELECT run, count(*) FROM standings GROUP BY run").fetchall())

    def barred(self, run: str) -> set[str]:
        """The candidates that were rejected, or that failed when they were measured."""
        query = "SELECT id FROM standings WHERE run = ? AND (decision = 'rejected' OR device_verdict != 'correct')"
        return {name for (name,) in self._database.execute(query, [run]).fetchall()}

    def add_review(self, candidate: str, decision: Decision | None, comment: str) -> Review:
        """The same review twice in a row, as from a double click, is stored once."""
        review = Review(candidate, datetime.now(UTC).isoformat(), decision, comment)
        with transaction(self._database) as connection:
            source = _fingerprint_of(connection, candidate)
            for last in _reviews_of_source(connection, source)[-1:]:
                if (last.candidate, last.decision, last.comment) == (candidate, decision, comment):
                    return last
            columns = "candidate, created, decision, comment"
            connection.execute(f"INSERT INTO reviews ({columns}) VALUES (?, ?, ?, ?)", list(vars(review).values()))
            _derive_decisions(connection, source)
        return review

    def reviews(self, candidate: str) -> list[Review]:
        query = "SELECT candidate, created, decision, comment FROM reviews WHERE candidate = ? ORDER BY id"
        return [Review(*row) for row in self._database.execute(query, [candidate]).fetchall()]

    def add_measurement(self, candidate: str, result: dict[str, Any]) -> Measurement:
        measurement = Measurement(candidate, datetime.now(UTC).isoformat(), result)
        with transaction(self._database) as connection:
            values = candidate, measurement.created, json.dumps(result)
            connection.execute("INSERT INTO measurements (candidate, created, result) VALUES (?, ?, ?)", values)
            derive_standing(connection, candidate)
        return measurement

    def measurements(self, candidate: str) -> list[Measurement]:
        query = "SELECT created, result FROM measurements WHERE candidate = ? ORDER BY id"
        rows = self._database.execute(query, [candidate]).fetchall()
        return [Measurement(candidate, created, read_result(result)) for created, result in rows]

    def _first(self, clause: str, *values: Any) -> Standing:
        for standing in self._select(clause, *values):
            return standing
        raise sqlite3.DataError("a candidate has no standing")

    def _select(self, clause: str, *values: Any) -> list[Standing]:
        query = f"SELECT {', '.join(Standing._fields)} FROM standings {clause}"
        return list(map(Standing._make, self._database.execute(query, values).fetchall()))


def derive_standing(connection: sqlite3.Connection, candidate: str) -> None:
    """Write a candidate's row of `standings`. Call it in the transaction that changes what the row comes from."""
    copied = "id", "run", "number", "created", "parent", "operator", "note"
    query = f"SELECT {', '.join(copied)}, source, result FROM candidates WHERE id = ?"
    *values, source, text = connection.execute(query, [candidate]).fetchone()
    row = dict(zip(copied, values, strict=True))
    in_run, digest = read_result(text), fingerprint(source)
    # Passing on a device does not undo a failure in the run.
    is_correct = in_run["verdict"] == "correct"
    measurement, on_device = _latest_device_verdict(connection, candidate) if is_correct else (None, None)
    has_own_verdict = on_device is not None
    if is_correct and not has_own_verdict and in_run["evidence"] != "measured":
        measurement, on_device = _failure_of_a_copy(connection, row["run"], digest)
    result = current_result(in_run, on_device)
    row |= {
        **{name: result[name] for name in ("verdict", "basis", "time_ms", "speedup", "roofline_fraction")},
        **rank_of(result, row["number"])._asdict(),
        "note": row["note"][:_LONGEST_TEXT],
        "reason": "" if result["verdict"] == "correct" else result["reason"][:_LONGEST_TEXT],
        "rule": result.get("diagnosis", {}).get("rule"),
        "measurement": measurement,
        "device_verdict": on_device and on_device["verdict"],
        "fingerprint": digest,
    }
    places = ", ".join("?" * len(row))
    connection.execute(f"REPLACE INTO standings ({', '.join(row)}) VALUES ({places})", list(row.values()))
    _derive_decisions(connection, digest)
    if has_own_verdict:
        for (copy,) in connection.execute(_UNMEASURED_COPIES, [digest]).fetchall():
            derive_standing(connection, copy)


def _latest_device_verdict(connection: sqlite3.Connection, candidate: str) -> _DeviceVerdict:
    query = "SELECT id, result FROM measurements WHERE candidate = ? ORDER BY id DESC"
    for measurement, text in connection.execute(query, [candidate]).fetchall():
        if (result := read_result(text))["verdict"] in _DEVICE_VERDICTS:
            return measurement, result
    return None, None


def _failure_of_a_copy(connection: sqlite3.Connection, run: str, source: bytes) -> _DeviceVerdict:
    """An estimate of the same source, for the same task, does not clear what failed on the device."""
    for measurement, text in connection.execute(_FAILURES_ON_THE_DEVICE, [run, source]).fetchall():
        return measurement, read_result(text)
    return None, None


def _fingerprint_of(connection: sqlite3.Connection, candidate: str) -> bytes:
    return bytes(connection.execute("SELECT fingerprint FROM standings WHERE id = ?", [candidate]).fetchone()[0])


def _reviews_of_source(connection: sqlite3.Connection, source: bytes) -> list[Review]:
    """Those of all the candidates with this fingerprint, oldest first."""
    query = """
        SELECT candidate, reviews.created, reviews.decision, comment
        FROM reviews JOIN standings ON standings.id = candidate WHERE fingerprint = ? ORDER BY reviews.id"""
    return [Review(*row) for row in connection.execute(query, [source]).fetchall()]


def _derive_decisions(connection: sqlite3.Connection, source: bytes) -> None:
    """A rejection holds for every candidate with this fingerprint, but for one that was approved after it."""
    latest: dict[str, Decision] = {}  # Each candidate's own decision, oldest first.
    for review in _reviews_of_source(connection, source):
        if review.decision:
            latest.pop(review.candidate, None)
            latest[review.candidate] = review.decision
    if not latest:
        return
    update = "UPDATE standings SET decision = ?, rejected_as = ? WHERE"
    connection.execute(f"{update} fingerprint = ?", [None, None, source])
    for candidate, decision in latest.items():
        if decision == "rejected":
            connection.execute(f"{update} fingerprint = ? AND id IS NOT rejected_as", [decision, candidate, source])
        else:
            connection.execute(f"{update} id = ?", [decision, None, candidate])

"""Deriving the `standings` table from the candidates, their reviews and their measurements.

With that table, a run is ranked without reading its sources. A rejection, or a failure on a device, holds for every
candidate with the same source, which is known by its fingerprint.
"""

import sqlite3
from typing import NamedTuple

from maxagent.runs.database import insert, read_result
from maxagent.runs.ranking import rank_of
from maxagent.runs.records import Decision, Review
from maxagent.runs.results import StoredResult, current_result
from maxagent.source_files import fingerprint as fingerprint_of

_LONGEST_TEXT = 500
_COPIED_COLUMNS = "id", "run", "number", "created", "parent", "operator", "note"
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


class _DeviceVerdict(NamedTuple):
    """A row of `measurements` that overrules what a run found."""

    measurement: int
    result: StoredResult


def derive_standing(connection: sqlite3.Connection, candidate: str) -> None:
    """Write a candidate's row of `standings`. Call it in the transaction that changes what the row comes from."""
    query = f"SELECT {', '.join(_COPIED_COLUMNS)}, source, result FROM candidates WHERE id = ?"
    *values, source, result_json = connection.execute(query, [candidate]).fetchone()
    row = dict(zip(_COPIED_COLUMNS, values, strict=True))
    in_run, fingerprint = read_result(result_json), fingerprint_of(source)

    own_verdict = device_verdict = None
    if in_run["verdict"] == "correct":  # Passing on a device does not undo a failure in the run.
        own_verdict = device_verdict = _latest_device_verdict(connection, candidate)
        if own_verdict is None and in_run["evidence"] != "measured":
            device_verdict = _failure_of_a_copy(connection, row["run"], fingerprint)

    result = current_result(in_run, device_verdict.result if device_verdict else None)
    rank = rank_of(result, row["number"])
    row |= {
        "note": row["note"][:_LONGEST_TEXT],
        "verdict": result["verdict"],
        "reason": "" if result["verdict"] == "correct" else result["reason"][:_LONGEST_TEXT],
        "rule": result.get("diagnosis", {}).get("rule"),
        "basis": result["basis"],
        "kind": rank.tier,
        "cost": rank.cost,
        "time_ms": result["time_ms"],
        "speedup": result["speedup"],
        "roofline_fraction": result["roofline_fraction"],
        "measurement": device_verdict.measurement if device_verdict else None,
        "device_verdict": device_verdict.result["verdict"] if device_verdict else None,
        "fingerprint": fingerprint,
    }
    insert(connection, "standings", row, replace=True)
    derive_decisions(connection, fingerprint)
    if own_verdict:
        for (copy,) in connection.execute(_UNMEASURED_COPIES, [fingerprint]).fetchall():
            derive_standing(connection, copy)


def derive_decisions(connection: sqlite3.Connection, fingerprint: bytes) -> None:
    """Apply the reviews of a source. A rejection holds for all its candidates but those that were approved since."""
    latest: dict[str, Decision] = {}  # Each candidate's own decision, oldest first.
    for review in reviews_of_source(connection, fingerprint):
        if review.decision:
            latest.pop(review.candidate, None)
            latest[review.candidate] = review.decision
    if not latest:
        return
    update = "UPDATE standings SET decision = ?, rejected_as = ? WHERE"
    connection.execute(f"{update} fingerprint = ?", [None, None, fingerprint])
    for candidate, decision in latest.items():
        if decision == "rejected":
            # One that was rejected in its own name stays so.
            connection.execute(
                f"{update} fingerprint = ? AND id IS NOT rejected_as", [decision, candidate, fingerprint]
            )
        else:
            connection.execute(f"{update} id = ?", [decision, None, candidate])


def reviews_of_source(connection: sqlite3.Connection, fingerprint: bytes) -> list[Review]:
    """The reviews of all the candidates with this fingerprint, oldest first."""
    query = """
        SELECT candidate, reviews.created, reviews.decision, comment
        FROM reviews JOIN standings ON standings.id = candidate WHERE fingerprint = ? ORDER BY reviews.id"""
    return [Review(*row) for row in connection.execute(query, [fingerprint]).fetchall()]


def _latest_device_verdict(connection: sqlite3.Connection, candidate: str) -> _DeviceVerdict | None:
    query = "SELECT id, result FROM measurements WHERE candidate = ? ORDER BY id DESC"
    for measurement, result_json in connection.execute(query, [candidate]).fetchall():
        result = read_result(result_json)
        if result["verdict"] in _DEVICE_VERDICTS:
            return _DeviceVerdict(measurement, result)
    return None


def _failure_of_a_copy(connection: sqlite3.Connection, run: str, fingerprint: bytes) -> _DeviceVerdict | None:
    """How the same source failed on a device, for the same task as `run`'s. A new estimate does not clear that."""
    failures = connection.execute(_FAILURES_ON_THE_DEVICE, [run, fingerprint]).fetchall()
    if not failures:
        return None
    measurement, result_json = failures[0]
    return _DeviceVerdict(measurement, read_result(result_json))

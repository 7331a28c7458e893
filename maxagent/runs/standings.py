"""A run's candidates in brief, with what reviewers said of them and what a device measured. It decides the winner."""

import dataclasses
import json
import sqlite3
from typing import NamedTuple

import sqlite_utils

from maxagent.evidence import Basis, Evidence
from maxagent.runs.database import insert, now, read_result, transaction
from maxagent.runs.derivation import derive_decisions, derive_standing, reviews_of_source
from maxagent.runs.ranking import Rank, Tier
from maxagent.runs.records import Decision, Measurement, Review
from maxagent.runs.results import StoredResult, StoredVerdict

_TIERS = tuple(Tier)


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
    verdict: StoredVerdict
    reason: str
    rule: str | None
    basis: Basis
    kind: int  # The number of its tier.
    cost: float
    time_ms: float | None
    speedup: float | None
    roofline_fraction: float | None
    decision: Decision | None
    rejected_as: str | None
    device_verdict: StoredVerdict | None

    @property
    def tier(self) -> Tier:
        return _TIERS[self.kind]

    @property
    def rank_key(self) -> Rank:
        return Rank(self.tier, self.cost, self.number)

    @property
    def has_failed(self) -> bool:
        return self.kind == Tier.FAILED

    @property
    def is_unchecked(self) -> bool:
        """Whether it shares the failures' tier only because its outputs were never compared."""
        return self.verdict == "unverified" and bool(self.time_ms)

    @property
    def is_timed(self) -> bool:
        return self.kind < Tier.UNTIMED

    @property
    def is_measured(self) -> bool:
        return self.kind == Tier.MEASURED

    @property
    def may_win(self) -> bool:
        return not self.has_failed and self.decision != "rejected"

    @property
    def group(self) -> int:
        """Its section of a table: each tier, then each tier's rejected candidates, the unchecked, and the failures."""
        if self.has_failed:
            return 2 * Tier.FAILED if self.is_unchecked else 2 * Tier.FAILED + 1
        return self.kind + Tier.FAILED if self.decision == "rejected" else self.kind

    @property
    def table_key(self) -> tuple[int, Rank]:
        if self.is_unchecked:
            return self.group, self.rank_key._replace(cost=self.time_ms or 0)
        return self.group, self.rank_key

    @property
    def device_ms(self) -> float | None:
        return self.time_ms if self.device_verdict else None

    @property
    def evidence(self) -> Evidence:
        """The evidence of `time_ms`."""
        return "measured" if self.is_measured else "estimated"

    @property
    def time_is_lower_bound(self) -> bool:
        return self.kind in (Tier.COMPILED_BOUND, Tier.LOWERED_BOUND)


class FailureSite(NamedTuple):
    """Where a kernel failed, from its diagnosis: an error's stage and line, or the wrong output and its inputs."""

    stage: str | None
    line: int | None
    output: int | None
    inputs: str | None


class Standings:
    """The store's `standings` table, and the reviews and measurements that change it."""

    def __init__(self, database: sqlite_utils.Database) -> None:
        self._database = database

    def of(self, run: str) -> list[Standing]:
        """The standings of a run's candidates, in the order in which they were judged."""
        return self._select("WHERE run = ? ORDER BY number", run)

    def get(self, candidate: str) -> Standing:
        return self._first("WHERE id = ?", candidate)

    def leaders(self, run: str, count: int) -> list[Standing]:
        """The best of a run's candidates that may win, the winner first."""
        may_win = f"kind != {Tier.FAILED:d} AND decision IS NOT 'rejected'"
        return self._select(f"WHERE run = ? AND {may_win} ORDER BY kind, cost, number LIMIT ?", run, count)

    def winner(self, run: str) -> Standing | None:
        return next(iter(self.leaders(run, 1)), None)

    def seed_of(self, candidate: str) -> Standing:
        """The standing of a candidate's earliest ancestor, or its own if it has no parent."""
        ancestors = "SELECT ? UNION SELECT parent FROM standings JOIN line USING (id) WHERE parent IS NOT NULL"
        line = f"WITH RECURSIVE line (id) AS ({ancestors}) SELECT id FROM line"
        return self._first(f"WHERE id IN ({line}) ORDER BY number LIMIT 1", candidate)

    def counts(self) -> dict[str, int]:
        """How many candidates each run has."""
        return dict(self._database.execute("SELECT run, count(*) FROM standings GROUP BY run").fetchall())

    def barred(self, run: str) -> set[str]:
        """The ids of the candidates that were rejected, or that failed when they were measured."""
        query = "SELECT id FROM standings WHERE run = ? AND (decision = 'rejected' OR device_verdict != 'correct')"
        return {candidate for (candidate,) in self._database.execute(query, [run]).fetchall()}

    def failure_sites(self, run: str) -> dict[str, FailureSite]:
        """By its id, where each of a run's candidates failed that broke no named rule."""
        facts = ", ".join(f"json_extract(latest, '$.diagnosis.{key}')" for key in FailureSite._fields)
        failures = f"""
            SELECT standings.id, coalesce(measurements.result, candidates.result) AS latest
            FROM standings JOIN candidates USING (id) LEFT JOIN measurements ON measurements.id = measurement
            WHERE standings.run = ? AND kind = {Tier.FAILED:d} AND rule IS NULL"""
        # SQLite's JSON functions refuse a result that holds NaN.
        rows = self._database.execute(f"SELECT id, {facts} FROM ({failures}) WHERE json_valid(latest)", [run])
        return {candidate: FailureSite(*site) for candidate, *site in rows.fetchall()}

    def add_review(self, candidate: str, decision: Decision | None, comment: str) -> Review:
        """Record a review. The same one twice in a row, as from a double click, is stored once."""
        review = Review(candidate, now(), decision, comment)
        with transaction(self._database) as connection:
            query = "SELECT fingerprint FROM standings WHERE id = ?"
            (fingerprint,) = connection.execute(query, [candidate]).fetchone()
            earlier = reviews_of_source(connection, fingerprint)
            if earlier and dataclasses.replace(earlier[-1], created=review.created) == review:
                return earlier[-1]
            insert(connection, "reviews", vars(review))
            derive_decisions(connection, fingerprint)
        return review

    def reviews(self, candidate: str) -> list[Review]:
        """The reviews of a candidate, oldest first."""
        query = "SELECT candidate, created, decision, comment FROM reviews WHERE candidate = ? ORDER BY id"
        return [Review(*row) for row in self._database.execute(query, [candidate]).fetchall()]

    def add_measurement(self, candidate: str, result: StoredResult) -> Measurement:
        measurement = Measurement(candidate, now(), result)
        with transaction(self._database) as connection:
            insert(connection, "measurements", vars(measurement) | {"result": json.dumps(result)})
            derive_standing(connection, candidate)
        return measurement

    def measurements(self, candidate: str) -> list[Measurement]:
        """The measurements of a candidate, oldest first."""
        query = "SELECT created, result FROM measurements WHERE candidate = ? ORDER BY id"
        rows = self._database.execute(query, [candidate]).fetchall()
        return [Measurement(candidate, created, read_result(result)) for created, result in rows]

    def _first(self, clause: str, *values: object) -> Standing:
        standings = self._select(clause, *values)
        if not standings:
            raise sqlite3.DataError("a candidate has no standing")
        return standings[0]

    def _select(self, clause: str, *values: object) -> list[Standing]:
        query = f"SELECT {', '.join(Standing._fields)} FROM standings {clause}"
        return list(map(Standing._make, self._database.execute(query, values).fetchall()))

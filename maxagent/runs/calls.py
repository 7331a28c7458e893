"""The record of every call to a language model."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlite_utils

from maxagent import replies
from maxagent.runs.database import now, placeholders
from maxagent.runs.records import Candidate, Run

KEPT = "kept"  # The outcome of an answer that passed its check, and that a later run may use without asking.
_BILLED = "(is_finished OR input_tokens > 0)"


@dataclass(frozen=True)
class Call:
    """One request to a model. If it `is_finished`, it was paid for. `flaw` says why there is no usable reply."""

    id: int
    run: str
    created: str
    purpose: str
    model: str
    prompt: str
    reply: str
    is_finished: bool
    flaw: str | None
    input_tokens: int
    output_tokens: int
    cost: float | None
    outcome: str | None

    @property
    def text(self) -> str:
        """The reply, with Python's line ends."""
        return self.reply.replace("\r\n", "\n")

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Usage:
    """What some calls to models have used.

    `cost` is in US dollars, estimated from list prices. It is None if no call had a known price.
    """

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None

    def __str__(self) -> str:
        cost = "" if self.cost is None else f", an estimated ${self.cost:.2f}"
        return f"Model calls: {self.calls}, with {self.input_tokens:,} tokens in and {self.output_tokens:,} out{cost}."


class UnpricedUsage(NamedTuple):
    """The tokens that a model read and wrote while its price was unknown."""

    model: str
    input_tokens: float
    output_tokens: float


class CallLog:
    """The store's `calls` table."""

    def __init__(self, database: sqlite_utils.Database) -> None:
        self._database = database
        self._table = database.table("calls")

    def add(self, run: Run, **fields: Any) -> Call:
        """Record a call. `fields` are those of `Call`, from `purpose` to `cost`."""
        row = {"run": run.id, "created": now(), **fields, "outcome": None}
        return Call(id=self._table.insert(row).last_rowid or 0, **row)

    def set_outcome(self, call: Call, outcome: str) -> None:
        self._table.update(call.id, {"outcome": outcome})

    def finished(self, run: Run, purpose: str) -> Call | None:
        """A finished call that need not be made again: one of this run, or one of any run whose answer was kept."""
        where = "purpose = ? AND is_finished AND (run = ? OR outcome = ?)"
        return next(iter(self._where(where, [purpose, run.id, KEPT])), None)

    def of(self, run: Run) -> list[Call]:
        """A run's calls, oldest first."""
        return self._where("run = ?", [run.id])

    def that_wrote(self, candidate: Candidate, parent: Candidate | None) -> Call | None:
        """The call whose reply gave a candidate.

        A candidate's note is the summary of that reply. Models repeat their summaries, so where several calls have
        it, this looks for the one that gives the candidate's source.
        """
        usable = self._where("run = ? AND is_finished AND flaw IS NULL", [candidate.run])
        calls = [call for call in usable if candidate.note in replies.summary_of(call.text)]
        if len(calls) == 1:
            return calls[0]
        for call in sorted(calls, key=lambda call: call.model != candidate.model):  # Its own model's calls go first.
            with contextlib.suppress(replies.BadAnswer):
                if replies.source_in(call.text, parent.source if parent else None) == candidate.source:
                    return call
        return None

    def usage(self, runs: Sequence[Run]) -> Usage:
        sums = "count(*), total(input_tokens), total(output_tokens), sum(cost)"
        query = f"SELECT {sums} FROM calls WHERE {_BILLED} AND run IN ({placeholders(len(runs))})"
        calls, read, written, cost = self._database.execute(query, [run.id for run in runs]).fetchone()
        return Usage(calls, int(read), int(written), cost)

    def unpriced(self, runs: Sequence[Run]) -> list[UnpricedUsage]:
        sums = "model, total(input_tokens), total(output_tokens)"
        where = f"{_BILLED} AND cost IS NULL AND run IN ({placeholders(len(runs))})"
        rows = self._database.execute(
            f"SELECT {sums} FROM calls WHERE {where} GROUP BY model", [run.id for run in runs]
        )
        return [UnpricedUsage(*row) for row in rows]

    def _where(self, where: str, values: list[Any]) -> list[Call]:
        rows = self._table.rows_where(where, values, order_by="id")
        return [Call(**{**row, "is_finished": bool(row["is_finished"])}) for row in rows]

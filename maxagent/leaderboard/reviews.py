"""`maxagent review` as a function."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.runs import DEFAULT_FOLDER, Store
from maxagent.runs.records import Decision, Review

LONGEST_COMMENT = 10_000


@dataclass(frozen=True)
class Reviews:
    """All that was said of a candidate, oldest first. `decision` is the one that holds.

    A rejection follows the source, so `rejected_as` names the candidate on which it was made.
    """

    candidate: str
    decision: Decision | None
    reviews: list[Review]
    rejected_as: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "reviews": [review.to_json() for review in self.reviews]}


def review(
    candidate: str, decision: Decision | None = None, comment: str = "", *, runs: str | Path = DEFAULT_FOLDER
) -> Reviews:
    """Record a decision, a comment or both. With neither, only read what was recorded."""
    if decision not in (None, "approved", "rejected"):
        raise InputError(f"There is no decision {decision!r}. Give 'approved' or 'rejected'.")
    if len(comment) > LONGEST_COMMENT:
        raise InputError(f"The comment has {len(comment):,} characters. Shorten it to {LONGEST_COMMENT:,}.")
    comment = comment.encode(errors="replace").decode().strip()  # SQLite refuses lone surrogates.
    with Store(runs, create=False) as store:
        found = store.candidate(candidate)
        verdict = found.result["verdict"]
        if decision == "approved" and verdict != "correct":
            raise InputError(f"{found.id} is {verdict}, so it cannot be approved. Choose a correct one.")
        if decision or comment:
            store.standings.add_review(found.id, decision, comment)
        standing = store.standings.get(found.id)
        return Reviews(found.id, standing.decision, store.standings.reviews(found.id), standing.rejected_as)

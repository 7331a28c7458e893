"""The command `maxagent review`."""

from typing import Annotated, Literal

import typer

import maxagent
from maxagent.cli import options
from maxagent.errors import InputError


def review(
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="An id from the leaderboard, or its start.")],
    approve: Annotated[bool, typer.Option("--approve", help="Approve it, which also undoes a rejection.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="It can then neither win nor be exported.")] = False,
    comment: Annotated[str, typer.Option("--comment", "-m", metavar="TEXT", help="Leave a comment.")] = "",
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Approve, reject or comment on a candidate, and show what was said of it."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import render_reviews

    if approve and reject:
        raise InputError("A candidate cannot be both approved and rejected. Give one of --approve and --reject.")
    decision: Literal["approved", "rejected"] | None = None
    if approve or reject:
        decision = "approved" if approve else "rejected"
    reviews = maxagent.review(candidate, decision, comment, runs=runs)
    if as_json:
        output.print_json(reviews.to_json())
    else:
        output.show(*render_reviews(reviews))

"""The command `maxagent diff`."""

from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def diff(
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="An id from the leaderboard, or its start.")],
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="The parent by default.")] = None,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Show how a candidate differs from its parent, or from another."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import render_diff

    change = maxagent.diff(candidate, other, runs=runs)
    if as_json:
        output.print_json(change.to_json())
    else:
        output.show(*render_diff(change))

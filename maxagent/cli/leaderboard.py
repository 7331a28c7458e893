from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def leaderboard(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The latest search by default.")] = None,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Show a run's candidates, best first, failures included."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import render_leaderboard

    board = maxagent.leaderboard(run, runs=runs)
    if as_json:
        output.print_json(board.to_json())
    else:
        output.show(render_leaderboard(board))

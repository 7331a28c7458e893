"""The command `maxagent measure`."""

from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def measure(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The latest search by default.")] = None,
    top: Annotated[int, typer.Option("--top", metavar="N", help="How many of the best candidates to measure.")] = 5,
    timeout: options.Timeout = None,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Time a run's best candidates on the real device, and compare that with their estimates."""
    from maxagent.cli import output
    from maxagent.judge import DEFAULT_TIMEOUT
    from maxagent.leaderboard.terminal import render_measurements

    with output.progress() as listener:
        limit = DEFAULT_TIMEOUT if timeout is None else timeout
        result = maxagent.measure(
            run, top=top, timeout=limit, allow_unconfined=allow_unconfined, runs=runs, on_progress=listener
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(render_measurements(result))
    are_all_correct = all(comparison.measured.verdict == "correct" for comparison in result.comparisons)
    raise typer.Exit(0 if are_all_correct else 1)

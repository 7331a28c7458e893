"""The command `maxagent verify`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def verify(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `maxagent migrate` wrote.")],
    examples: options.Examples = None,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Check migrated code, with your edits, against the original."""
    from maxagent.cli import output
    from maxagent.cli.views.migration import report_and_exit

    with output.progress() as listener:
        result = maxagent.verify(out, examples=examples, runs=runs, on_progress=listener)
    report_and_exit(result, as_json, f"Nothing in {result.out} was changed.")

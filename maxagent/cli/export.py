"""The command `maxagent export`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def export(
    name: Annotated[str, typer.Argument(metavar="RUN_OR_CANDIDATE", help="A run, for its winner, or a candidate.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Where to write.")],
    force: Annotated[bool, typer.Option("--force", help="Overwrite files of the same names in DIR.")] = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Write a kernel with its gradient, test, benchmark and provenance, to use without maxagent."""
    from maxagent.cli import output
    from maxagent.leaderboard.descriptions import describe_figures

    result = maxagent.export(name, out, force=force, runs=runs)
    if as_json:
        output.print_json(result.to_json())
    else:
        output.say(f"Exported {result.candidate.id} ({describe_figures(result.candidate.result)}) to {result.out}")
        output.say(f"Files: {', '.join(result.files)}")
        for note in result.notes:
            output.say(note)

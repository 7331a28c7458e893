"""The command `maxagent verify`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def verify(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `maxagent migrate` wrote.")],
    source: Annotated[
        Path | None, typer.Option("--source", metavar="SRC", help="The original, if it has moved away from OUT.")
    ] = None,
    examples: options.Examples = None,
    mesh: Annotated[
        str,
        typer.Option("--mesh", metavar="SIZES", help="The simulated devices of the sharded check, or none to skip it."),
    ] = "fsdp=2,tensor=4",
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Check migrated code, with your edits, against the original, and sharded against unsharded."""
    from maxagent.cli import output
    from maxagent.cli.views.migration import report_and_exit

    with output.progress() as listener:
        result = maxagent.verify(
            out,
            source=source,
            examples=examples,
            mesh=None if mesh == "none" else mesh,
            runs=runs,
            on_progress=listener,
        )
    report_and_exit(result, as_json, f"Nothing in {result.out} was changed.")

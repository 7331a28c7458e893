from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def migrate(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A folder or one Python file. It is never changed.")],
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="OUT", help="SRC_jax by default.")] = None,
    examples: Annotated[
        Path | None,
        typer.Option("--examples", metavar="FILE.py", help="Yields (module, args, kwargs) from examples()."),
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Rewrite, but do not compare with PyTorch.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files in OUT that you wrote or edited.")] = False,
    no_llm: options.NoLlm = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Rewrite PyTorch as Flax NNX, and verify every module against the original."""
    from maxagent.cli import output
    from maxagent.cli.migration_view import render_migration

    with output.progress() as listener:
        result = maxagent.migrate(
            source, out, examples=examples, verify=not no_verify, force=force, runs=runs, on_progress=listener
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(*render_migration(result))
    raise typer.Exit(0 if result.succeeded else 1)

"""The command `maxagent migrate`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options
from maxagent.cli.llm_options import LlmOptions, chosen_llm, with_llm_options


@with_llm_options
def migrate(
    llm_options: LlmOptions,
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A folder or one Python file. It is never changed.")],
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="OUT", help="SRC_jax by default.")] = None,
    examples: options.Examples = None,
    observe: Annotated[
        str | None, typer.Option("--observe", metavar="COMMAND", help="Record examples from your own script or tests.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(
            "--include", metavar="PACKAGE", help="Also migrate what the models use of this installed library."
        ),
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Rewrite, but do not compare with PyTorch.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite your files and edits in OUT.")] = False,
    no_llm: options.NoLlm = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Rewrite PyTorch as Flax NNX, and verify every module against the original."""
    from maxagent.cli import output
    from maxagent.cli.views.migration import report_and_exit

    with output.progress() as listener:
        result = maxagent.migrate(
            source,
            out,
            examples=examples,
            observe=observe,
            include=include or (),
            verify=not no_verify,
            force=force,
            llm=chosen_llm(llm_options, no_llm),
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    report_and_exit(result, as_json, f"Wrote {result.out}; the report is MIGRATION.md there.")

"""The command `maxagent maxtext`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import maxagent
from maxagent.cli import options

if TYPE_CHECKING:
    from maxagent.maxtext.api import MaxTextResult


def maxtext(
    migrated: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `maxagent migrate` wrote.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="Where to write.")],
    weights: Annotated[
        str | None,
        typer.Option("--weights", metavar="SOURCE", help="A Hugging Face name, or what save_pretrained wrote."),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option("--python", metavar="PYTHON", help="That of MaxText's environment, to verify the logits there."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="CLASS", help="By default, the class that the weights name.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Write into DIR even if it is not empty.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a migrated decoder as MaxText's config and checkpoint."""
    from maxagent.cli import output

    with output.progress() as listener:
        result = maxagent.maxtext(
            migrated, out, weights=weights, model=model, python=python, force=force, on_progress=listener
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        for line in _report(result):
            output.say(line)
    raise typer.Exit(0 if result.out else 1)


def _report(result: "MaxTextResult") -> list[str]:
    if result.misfits:
        parts = [f"  {misfit.part}: {misfit.reason}." for misfit in result.misfits]
        return [f"unsupported: these parts of {result.model} do not fit MaxText.", *parts, "Nothing was written."]
    if logits := result.logits:
        difference = "are not finite" if logits.difference is None else f"differ by {logits.difference:.1e}"
        lines = [
            f"{result.status}: on {logits.tokens} random tokens in float32, the logits of MaxText "
            f"{logits.maxtext_version} and the migrated model {difference}. "
            f"The largest is {logits.largest_logit:.3g}, and {logits.tolerance:.1e} is allowed."
        ]
    else:
        lines = ["unverified: MaxText has not run. To compare the logits inside it, pass --python, or run:"]
        lines += [f"  {command}" for command in result.verify_commands]
    if result.out is None:
        return [*lines, "Nothing was written. To look into it, run again without --python."]
    written = f"Wrote {result.model} to {result.out}, for MaxText's {result.decoder_block} block."
    return [
        written,
        *lines,
        *result.notes,
        "To train from it, at first on synthetic data:",
        f"  {result.train_command}",
    ]

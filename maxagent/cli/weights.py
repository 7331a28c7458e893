"""The command `maxagent weights`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def weights(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A file, an index of shards, or a folder.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE.safetensors", help="Where to write.")],
    force: Annotated[bool, typer.Option("--force", help="Overwrite that file if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Convert a PyTorch checkpoint to safetensors, running none of its code."""
    from maxagent.cli import output

    result = maxagent.weights(checkpoint, out, force=force)
    if as_json:
        output.print_json(result.to_json())
        return
    if result.unwrapped:
        output.say(f"Took the tensors under {'/'.join(result.unwrapped)}.")
    for prefix in result.prefixes:
        output.say(f"Cut the prefix {prefix} from every key.")
    for keys in result.tied:
        output.say(f"Tied: {', '.join(keys)}.")
    summary = f"{result.tensors} tensors ({result.parameters:,} values; {', '.join(result.dtypes)})"
    output.say(f"Wrote {summary} to {result.out}.")

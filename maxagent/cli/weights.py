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
    from maxagent.leaderboard.terminal import plain

    result = maxagent.weights(checkpoint, out, force=force)
    if as_json:
        return output.print_json(result.to_json())
    lines = [f"Took the tensors under {'/'.join(result.unwrapped)}."] * bool(result.unwrapped)
    lines += [f"Cut the prefix {prefix} from every key." for prefix in result.prefixes]
    lines += [f"Tied: {', '.join(keys)}." for keys in result.tied]
    summary = f"{result.tensors} tensors ({result.parameters:,} values; {', '.join(result.dtypes)})"
    output.show(*map(plain, [*lines, f"Wrote {summary} to {result.out}."]))

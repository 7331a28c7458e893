"""The command `maxagent profile`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options

_DEFAULT_OUT = Path("hot_spots")


def profile(
    subject: Annotated[str, typer.Argument(metavar="SUBJECT", help="A folder with a model in JAX, or a workload.")],
    target: options.Target = None,
    examples: options.Examples = None,
    example: options.Example = 1,
    train: Annotated[bool, typer.Option("--train", help="Profile a training step, and not a forward pass.")] = False,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Where hot spots go, as workloads.")
    ] = _DEFAULT_OUT,
    stablehlo: Annotated[Path | None, typer.Option("--stablehlo", metavar="FILE", help="Write the StableHLO.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show where a forward pass or a training step spends its time, and what kernels could gain."""
    from maxagent.cli import output
    from maxagent.cli.views.profile import render_profile

    with output.progress() as listener:
        result = maxagent.profile(
            subject,
            target=target,
            examples=examples,
            example=example,
            train=train,
            shape=shape,
            dtype=dtype,
            out=out,
            stablehlo=stablehlo,
            on_progress=listener,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(*render_profile(result))

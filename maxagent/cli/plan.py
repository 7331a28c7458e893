"""The command `maxagent plan`."""

from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def plan(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `maxagent migrate` wrote.")],
    slice: Annotated[str, typer.Option("--slice", metavar="NAME", help="A chip and a size, such as tpu-v6e-8.")],
    mesh: Annotated[
        str | None, typer.Option("--mesh", metavar="SIZES", help="Such as fsdp=2,tensor=4; by default all fsdp.")
    ] = None,
    mode: Annotated[
        str, typer.Option("--mode", metavar="MODE", help="What must fit: inference, lora or full.")
    ] = "full",
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="A Hugging Face name, folder or config.json.")
    ] = None,
    examples: options.Examples = None,
    example: options.Example = 1,
    batch: Annotated[int | None, typer.Option("--batch", metavar="N", help="The samples of a step, in all.")] = None,
    sequence: Annotated[
        int | None, typer.Option("--sequence", metavar="N", help="The tokens of a sample for --model; 1024 by default.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="That of the parameters; by default the model's own.")
    ] = None,
    lora_rank: Annotated[int, typer.Option("--lora-rank", metavar="N", help="The rank of LoRA's adapters.")] = 16,
    as_json: options.Json = False,
) -> None:
    """Report each device's memory for a migrated model on a slice, and refuse what does not fit."""
    from maxagent.cli import output
    from maxagent.cli.views.memory_plan import render

    result = maxagent.plan(
        out,
        slice,
        mesh,
        mode=mode,
        model=model,
        examples=examples,
        example=example,
        batch=batch,
        sequence=sequence,
        dtype=dtype,
        lora_rank=lora_rank,
    )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(*render(result))
    raise typer.Exit(0 if result.fits else 1)

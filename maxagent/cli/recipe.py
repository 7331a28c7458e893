"""The command `maxagent recipe`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def recipe(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `maxagent migrate` wrote.")],
    method: Annotated[str, typer.Argument(metavar="METHOD", help="sft, dpo or grpo.")],
    examples: options.Examples = None,
    example: Annotated[
        int | None,
        typer.Option("--example", metavar="N", help="Which yield of the examples; by default the first that fits."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files of the recipe that you edited.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a script that post-trains a migrated causal language model with Tunix."""
    from maxagent.cli import output

    result = maxagent.recipe(out, method, examples=examples, example=example, force=force)
    if as_json:
        output.print_json(result.to_json())
        return
    if result.kept:
        output.say(f"Kept your own {', '.join(result.kept)}; --force replaces them.", "yellow")
    else:
        output.say(f"Wrote a recipe for {result.model}, whose logits were checked to be causal.")
    if result.builder:
        output.say(f"Give the model in {_typed(result.builder)} the sizes of your checkpoint.")
    if method == "grpo" and not result.samples_with_cache:
        output.say("It samples without a key-value cache, so it runs the whole text again for each token.")
    weights = "FILE.safetensors --tokenizer NAME" if result.builder else "NAME"
    output.say("To train, in an environment of its own:")
    output.say(f"  pip install -r {_typed(result.requirements)}")
    output.say(f"  python {_typed(result.script)} --weights {weights} --data FILE.jsonl")


def _typed(path: Path) -> str:
    return shlex.quote(os.path.relpath(path))

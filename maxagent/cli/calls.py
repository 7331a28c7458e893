"""The command `maxagent calls`."""

from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def calls(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="By default the latest that made any.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Show each prompt and reply.")] = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """List what a run asked of language models."""
    from maxagent.cli import output

    found = maxagent.calls(run, runs=runs)
    if as_json:
        output.print_json({"calls": [call.to_json() for call in found]})
        return
    for call in found:
        heading = f"{call.purpose} ({call.model}, {call.input_tokens:,} tokens in, {call.output_tokens:,} out)"
        if ending := call.flaw or call.outcome:
            heading += f": {ending}"
        output.say(heading, "bold" if full else "")
        if full:
            output.say(call.prompt, "dim")
            output.say(f"\n{call.reply}\n")
    if not found:
        output.say("That run called no model.")

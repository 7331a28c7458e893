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
    from maxagent.leaderboard.terminal import plain

    found = maxagent.calls(run, runs=runs)
    if as_json:
        output.print_json({"calls": [call.to_json() for call in found]})
        return
    for call in found:
        tokens, ending = f"{call.input_tokens:,} tokens in, {call.output_tokens:,} out", call.flaw or call.outcome
        output.show(plain(f"{call.purpose} ({call.model}, {tokens}){f': {ending}' if ending else ''}", "bold" * full))
        if full:
            output.show(plain(call.prompt, "dim"), plain(f"\n{call.reply}\n"))
    if not found:
        output.show(plain("That run called no model."))

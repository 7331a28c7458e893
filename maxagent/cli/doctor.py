"""The command `maxagent doctor`."""

import typer

import maxagent
from maxagent.cli import options

_STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(as_json: options.Json = False) -> None:
    """Say what works on this machine, and how to fix what does not."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import plain

    diagnosis = maxagent.doctor()
    if as_json:
        output.print_json(diagnosis.to_json())
    else:
        for finding in diagnosis.findings:
            status = plain(f"{finding.status:9}", _STYLES[finding.status])
            output.show(status + plain(f"{finding.name:24}{finding.detail}"))
        if diagnosis.fix:
            output.say("To mend the packages, run:", "bold")
            output.say(diagnosis.fix)
    raise typer.Exit(0 if diagnosis.healthy else 1)

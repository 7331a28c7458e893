"""The result of `maxagent tune` for a terminal."""

import shlex
from pathlib import Path

from maxagent.cli import options, output
from maxagent.tuning import TuneResult


def show_change(result: TuneResult, runs: Path) -> None:
    """The gain over the kernel's defaults, and the patch or the call that gives it."""
    search, change = result.search, result.change
    if not search.seed.is_correct:
        verdict = search.seed.result
        output.say(f"At its defaults the kernel is {verdict['verdict']}: {verdict['reason']}", "red")
    if change is None:
        return
    if change.values:
        tuned = ", ".join(f"{name} {default!r} → {value!r}" for name, (default, value) in change.values.items())
        output.say(f"\nTuned: {tuned}", "bold")
        if search.gain and search.seed.is_correct:
            output.say(f"Against the kernel at its defaults: {search.gain}", "bold")
    for text in filter(None, (change.patch, change.call)):
        printable = text.encode(errors="surrogateescape").decode(errors="replace")
        output.say("\n" + printable.replace("\r", "").rstrip())
    for note in change.notes:
        output.say(f"\n{note}", "yellow")
    if change.values:
        store = "" if runs == options.DEFAULT_RUNS else f" --runs {shlex.quote(str(runs))}"
        output.say(f"\n`maxagent export {search.run} -o DIR{store}` writes this, with a test and a benchmark.")

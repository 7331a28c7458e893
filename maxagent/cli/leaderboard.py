"""The command `maxagent leaderboard`."""

import os
from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options
from maxagent.errors import InputError


def leaderboard(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The latest search by default.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Serve all runs as web pages, behind a link with a token.")
    ] = False,
    port: Annotated[int | None, typer.Option("--port", metavar="N", help="For --serve; 8642 or any free one.")] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one page to share.")] = None,
    csv: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write the standings as CSV.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --html and --csv replace any file.")] = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Show a run's candidates, best first, failures included."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import render_leaderboard

    if port is not None and not serve:
        raise InputError("--port is for the server. Add --serve.")
    written = _write_files(run, html, csv, force, runs)

    def announce(update: "maxagent.Update") -> None:
        _report(written, as_json, url=update.message)

    if serve:
        maxagent.serve_leaderboard(run, port=port, runs=runs, on_progress=announce)
    elif written:
        _report(written, as_json)
    elif as_json:
        output.print_json(maxagent.leaderboard(run, runs=runs).to_json())
    else:
        output.show(render_leaderboard(maxagent.leaderboard(run, runs=runs)))


def _write_files(run: str | None, html: Path | None, csv: Path | None, force: bool, runs: Path) -> dict[str, str]:
    """Write what `--html` and `--csv` ask for, and return each file by the name of its option."""
    from maxagent.leaderboard.shared_files import write_shared_files
    from maxagent.leaderboard.spreadsheet import encode_csv
    from maxagent.runs.store import DATABASE_FILE

    wanted = {option: file for option, file in {"html": html, "csv": csv}.items() if file}
    real_paths = {os.path.realpath(file) for file in wanted.values()}
    if len(real_paths) < len(wanted):
        raise InputError(f"--html and --csv both name {csv}. Give each its own file.")
    database = runs / DATABASE_FILE
    if os.path.realpath(database) in real_paths:
        raise InputError(f"{database} is the run store, which not even --force replaces. Choose another file.")
    contents = {}
    if html:
        contents[html] = maxagent.html_report(run, runs=runs).encode()
    if csv:
        contents[csv] = encode_csv(maxagent.leaderboard(run, runs=runs).to_csv())
    write_shared_files(contents, force=force)
    return {option: str(file) for option, file in wanted.items()}


def _report(written: dict[str, str], as_json: bool, url: str | None = None) -> None:
    from maxagent.cli import output

    if as_json:
        output.print_json({**written, "url": url} if url else written)
        return
    for file in written.values():
        output.say(f"Wrote {file}")
    if url:
        output.say(f"The leaderboard is at {url}\nKeep that link to yourself. Stop it with Ctrl-C.")

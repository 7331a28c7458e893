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
    from maxagent.leaderboard.shared_files import encode_csv, write_shared_files
    from maxagent.leaderboard.terminal import plain, render_leaderboard
    from maxagent.runs.store import DATABASE_FILE

    if port is not None and not serve:
        raise InputError("--port is for the server. Add --serve.")
    if html and csv and os.path.realpath(html) == os.path.realpath(csv):
        raise InputError(f"--html and --csv both name {csv}. Give each its own file.")
    if os.path.realpath(runs / DATABASE_FILE) in (os.path.realpath(file) for file in (html, csv) if file):
        raise InputError(
            f"{runs / DATABASE_FILE} is the run store, which not even --force replaces. Choose another file."
        )
    files = {}
    if html:
        files[html] = maxagent.html_report(run, runs=runs).encode()
    if csv:
        files[csv] = encode_csv(maxagent.leaderboard(run, runs=runs).to_csv())
    write_shared_files(files, force=force)
    written = {option: str(file) for option, file in {"html": html, "csv": csv}.items() if file}

    def report(**more: str) -> None:
        if as_json:
            output.print_json(written | more)
        else:
            output.show(*(plain(f"Wrote {path}") for path in written.values()))
            output.show(
                *(
                    plain(f"The leaderboard is at {url}\nKeep that link to yourself. Stop it with Ctrl-C.")
                    for url in more.values()
                )
            )

    if serve:
        maxagent.serve_leaderboard(run, port=port, runs=runs, on_progress=lambda update: report(url=update.message))
    elif written:
        report()
    elif as_json:
        output.print_json(maxagent.leaderboard(run, runs=runs).to_json())
    else:
        output.show(render_leaderboard(maxagent.leaderboard(run, runs=runs)))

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
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Show a run's candidates, best first, failures included."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import plain, render_leaderboard

    if port is not None and not serve:
        raise InputError("--port is for the server. Add --serve.")
    written = {}
    if html:
        written["html"] = _write(html, maxagent.html_report(run, runs=runs).encode())
    if csv:
        # The byte-order mark tells Excel that it is UTF-8.
        written["csv"] = _write(csv, maxagent.leaderboard(run, runs=runs).to_csv().encode("utf-8-sig"))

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


def _write(file: Path, content: bytes) -> str:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {file} ({error.strerror}). Choose another file.") from None
    return str(file)

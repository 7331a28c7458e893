"""Printing. Results go to standard output, and progress and errors to standard error."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from maxagent.leaderboard.terminal import LiveStandings, plain
from maxagent.progress import Listener, Update

_WIDTH_WITHOUT_TERMINAL = 160


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_WITHOUT_TERMINAL
    return console


def show(*parts: RenderableType) -> None:
    """Print tables and lines. Lines are left for the terminal to wrap, so that paths and diffs can be copied."""
    console = _console()
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def say(text: object, style: str = "") -> None:
    """Print a line in which neither markup nor escape sequences take effect."""
    show(plain(text, style))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_error(message: str) -> None:
    _console(stderr=True).print(plain("Error: ", "bold red") + plain(message), soft_wrap=True)


@contextlib.contextmanager
def progress() -> Iterator[Listener]:
    """A listener that draws a bar on a terminal, under a search's standings, and elsewhere prints each update."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda update: console.print(_line(update), soft_wrap=True)
        return
    message = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    count = TaskProgressColumn("{task.completed:.0f}/{task.total:.0f}")
    columns = SpinnerColumn(), TimeElapsedColumn(), BarColumn(20), count, message
    bar, standings = Progress(*columns, console=console, expand=True), LiveStandings()
    task = bar.add_task("", total=None)
    with Live(Group(standings, bar), console=console, transient=True, refresh_per_second=2):

        def listen(update: Update) -> None:
            bar.update(task, description=plain(update.message).plain, completed=update.completed, total=update.total)
            if update.candidate:
                standings.add(update.candidate)
            if update.barred:
                standings.remove(update.barred)
            if update.notable:
                console.print(_line(update))

        yield listen


def _line(update: Update) -> Text:
    count = "/".join(str(number) for number in (update.completed, update.total) if number is not None)
    return plain(f"[{count}] {update.message}" if count else update.message)

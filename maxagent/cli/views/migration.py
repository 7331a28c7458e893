"""A migration's result for a terminal."""

from typing import NoReturn

import typer
from rich import box
from rich.console import RenderableType
from rich.table import Table

from maxagent.cli import output
from maxagent.leaderboard.terminal import plain, verdict_text
from maxagent.migration import MigrationResult, precision_summary
from maxagent.migration.output.report_contents import SLOW_EFFECTS, headline, tally

_ROWS_ON_A_SCREEN = 15


def report_and_exit(result: MigrationResult, as_json: bool, closing: str) -> NoReturn:
    """End `migrate` or `verify`. `closing` is the last line for a person."""
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(*_render(result), plain(closing))
    raise typer.Exit(0 if result.succeeded else 1)


def _render(result: MigrationResult) -> list[RenderableType]:
    facts, statuses = result.to_json(), [*result.modules, *result.functions]
    lead = [plain(headline(facts), "bold")] if result.coverage else []
    table = Table(
        "file",
        "module or function" if result.functions else "module",
        "status",
        "detail",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for column in table.columns:
        column.overflow = "fold"
    for module in statuses:
        table.add_row(plain(module.file), plain(module.name), verdict_text(module.status), plain(module.reason))
    lines = [plain(f"{path} was not migrated: {reason}.", "red") for path, reason in result.problems.items()]
    lines += [plain(note, "yellow") for note in result.notes]
    lines += [
        plain(f"{slow.file}, line {slow.line} {SLOW_EFFECTS[slow.kind]}: {slow.cause}.", "yellow")
        for slow in result.slow_lines
    ]
    if result.untranslated:
        lines.append(plain(f"Untranslated places, each marked TODO(migration): {len(result.untranslated)}."))
    lines += [plain(f"{repair.model} wrote {repair.function} in {repair.file}.") for repair in result.repairs]
    if result.usage.calls:
        lines.append(plain(result.usage))
    if summary := precision_summary(result):
        lines.append(plain(summary))
    if len(statuses) > _ROWS_ON_A_SCREEN:  # The first line has scrolled away.
        lines += lead
    lines.append(plain(tally(facts), "bold"))
    return [*lead, table, *lines] if statuses else [*lead, *lines]

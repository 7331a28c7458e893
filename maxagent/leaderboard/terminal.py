"""Verdicts, standings and diffs for a terminal. Every time is printed beside its evidence."""

import re
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from maxagent.leaderboard.standings import Diff, Leaderboard
from maxagent.runs import Candidate

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_VERDICT_STYLES = {"correct": "green", "verified": "green", "unverified": "yellow"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def plain(text: object, style: str = "") -> Text:
    """Users' text as text: neither markup nor escape sequences take effect."""
    return Text().append(_CONTROL_CHARACTERS.sub("�", str(text)), style)


def verdict_text(verdict: str) -> Text:
    return plain(verdict, _VERDICT_STYLES.get(verdict, "red"))


def figures(result: Mapping[str, Any]) -> str:
    if result["time_ms"] is None:
        return f"{result['verdict']}: {result['reason']}"
    return (
        f"{result['time_ms']:.4g} ms {result['evidence']}, {result['speedup']:.3g}× the baseline's speed, "
        f"{result['roofline_fraction']:.0%} of the roofline"
    )


def render_result(result: Mapping[str, Any]) -> RenderableType:
    """`result` holds the `check` fields."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("verdict", verdict_text(result["verdict"]) + plain(f": {result['reason']}"))
    table.add_row("target", result["target"])
    if result["time_ms"] is not None:
        table.add_row("time", figures(result))
        table.add_row("baseline", f"{result['baseline_ms']:.4g} ms {result['evidence']}")
        table.add_row("roofline", f"{result['roofline_ms']:.4g} ms")
        table.add_row("kernel share", f"{result['kernel_share']:.0%}")
    if result["vmem_bytes"]:
        table.add_row("VMEM", f"{result['vmem_bytes'] / 2**20:.1f} MiB")
    for shapes in result["checked_shapes"]:
        extent = "the full shape" if result["full_shape_checked"] else "a reduced shape"
        table.add_row("checked at", plain(f"{', '.join(map(str, shapes))} ({extent})"))
    for note in result["notes"]:
        table.add_row("note", plain(note))
    return table


def render_leaderboard(board: Leaderboard, limit: int | None = None) -> RenderableType:
    title = plain(f"{board.workload} for {board.target}, run {board.run}", "bold")
    shown = board.candidates[:limit]
    parts: list[RenderableType] = [title]
    if correct := [candidate for candidate in shown if candidate.is_correct]:
        parts.append(_ranking(correct))
    if failed := [candidate for candidate in shown if not candidate.is_correct]:
        parts.append(_failures(failed))
    return Group(*parts) if shown else Group(title, "No candidate has been judged yet.")


def _table(*unbroken: str, last: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in unbroken:
        table.add_column(heading, no_wrap=True)
    table.add_column(last, overflow="fold")
    return table


def _ranking(candidates: list[Candidate]) -> Table:
    table = _table("#", "id", "time", "speed-up", "roofline", last="change from parent")
    for place, candidate in enumerate(candidates, 1):
        result = candidate.result
        table.add_row(
            str(place),
            candidate.id,
            f"{result['time_ms']:.4g} ms {result['evidence']}",
            f"{result['speedup']:.2f}×",
            f"{result['roofline_fraction']:.0%}",
            plain(candidate.note or candidate.operator),
        )
    return table


def _failures(candidates: list[Candidate]) -> Table:
    table = _table("id", "verdict", last="reason")
    for candidate in candidates:
        reason = plain(candidate.result["reason"]) + plain(f" ({candidate.note or candidate.operator})", "dim")
        table.add_row(candidate.id, verdict_text(candidate.result["verdict"]), reason)
    return table


def render_diff(change: Diff) -> list[Text]:
    """Lines, which must be printed unwrapped to stay a diff."""
    heading = [plain(f"{side.id}: {figures(side.result)}", "bold") for side in (change.other, change.candidate) if side]
    lines = [plain(line, _DIFF_STYLES.get(line[:1], "")) for line in change.diff.splitlines()]
    return [*heading, *(lines or [Text("The two sources are the same.")])]

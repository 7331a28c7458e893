"""Verdicts, standings and diffs for a terminal. Every time is printed beside its evidence and basis."""

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from maxagent.evidence import BASIS_WORDS, describe_speedup, describe_time
from maxagent.leaderboard.board import Diff, Leaderboard
from maxagent.leaderboard.descriptions import describe_figures, diagnosis_rows
from maxagent.leaderboard.escaping import without_controls
from maxagent.leaderboard.reviews import Reviews
from maxagent.runs import Candidate, StoredResult
from maxagent.runs.results import describe_result_time, is_unchecked
from maxagent.runs.standings import Standing

if TYPE_CHECKING:
    from maxagent.judge import MeasureResult

_VERDICT_STYLES = {"correct": "green", "verified": "green", "approved": "green", "unverified": "yellow"}
_LIVE_ROWS = 5
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def plain(text: object, style: str = "") -> Text:
    """Any text as it is, so that neither markup nor escape sequences in it take effect."""
    return Text().append(without_controls(str(text)), style)


def verdict_text(verdict: str) -> Text:
    """A verdict, a module's status or a reviewer's decision, in its colour."""
    return plain(verdict, _VERDICT_STYLES.get(verdict, "red"))


def render_result(result: StoredResult) -> RenderableType:
    """A verdict with its figures, its diagnosis and what was checked."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("verdict", verdict_text(result["verdict"]) + plain(f": {result['reason']}"))
    table.add_row("target", result["target"])
    table.add_row("basis", BASIS_WORDS[result["basis"]])
    if result["time_ms"] is not None:
        table.add_row("time", describe_figures(result))
    if (speedups := result.get("speedup_interval")) and (times := result.get("time_interval_ms")):
        ends = *times, *speedups
        table.add_row("95% intervals", "{:.4g} to {:.4g} ms, {:.3g}× to {:.3g}×".format(*ends))
    if result["baseline_ms"] is not None:
        table.add_row("baseline", describe_time(result["baseline_ms"], result["evidence"], result["basis"]))
    if result["roofline_ms"] is not None:
        table.add_row("roofline", f"{result['roofline_ms']:.4g} ms")
        table.add_row("kernel share", f"{result['kernel_share']:.0%}")
    for heading, text in diagnosis_rows(result.get("diagnosis", {})):
        table.add_row(heading, plain(text))
    for shapes in result["checked_shapes"]:
        is_full = result["full_shape_checked"] and shapes is result["checked_shapes"][-1]
        extent = "the full shape" if is_full else "a reduced shape"
        table.add_row("checked at", plain(f"{', '.join(map(str, shapes))} ({extent})"))
    for note in result["notes"]:
        table.add_row("note", plain(note))
    return table


def render_leaderboard(board: Leaderboard, limit: int | None = None) -> RenderableType:
    """A run's first `limit` candidates, with the correct ones, the unchecked and the failures in a table each."""
    title = plain(f"{board.workload} for {board.target}, run {board.run}", "bold")
    shown = board.candidates[:limit]
    parts: list[RenderableType] = [title]
    if correct := [candidate for candidate in shown if candidate.is_correct]:
        parts.append(_ranking(correct, board.standings, board.winner))
    if board.gain:
        parts.append(plain(f"The winner against its seed {board.gain.seed}: {board.gain}."))
    if unchecked := [candidate for candidate in shown if is_unchecked(candidate.result)]:
        parts += [
            plain("Not checked, so these may be wrong and cannot win:", "yellow"),
            _ranking(unchecked, board.standings),
        ]
    if failed := [candidate for candidate in shown if not candidate.as_presumed().is_correct]:
        parts.append(_failures(failed))
    return Group(*parts) if shown else Group(title, "No candidate has been judged yet.")


class LiveStandings:
    """The best few candidates of the run in progress, and a count of its verdicts."""

    def __init__(self) -> None:
        self._best: list[Candidate] = []
        self._run = ""
        self._verdicts: dict[str, str] = {}  # By id, since a candidate that was only estimated gets a second one.

    def add(self, candidate: Candidate) -> None:
        if candidate.run != self._run:
            self._run, self._best, self._verdicts = candidate.run, [], {}
        # Another thread draws these, so they are replaced and never changed.
        self._verdicts = self._verdicts | {candidate.id: candidate.result["verdict"]}
        if candidate.is_correct and candidate.decision != "rejected":
            self._best = sorted([*self._best, candidate], key=lambda leader: leader.rank_key)[:_LIVE_ROWS]

    def remove(self, candidate: str) -> None:
        self._best = [leader for leader in self._best if leader.id != candidate]

    def __rich__(self) -> RenderableType:
        verdicts = collections.Counter(self._verdicts.values())
        counts = Text(", ").join(plain(f"{count} ") + verdict_text(name) for name, count in verdicts.items())
        return Group(_ranking(self._best), counts) if self._best else counts


def _table(*unbroken: str, last: str) -> Table:
    """An empty table with these headings, of which only the `last` column wraps."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in unbroken:
        table.add_column(heading, no_wrap=True)
    table.add_column(last, overflow="fold")
    return table


def _ranking(
    candidates: list[Candidate], standings: Mapping[str, Standing] | None = None, winner: str | None = None
) -> Table:
    table = _table("#", "id", "time", "speed-up", "roofline", last="change from parent")
    table.columns[2].no_wrap = False  # On 80 columns, a time with its evidence would leave no room for the change.
    for place, candidate in enumerate(candidates, 1):
        result = candidate.result
        standing = standings.get(candidate.id) if standings else None
        table.add_row(
            str(place) if candidate.is_correct and candidate.decision != "rejected" else "–",
            candidate.id,
            describe_result_time(result) + (" on the device" if candidate.run_result else ""),
            describe_speedup(result["speedup"]) if result["speedup"] else "",
            f"{result['roofline_fraction']:.0%}" if result["time_ms"] else "",
            plain(candidate.note or candidate.operator) + _tags(standing, winner),
        )
    return table


def _tags(standing: Standing | None, winner: str | None) -> Text:
    if standing is None:
        return Text()
    tags = [plain("winner", "bold green")] if standing.id == winner else []
    if standing.decision:
        tags.append(_decision(standing.id, standing.decision, standing.rejected_as))
    return Text().join(Text(" · ") + tag for tag in tags)


def _decision(candidate: str, decision: str, rejected_as: str | None) -> Text:
    is_inherited = rejected_as not in (None, candidate)
    return verdict_text(decision) + plain(f" as {rejected_as}" if is_inherited else "")


def _failures(candidates: list[Candidate]) -> Table:
    table = _table("id", "verdict", "basis", last="reason")
    for candidate in candidates:
        reason = plain(candidate.result["reason"]) + plain(f" ({candidate.note or candidate.operator})", "dim")
        basis = BASIS_WORDS[candidate.result["basis"]]
        verdict = verdict_text(candidate.result["verdict"]) + plain(" on the device" if candidate.run_result else "")
        table.add_row(candidate.id, verdict, basis, reason)
    return table


def render_diff(change: Diff) -> list[Text]:
    """The figures of both sides and the lines of their diff, which must be printed unwrapped to stay a diff."""
    heading = [
        plain(f"{side.id}: {describe_figures(side.result)}", "bold")
        for side in (change.other, change.candidate)
        if side
    ]
    lines = [plain(line, _DIFF_STYLES.get(line[:1], "")) for line in change.diff.splitlines()]
    return [*heading, *(lines or [Text("The two sources are the same.")])]


def render_reviews(reviews: Reviews) -> list[Text]:
    """The decision that holds for a candidate, and a line for each review."""
    decision = plain("undecided")
    if reviews.decision:
        decision = _decision(reviews.candidate, reviews.decision, reviews.rejected_as)
    lines = [plain(f"{reviews.candidate}: ") + decision]
    for review in reviews.reviews:
        minute, words = review.created[:16], ": ".join(filter(None, (review.decision, review.comment)))
        lines.append(plain(f"{minute} ", "dim") + plain(words))
    return lines


def render_measurements(result: "MeasureResult") -> RenderableType:
    """Each candidate's time in its run beside its time on the device, and the winner."""
    table = _table("id", "in the run", "on the device", "speed-up", "off by", last="verdict")
    table.columns[1].no_wrap = table.columns[2].no_wrap = False  # Or 80 columns would leave no room for the verdict.
    for comparison in result.comparisons:
        measured = comparison.measured
        reason = "" if measured.verdict == "correct" else f": {measured.reason}"
        table.add_row(
            comparison.candidate.id,
            describe_result_time(comparison.candidate.result),
            describe_result_time(measured.to_json()),
            describe_speedup(measured.speedup) if measured.speedup else "",
            "" if comparison.error is None else f"{comparison.error:+.0%}",
            verdict_text(measured.verdict) + plain(reason),
        )
    summary = f"The winner is {result.winner}." if result.winner else "There is no winner."
    if result.median_error is not None:
        summary = f"The run's times were off by {result.median_error:.0%} at the median. {summary}"
    return Group(table, plain(summary))

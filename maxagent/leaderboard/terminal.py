"""Verdicts, standings and diffs for a terminal. Every time is printed beside its evidence and basis."""

import collections
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from maxagent.evidence import BASIS_WORDS, describe_speedup, describe_time
from maxagent.leaderboard.reviews import Reviews
from maxagent.leaderboard.standings import Diff, Leaderboard
from maxagent.leaderboard.text import inert
from maxagent.runs import Candidate, StoredResult
from maxagent.runs.results import describe_result_time, describe_verdict
from maxagent.runs.standings import Standing

if TYPE_CHECKING:
    from maxagent.judge import MeasureResult

_VERDICT_STYLES = {"correct": "green", "verified": "green", "approved": "green", "unverified": "yellow"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def plain(text: object, style: str = "") -> Text:
    """Users' text as text: neither markup nor escape sequences take effect."""
    return Text().append(inert(str(text)), style)


def verdict_text(verdict: str) -> Text:
    return plain(verdict, _VERDICT_STYLES.get(verdict, "red"))


def figures(result: StoredResult) -> str:
    if result["time_ms"] is None:
        return describe_verdict(result)
    speedup = f"{result['speedup']:.3g}× the baseline's speed, " if result["speedup"] else ""
    return f"{describe_result_time(result)}; {speedup}{result['roofline_fraction']:.0%} of the roofline"


def diagnosis_rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if "time_shares" in facts:
        yield "time goes to", ", ".join(f"{part} {share:.0%}" for part, share in facts["time_shares"].items())
    elif "bound" in facts:
        yield "bound by", str(facts.get("limit", facts["bound"]))
    if "unit_usage" in facts:
        unit = facts["busiest_unit"]
        spills = f"{facts['spill_share']:.0%} of bundles spill or refill a register"
        yield "busiest unit", f"{unit}, at {facts['unit_usage'][unit]:.0%}; {spills}"
    if all(isinstance(facts.get(key), int) for key in ("vmem_bytes", "vmem_limit_bytes")):
        yield "VMEM", f"{facts['vmem_bytes'] / 2**20:.1f} of {facts['vmem_limit_bytes'] / 2**20:.0f} MiB"
    if "vgprs" in facts:
        registers = "{vgprs} vector, {agprs} of them accumulators; {sgprs} scalar; {spilled_registers} spilled"
        yield "registers", registers.format_map(facts)
        yield "occupancy", "{waves_per_simd:g} waves per SIMD, with {lds_bytes:,} bytes of LDS".format_map(facts)
        yield "MFMAs", "{mfma_instructions} in the code, and {mfmas_per_wave:,} run by each wave".format_map(facts)
    if "advice" in facts:
        yield "advice", str(facts["advice"])


def render_result(result: StoredResult) -> RenderableType:
    """`result` holds the `check` fields."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("verdict", verdict_text(result["verdict"]) + plain(f": {result['reason']}"))
    table.add_row("target", result["target"])
    table.add_row("basis", BASIS_WORDS[result["basis"]])
    if result["time_ms"] is not None:
        table.add_row("time", figures(result))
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
    title = plain(f"{board.workload} for {board.target}, run {board.run}", "bold")
    shown = board.candidates[:limit]
    parts: list[RenderableType] = [title]
    if correct := [candidate for candidate in shown if candidate.is_correct]:
        parts.append(_ranking(correct, board.standings, board.winner))
    if board.gain:
        parts.append(plain(f"The winner against its seed {board.gain.seed}: {board.gain}."))
    if failed := [candidate for candidate in shown if not candidate.is_correct]:
        parts.append(_failures(failed))
    return Group(*parts) if shown else Group(title, "No candidate has been judged yet.")


class LiveStandings:
    """The best few candidates of the run in progress, and a count of its verdicts."""

    def __init__(self) -> None:
        self._best: list[Candidate] = []
        self._run, self._verdicts = "", collections.Counter[str]()

    def add(self, candidate: Candidate) -> None:
        if candidate.run != self._run:
            self._run, self._best, self._verdicts = candidate.run, [], collections.Counter()
        self._verdicts = self._verdicts + collections.Counter([candidate.result["verdict"]])
        if candidate.is_correct and candidate.decision != "rejected":
            self._best = sorted([*self._best, candidate], key=lambda leader: leader.rank_key)[:5]

    def remove(self, candidate: str) -> None:
        self._best = [leader for leader in self._best if leader.id != candidate]

    def __rich__(self) -> RenderableType:
        counts = Text(", ").join(plain(f"{count} ") + verdict_text(name) for name, count in self._verdicts.items())
        return Group(_ranking(self._best), counts) if self._best else counts


def _table(*unbroken: str, last: str) -> Table:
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
        table.add_row(
            "–" if candidate.decision == "rejected" else str(place),
            candidate.id,
            describe_result_time(result) + (" on the device" if candidate.run_result else ""),
            describe_speedup(result["speedup"]) if result["speedup"] else "",
            f"{result['roofline_fraction']:.0%}" if result["time_ms"] else "",
            plain(candidate.note or candidate.operator) + _tags((standings or {}).get(candidate.id), winner),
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
    """Lines, which must be printed unwrapped to stay a diff."""
    heading = [plain(f"{side.id}: {figures(side.result)}", "bold") for side in (change.other, change.candidate) if side]
    lines = [plain(line, _DIFF_STYLES.get(line[:1], "")) for line in change.diff.splitlines()]
    return [*heading, *(lines or [Text("The two sources are the same.")])]


def render_reviews(reviews: Reviews) -> list[Text]:
    decision = reviews.decision and _decision(reviews.candidate, reviews.decision, reviews.rejected_as)
    lines = [plain(f"{reviews.candidate}: ") + (decision or plain("undecided"))]
    for one in reviews.reviews:
        lines.append(plain(f"{one.created[:16]} ", "dim") + plain(": ".join(filter(None, (one.decision, one.comment)))))
    return lines


def render_measurements(result: "MeasureResult") -> RenderableType:
    table = _table("id", "in the run", "on the device", "speed-up", "off by", last="verdict")
    table.columns[1].no_wrap = table.columns[2].no_wrap = False  # Or 80 columns would leave no room for the verdict.
    for one in result.comparisons:
        measured, error = one.measured, "" if one.error is None else f"{one.error:+.0%}"
        verdict = verdict_text(measured.verdict) + plain(f": {measured.reason}" * (measured.verdict != "correct"))
        times = describe_result_time(one.candidate.result), describe_result_time(measured.to_json())
        speedup = describe_speedup(measured.speedup) if measured.speedup else ""
        table.add_row(one.candidate.id, *times, speedup, error, verdict)
    gap = (
        "" if result.median_error is None else f"The run's times were off by {result.median_error:.0%} at the median. "
    )
    return Group(table, plain(gap + (f"The winner is {result.winner}." if result.winner else "There is no winner.")))

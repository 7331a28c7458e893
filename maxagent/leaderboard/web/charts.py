"""The geometry of a run's two charts. `charts.html` draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from maxagent.evidence import describe_evidence, describe_time, time_source
from maxagent.runs.ranking import Gain, Tier
from maxagent.runs.results import StoredResult
from maxagent.runs.standings import Standing

WIDTH, HEIGHT = 560, 280
LEFT, RIGHT, TOP, BOTTOM = 58, 546, 14, 238
_MOST_DOTS = 300


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = True

    def __call__(self, value: float) -> float:
        scale: Any = math.log if self.is_logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        if self.is_logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            ladders = (1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,)
            choices = [[step * 10.0**power for power in powers for step in ladder] for ladder in ladders]
        else:
            unit = 10.0 ** math.floor(math.log10(self.high))
            choices = [[count * step * unit for count in range(51)] for step in (0.2, 0.5, 1, 2)]
        choices = [[one for one in values if self.low <= one <= self.high] for values in choices]
        values = next((values for values in choices if len(values) <= 7), choices[-1][::2])
        return [(self(value), _number(value)) for value in values]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


@dataclass(frozen=True)
class Mark:
    """A dot, or with `to` a line. `style` is a CSS class, and `label` is written beside it."""

    style: str
    x: float
    y: float
    to: str = ""
    label: str = ""
    hint: str = ""


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    across_title: str
    up_title: str
    marks: list[Mark] = field(default_factory=list)


def progress(standings: Sequence[Standing], reference: Any) -> Chart | None:
    """Each time, and the best so far of each kind. `reference` is a result, for its baseline and roofline.

    Measured times are scaled to one speed of the baseline, so that the machine's drift does not look like progress.
    """
    if not (timed := [one for one in standings if one.is_timed and one.time_ms]):
        return None
    start = datetime.fromisoformat(standings[0].created)
    span = max((datetime.fromisoformat(standings[-1].created) - start).total_seconds(), 1)
    unit, seconds = next(
        pair for pair in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if span >= 3 * pair[1] or pair[1] == 1
    )
    levels = {
        name: reference[key]
        for name, key in (("XLA", "baseline_ms"), ("roofline", "roofline_ms"))
        if reference.get(key)
    }
    baselines = [(one.time_ms or 0) / one.cost for one in timed if one.is_measured]
    baseline_ms = (reference.get("evidence") == "measured" and reference["baseline_ms"]) or max(baselines, default=0)

    def height(standing: Standing) -> float:
        return standing.cost * baseline_ms if standing.is_measured else standing.cost

    times = [*map(height, timed), *levels.values()]
    margin = max(1.3, (max(times) / min(times)) ** 0.12)  # Room for a caption, however many decades there are.
    across = Axis(0, 1.03 * span / seconds, LEFT, RIGHT, False)
    up = Axis(min(times) / margin, max(times) * margin, BOTTOM, TOP)

    def place(one: Standing) -> tuple[float, float]:
        return across((datetime.fromisoformat(one.created) - start).total_seconds() / seconds), up(height(one))

    marks = [Mark(f"level {name.lower()}", LEFT, up(level), f"H{RIGHT}", name) for name, level in levels.items()]
    for standing in timed[:: math.ceil(len(timed) / _MOST_DOTS)]:
        evidence = standing.evidence, str(standing.basis)
        time = describe_time(standing.time_ms or 0, *evidence, is_lower_bound=standing.time_is_lower_bound)
        marks.append(Mark(f"faint {time_source(*evidence)}", *place(standing), hint=f"{standing.id}: {time}"))
    key_line = TOP
    for kind in (Tier.MEASURED, Tier.COMPILED_ESTIMATE, Tier.LOWERED_ESTIMATE):
        if records := _records([standing for standing in timed if standing.kind == kind and standing.may_win]):
            points = [place(record) for record in records[:: math.ceil(len(records) / _MOST_DOTS)] + records[-1:]]
            steps = "".join(f"H{x}V{y}" for x, y in points) + f"H{RIGHT}"
            evidence = records[0].evidence, str(records[0].basis)
            marks.append(Mark(f"best {time_source(*evidence)}", *points[0], steps))
            marks.append(
                Mark(f"caption end {time_source(*evidence)}", RIGHT, key_line, label=describe_evidence(*evidence))
            )
            key_line += 13
    return Chart(across, up, f"{unit} since the first candidate", "ms", marks)


def _records(standings: Sequence[Standing]) -> list[Standing]:
    """Those that ranked above all before them."""
    records: list[Standing] = []
    for standing in standings:
        if not records or standing.rank_key < records[-1].rank_key:
            records.append(standing)
    return records


def roofline(winner: StoredResult, gain: Gain | None) -> Chart | None:
    """All do the workload's useful work, so they lie one above the other. The seed is placed by the gain over it."""
    facts = winner.get("roofline")
    if not winner["time_ms"] or not facts or not facts["flops"] * facts["bytes"]:
        return None
    unit, flops_in_unit = ("TFLOP/s", 1e12) if facts["peak_flops_per_second"] >= 1e13 else ("GFLOP/s", 1e9)
    peak, slope = facts["peak_flops_per_second"] / flops_in_unit, facts["peak_bytes_per_second"] / flops_in_unit
    intensity, ridge = facts["flops"] / facts["bytes"], peak / slope
    style = time_source(winner["evidence"], winner["basis"])
    points: list[tuple[str, str, float]] = [("winner", style, winner["time_ms"])]
    if gain and gain.speedup:
        points.append(("seed", style, winner["time_ms"] * gain.speedup))
    if winner["baseline_ms"]:
        points.append(("XLA", "xla", winner["baseline_ms"]))
    rates = [facts["flops"] / flops_in_unit / (time_ms / 1e3) for _, _, time_ms in points]
    across = Axis(min(intensity, ridge) / 8, max(intensity, ridge) * 8, LEFT, RIGHT)
    up = Axis(min(min(rates) / 1.5, slope * across.low), max(peak, *rates) * 1.6, BOTTOM, TOP)
    marks = [Mark("roof", LEFT, up(slope * across.low), f"L{across(ridge)} {up(peak)}H{RIGHT}")]
    lowest_label = -math.inf
    for (label, dot_style, _), rate in sorted(zip(points, rates, strict=True), key=lambda pair: -pair[1]):
        lowest_label = max(up(rate) + 4, lowest_label + 14)
        marks.append(Mark(dot_style, across(intensity), up(rate), hint=label))
        marks.append(Mark("caption", across(intensity) + 10, lowest_label, label=f"{label} {_number(rate)}"))
    return Chart(across, up, "FLOPs per byte", unit, marks)

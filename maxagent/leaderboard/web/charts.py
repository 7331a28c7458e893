"""The geometry of a run's two charts, in pixels. `charts.html` draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from maxagent.evidence import describe_evidence, describe_time, time_source
from maxagent.runs import StoredResult
from maxagent.runs.ranking import Gain, Tier
from maxagent.runs.standings import Standing

WIDTH, HEIGHT = 560, 280
LEFT, RIGHT, TOP, BOTTOM = 58, 546, 14, 238  # The edges of the plot within a chart.

_MOST_DOTS = 300
_MOST_TICKS = 7
_LEGEND_LINE_HEIGHT = 13
_CAPTION_HEIGHT = 14


@dataclass(frozen=True)
class Axis:
    """A scale that takes the values from `low` to `high` to the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = True

    def pixel(self, value: float) -> float:
        share = (self._scaled(value) - self._scaled(self.low)) / (self._scaled(self.high) - self._scaled(self.low))
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The pixel and the label of each tick, at the finest round spacing that is not crowded."""
        spacings = [[value for value in values if self.low <= value <= self.high] for values in self._round_values()]
        values = next((values for values in spacings if len(values) <= _MOST_TICKS), spacings[-1][::2])
        return [(self.pixel(value), _format_number(value)) for value in values]

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.is_logarithmic else value

    def _round_values(self) -> list[list[float]]:
        """Series of round values that cover the axis, from the finest to the coarsest."""
        if self.is_logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            steps_per_decade = (1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,)
            return [[step * 10.0**power for power in powers for step in steps] for steps in steps_per_decade]
        unit = 10.0 ** math.floor(math.log10(self.high))
        return [[count * step * unit for count in range(51)] for step in (0.2, 0.5, 1, 2)]


@dataclass(frozen=True)
class Mark:
    """A dot, a `label` alone, or a line that goes on by the SVG path commands in `to`. `style` holds CSS classes."""

    style: str
    x: float
    y: float
    to: str = ""
    label: str = ""
    hint: str = ""


@dataclass(frozen=True)
class Chart:
    """Two axes, and the marks between them."""

    across: Axis
    up: Axis
    across_title: str
    up_title: str
    marks: list[Mark]


def progress(standings: Sequence[Standing], winner: StoredResult | None) -> Chart | None:
    """Each candidate's time over the course of a run, with the best so far, the baseline and the roofline.

    Measured times are scaled to one speed of the baseline, so that the machine's drift does not look like progress.
    """
    timed = [standing for standing in standings if standing.is_timed and standing.time_ms]
    if not timed:
        return None
    start = datetime.fromisoformat(standings[0].created)
    baseline_ms = _measured_baseline_ms(timed, winner)

    def age(standing: Standing) -> float:
        return (datetime.fromisoformat(standing.created) - start).total_seconds()

    def plotted_ms(standing: Standing) -> float:
        return standing.cost * baseline_ms if standing.is_measured else standing.cost

    duration = max(age(standings[-1]), 1)
    unit, unit_seconds = _unit_for(duration)
    across = Axis(0, 1.03 * duration / unit_seconds, LEFT, RIGHT, is_logarithmic=False)
    levels = _levels(winner)
    times = [*map(plotted_ms, timed), *levels.values()]
    margin = max(1.3, (max(times) / min(times)) ** 0.12)  # Room for a caption, however many decades there are.
    up = Axis(min(times) / margin, max(times) * margin, BOTTOM, TOP)

    def point(standing: Standing) -> tuple[float, float]:
        return across.pixel(age(standing) / unit_seconds), up.pixel(plotted_ms(standing))

    marks = [Mark(f"level {name.lower()}", LEFT, up.pixel(level), f"H{RIGHT}", name) for name, level in levels.items()]
    marks += [Mark(f"faint {_style(standing)}", *point(standing), hint=_hint(standing)) for standing in _thinned(timed)]
    for line, records in enumerate(_records_by_tier(timed)):
        points = [point(record) for record in (*_thinned(records), records[-1])]
        steps = "".join(f"H{x}V{y}" for x, y in points) + f"H{RIGHT}"
        style, legend = _style(records[0]), describe_evidence(records[0].evidence, records[0].basis)
        marks.append(Mark(f"best {style}", *points[0], steps))
        marks.append(Mark(f"caption end {style}", RIGHT, TOP + line * _LEGEND_LINE_HEIGHT, label=legend))
    return Chart(across, up, f"{unit} since the first candidate", "ms", marks)


class _Rate(NamedTuple):
    """A dot under the roofline, with how many GFLOP/s or TFLOP/s it stands for."""

    label: str
    style: str
    value: float


def roofline(winner: StoredResult, gain: Gain | None) -> Chart | None:
    """The winner, its seed and the baseline under the roofline.

    All do the workload's useful work, so they lie one above the other. The seed is placed by the gain over it.
    """
    work, time_ms = winner.get("roofline"), winner["time_ms"]
    if not time_ms or not work or not work["flops"] or not work["bytes"]:
        return None
    unit, flops_in_unit = ("TFLOP/s", 1e12) if work["peak_flops_per_second"] >= 1e13 else ("GFLOP/s", 1e9)
    peak, slope = work["peak_flops_per_second"] / flops_in_unit, work["peak_bytes_per_second"] / flops_in_unit
    intensity, ridge = work["flops"] / work["bytes"], peak / slope

    def rate_at(milliseconds: float) -> float:
        return work["flops"] / flops_in_unit / (milliseconds / 1e3)

    style = time_source(winner["evidence"], winner["basis"])
    rates = [_Rate("winner", style, rate_at(time_ms))]
    if gain and gain.speedup:
        rates.append(_Rate("seed", style, rate_at(time_ms * gain.speedup)))
    if winner["baseline_ms"]:
        rates.append(_Rate("XLA", "xla", rate_at(winner["baseline_ms"])))
    rates.sort(key=lambda rate: -rate.value)

    across = Axis(min(intensity, ridge) / 8, max(intensity, ridge) * 8, LEFT, RIGHT)
    roof_start = slope * across.low
    up = Axis(min(rates[-1].value / 1.5, roof_start), max(peak, rates[0].value) * 1.6, BOTTOM, TOP)
    marks = [Mark("roof", LEFT, up.pixel(roof_start), f"L{across.pixel(ridge)} {up.pixel(peak)}H{RIGHT}")]
    x, caption_y = across.pixel(intensity), -math.inf
    for rate in rates:
        y = up.pixel(rate.value)
        caption_y = max(y + 4, caption_y + _CAPTION_HEIGHT)  # It is beside its dot, unless another caption is there.
        marks.append(Mark(rate.style, x, y, hint=rate.label))
        marks.append(Mark("caption", x + 10, caption_y, label=f"{rate.label} {_format_number(rate.value)}"))
    return Chart(across, up, "FLOPs per byte", unit, marks)


def _measured_baseline_ms(timed: Sequence[Standing], winner: StoredResult | None) -> float:
    """The baseline's time that measured times are scaled to: the winner's, or else the slowest that was seen."""
    if winner and winner["evidence"] == "measured" and winner["baseline_ms"]:
        return winner["baseline_ms"]
    return max(((standing.time_ms or 0) / standing.cost for standing in timed if standing.is_measured), default=0)


def _unit_for(seconds: float) -> tuple[str, int]:
    """The name and the length of the largest unit of time that fits three times."""
    for unit, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 3 * length:
            return unit, length
    return "seconds", 1


def _levels(winner: StoredResult | None) -> dict[str, float]:
    """The times that get a line across the chart, by their labels."""
    levels = {"XLA": winner["baseline_ms"], "roofline": winner["roofline_ms"]} if winner else {}
    return {label: time_ms for label, time_ms in levels.items() if time_ms}


def _records_by_tier(timed: Sequence[Standing]) -> list[list[Standing]]:
    """For each tier of real times that occurs, the candidates that ranked above all of that tier before them."""
    records: dict[Tier, list[Standing]] = {Tier.MEASURED: [], Tier.COMPILED_ESTIMATE: [], Tier.LOWERED_ESTIMATE: []}
    for standing in timed:
        if standing.may_win and standing.tier in records:
            earlier = records[standing.tier]
            if not earlier or standing.rank_key < earlier[-1].rank_key:
                earlier.append(standing)
    return [series for series in records.values() if series]


def _thinned(standings: Sequence[Standing]) -> Sequence[Standing]:
    return standings[:: math.ceil(len(standings) / _MOST_DOTS)]


def _style(standing: Standing) -> str:
    return time_source(standing.evidence, standing.basis)


def _hint(standing: Standing) -> str:
    is_lower_bound = standing.time_is_lower_bound
    time = describe_time(standing.time_ms or 0, standing.evidence, standing.basis, is_lower_bound=is_lower_bound)
    return f"{standing.id}: {time}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"

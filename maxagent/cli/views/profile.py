"""A profile for a terminal."""

from rich import box
from rich.console import RenderableType
from rich.table import Table

from maxagent.evidence import describe_time
from maxagent.leaderboard.terminal import plain
from maxagent.optimization.protocol.profiles import Cost, Profile

_FUSIONS_SHOWN = 10
_COST_HEADINGS = "source", "time", "GFLOP", "MB", "bound"


def render_profile(profile: Profile) -> list[RenderableType]:
    """A profile's total, its costliest operations, its hot spots and its notes."""
    capacity = f" of {profile.device_memory_bytes / 2**30:.3g}" if profile.device_memory_bytes else ""
    memory = f"{profile.peak_memory_bytes / 2**30:.3g}{capacity} GiB at its peak"
    time = describe_time(profile.time_ms, profile.evidence, profile.basis)
    subject = f"A training step of {profile.subject}" if profile.train else profile.subject
    heading = plain(f"{subject} on {profile.target}: {time}, and {memory}", "bold")
    return [heading, _fusions(profile), _hot_spots(profile), *map(plain, profile.notes)]


def _fusions(profile: Profile) -> Table:
    table = _table("operation", "module", *_COST_HEADINGS)
    for fusion in profile.fusions[:_FUSIONS_SHOWN]:
        table.add_row(*map(plain, (fusion.name, fusion.module or "", *_cells(fusion))))
    return table


def _hot_spots(profile: Profile) -> RenderableType:
    if not profile.hot_spots:
        return plain("No part could gain 1% of the time from a kernel.")
    table = _table("hot spot", "calls", *_COST_HEADINGS, "model at most", "workload")
    for spot in profile.hot_spots:
        cells = spot.name, spot.calls, *_cells(spot), f"{spot.speedup_at_most:.2f}×", spot.workload or ""
        table.add_row(*map(plain, cells))
    return table


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)


def _cells(cost: Cost) -> tuple[str, ...]:
    """The cells under `_COST_HEADINGS`."""
    source = f"{cost.file}:{cost.line}" if cost.file else ""
    return source, f"{cost.share:.0%}", f"{cost.flops / 1e9:.3g}", f"{cost.bytes / 1e6:,.1f}", cost.bound

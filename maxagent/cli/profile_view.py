"""A profile for a terminal."""

from rich import box
from rich.console import RenderableType
from rich.table import Table

from maxagent.evidence import describe_time
from maxagent.leaderboard.terminal import plain
from maxagent.optimization.records import Cost, Profile

_FUSIONS_SHOWN = 10


def render_profile(profile: Profile) -> list[RenderableType]:
    room = f" of {profile.device_memory_bytes / 2**30:.3g}" if profile.device_memory_bytes else ""
    memory = f"{profile.peak_memory_bytes / 2**30:.3g}{room} GiB at its peak"
    time = describe_time(profile.time_ms, profile.evidence, profile.basis)
    heading = plain(f"{profile.subject} on {profile.target}: {time}, and {memory}", "bold")
    columns = "source", "time", "GFLOP", "MB", "bound"
    fusions, spots = (
        Table(*names, box=box.SIMPLE_HEAD, pad_edge=False)
        for names in (("operation", "module", *columns), ("hot spot", "calls", *columns, "model at most", "workload"))
    )
    for one in profile.fusions[:_FUSIONS_SHOWN]:
        fusions.add_row(*map(plain, (one.name, one.module or "", *_cells(one))))
    for spot in profile.hot_spots:
        spots.add_row(
            *map(plain, (spot.name, spot.calls, *_cells(spot), f"{spot.speedup_at_most:.2f}×", spot.workload or ""))
        )
    nothing = plain("No part could gain 1% of the time from a kernel.")
    return [heading, fusions, spots if profile.hot_spots else nothing, *map(plain, profile.notes)]


def _cells(cost: Cost) -> tuple[str, ...]:
    source = f"{cost.file}:{cost.line}" if cost.file else ""
    return source, f"{cost.share:.0%}", f"{cost.flops / 1e9:.3g}", f"{cost.bytes / 1e6:,.1f}", cost.bound

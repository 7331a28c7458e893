"""The operations of a compiled program: their work, where they came from, and their time."""

import collections
import math
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from maxagent.judge.emitted import clocks
from maxagent.judge.worker.analysis.hlo import FREE_OPCODES, Computation, Instruction, convolution_flops, parse_module
from maxagent.optimization.worker.probes import SCOPE

_MOVES = frozenset("broadcast copy transpose reshape slice dynamic-slice concatenate pad iota gather".split())
_RUNS = 3


@dataclass(frozen=True)
class Operation:
    """`calls` are the probes' numbers around it, outermost first."""

    name: str
    flops: float
    nbytes: float
    calls: list[int]


def calls_around(origins: list[str]) -> list[int]:
    """A fusion may span lines. It is charged to that of its heaviest part that has one, so those come first."""
    calls = next(filter(None, (re.findall(rf"{SCOPE}(\d+)", origin) for origin in origins)), [])
    return list(dict.fromkeys(map(int, calls)))


def operations_in(module: str) -> list[Operation]:
    computations, entry = parse_module(module)

    def parts(one: Instruction, holder: Computation) -> Iterator[tuple[Instruction, Computation]]:
        if one.opcode != "fusion":
            yield one, holder
            return
        fused = computations[one.called("calls")[0]]
        for inner in fused.values():
            yield from parts(inner, fused)

    def walk(name: str, repeats: int) -> Iterator[Operation]:
        for one in (holder := computations.get(name, {})).values():
            if one.opcode in ("while", "call", "conditional"):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
                for callee in (
                    callee for role in ("body", "to_apply", "branch_computations") for callee in one.called(role)
                ):
                    yield from walk(callee, repeats * (int(trips[1]) if trips else 1))
            elif one.opcode not in FREE_OPCODES:
                work = [(_flops(*pair), pair[0]) for pair in parts(one, holder)]
                origins = [*(part for _, part in sorted(work, key=lambda pair: pair[0])[::-1]), one]
                moved = one.memory_bytes() + sum(holder[operand].memory_bytes() for operand in one.operands)
                yield Operation(
                    one.name,
                    repeats * sum(flops for flops, _ in work),
                    repeats * moved,
                    calls_around([part.attributes for part in origins]),
                )

    return list(walk(entry, 1))


def _flops(one: Instruction, holder: Computation) -> int:
    if one.opcode == "convolution":
        return convolution_flops(one, holder)
    if one.opcode == "dot":
        axes = re.search(r"lhs_contracting_dims=\{([\d,]*)\}", one.attributes)
        left = holder[one.operands[0]].sizes
        return (
            2
            * math.prod(one.sizes)
            * math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1] if axes else ""))
        )
    if one.opcode in FREE_OPCODES or one.opcode in _MOVES:
        return 0
    return math.prod((holder[one.operands[0]] if one.opcode.startswith("reduce") else one).sizes)


def measured_seconds(call: Callable[[], Any], names: set[str]) -> tuple[dict[str, float], list[str]]:
    """Operations may overlap, so the profiler's times are scaled to add up to that of a whole call."""
    whole = statistics.median([clocks.on_host([call]) for _ in range(1 + _RUNS)][1:])
    seconds: dict[str, float] = collections.defaultdict(float)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            clocks.on_host([call] * _RUNS)
        profiles = [jax.profiler.ProfileData.from_file(str(file)) for file in Path(folder).rglob("*.xplane.pb")]
    for line in (line for profile in profiles for plane in profile.planes for line in plane.lines):
        for event in line.events:
            if (name := event.name.partition(" = ")[0].lstrip("%")) in names:
                seconds[name] += event.duration_ns
    if not (total := sum(seconds.values())):
        return {"": whole}, ["The profiler saw no operation, so the time is not broken down."]
    return {name: whole * part / total for name, part in seconds.items()}, []

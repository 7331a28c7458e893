"""The operations of a compiled program: their work, where they came from, and their measured time."""

import collections
import math
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from maxagent.judge.emitted import clocks
from maxagent.judge.worker.public import FREE_OPCODES, Computation, Instruction, convolution_flops, parse_module
from maxagent.optimization.protocol.replies import ProfiledOperation
from maxagent.optimization.worker.probes import probe_calls_around

_DATA_MOVEMENT = frozenset("broadcast copy transpose reshape slice dynamic-slice concatenate pad iota gather".split())
_CONTROL_FLOW = ("while", "call", "conditional")
_CALLEE_ROLES = ("body", "to_apply", "branch_computations")
_RUNS = 3


def operations_in(hlo: str) -> list[ProfiledOperation]:
    """The operations in the text of a compiled HLO module. Those in a loop count once, with the work of every turn."""
    computations, entry = parse_module(hlo)
    return list(_operations_of(entry, 1, computations))


def _operations_of(name: str, repeats: int, computations: Mapping[str, Computation]) -> Iterator[ProfiledOperation]:
    computation = computations.get(name, {})
    for instruction in computation.values():
        if instruction.opcode in _CONTROL_FLOW:
            for role in _CALLEE_ROLES:
                for callee in instruction.called(role):
                    yield from _operations_of(callee, repeats * _trip_count(instruction), computations)
        elif instruction.opcode not in FREE_OPCODES:
            parts = list(_parts_with_flops(instruction, computation, computations))
            # A fusion is charged to the line of its heaviest part. Among equals, that is the last.
            lightest_first = [part for part, _ in sorted(parts, key=lambda pair: pair[1])]
            read_bytes = sum(computation[operand].memory_bytes() for operand in instruction.operands)
            yield ProfiledOperation(
                instruction.name,
                flops=repeats * sum(flops for _, flops in parts),
                nbytes=repeats * (instruction.memory_bytes() + read_bytes),
                probe_calls=probe_calls_around(part.attributes for part in (*reversed(lightest_first), instruction)),
            )


def _trip_count(instruction: Instruction) -> int:
    """How often a loop turns, or 1 if XLA does not know."""
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
    return int(known[1]) if known else 1


def _parts_with_flops(
    instruction: Instruction, computation: Computation, computations: Mapping[str, Computation]
) -> Iterator[tuple[Instruction, int]]:
    """The instructions inside a fusion, or else the instruction itself."""
    if instruction.opcode != "fusion":
        yield instruction, _flops(instruction, computation)
        return
    fused = computations[instruction.called("calls")[0]]
    for part in fused.values():
        yield from _parts_with_flops(part, fused, computations)


def _flops(instruction: Instruction, computation: Computation) -> int:
    opcode = instruction.opcode
    if opcode in FREE_OPCODES or opcode in _DATA_MOVEMENT:
        return 0
    if opcode == "convolution":
        return convolution_flops(instruction, computation)
    if opcode == "dot":
        listed = re.search(r"lhs_contracting_dims=\{([\d,]*)\}", instruction.attributes)
        contracted_axes = map(int, re.findall(r"\d+", listed[1] if listed else ""))
        left_sizes = computation[instruction.operands[0]].sizes
        return 2 * math.prod(instruction.sizes) * math.prod(left_sizes[axis] for axis in contracted_axes)
    if opcode.startswith("reduce"):
        return math.prod(computation[instruction.operands[0]].sizes)
    return math.prod(instruction.sizes)


def measured_seconds(call: Callable[[], Any], names: set[str]) -> tuple[dict[str, float], list[str]]:
    """The time of each named operation in a call, and notes on it.

    Operations may overlap, so the profiler's times are scaled to add up to that of a whole call.
    """
    clocks.on_host([call])  # The first call warms up.
    whole = statistics.median(clocks.on_host([call]) for _ in range(_RUNS))
    durations = _profiled_durations(call, names)
    total = sum(durations.values())
    if not total:
        return {"": whole}, ["The profiler saw no operation, so the time is not broken down."]
    return {name: whole * duration / total for name, duration in durations.items()}, []


def _profiled_durations(call: Callable[[], Any], names: set[str]) -> dict[str, float]:
    """The nanoseconds that JAX's profiler sees in each named operation over a few calls."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            clocks.on_host([call] * _RUNS)
        traces = [jax.profiler.ProfileData.from_file(str(file)) for file in Path(folder).rglob("*.xplane.pb")]

    durations: dict[str, float] = collections.defaultdict(float)
    lines = (line for trace in traces for plane in trace.planes for line in plane.lines)
    for event in (event for line in lines for event in line.events):
        name = event.name.partition(" = ")[0].lstrip("%")
        if name in names:
            durations[name] += event.duration_ns
    return durations

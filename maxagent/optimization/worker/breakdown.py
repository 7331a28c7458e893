"""Where a function's time goes on a target: measured, estimated from libtpu's output, or estimated from its jaxpr."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from maxagent.judge.protocol.result import Basis
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.libtpu import whole_model as with_libtpu
from maxagent.judge.worker.tpu import whole_model as without_libtpu
from maxagent.kernels.hardware import TpuChip
from maxagent.optimization.worker import operations
from maxagent.optimization.worker.operations import Operation
from maxagent.sandbox.child import announce


@dataclass(frozen=True)
class Breakdown:
    """`seconds` has each operation's under its name. `lowered` is JAX's own object."""

    lowered: Any
    operations: list[Operation]
    seconds: dict[str, float]
    peak_bytes: int
    notes: list[str]

    @property
    def total_seconds(self) -> float:
        return max(sum(self.seconds.values()), 1e-12)


def measured(function: Callable[..., Any], arrays: list[Any]) -> Breakdown:
    announce("compiling")
    lowered = jax.jit(function).lower(*arrays)
    compiled = lowered.compile()
    found = operations.operations_in(compiled.as_text() or "")
    announce("timing")
    names = {operation.name for operation in found}
    seconds, notes = operations.measured_seconds(functools.partial(compiled, *arrays), names)
    return Breakdown(lowered, found, seconds, _peak_bytes(compiled), notes)


def estimated(function: Callable[..., Any], arrays: list[Any], chip: TpuChip, basis: Basis, dtype: str) -> Breakdown:
    """The one estimate of a whole model: a profile shows it, and a patch is kept by it."""
    return (_compiled_by_libtpu if basis == "compiled" else _from_jaxpr)(function, arrays, chip, dtype)


def _compiled_by_libtpu(function: Callable[..., Any], arrays: list[Any], chip: TpuChip, dtype: str) -> Breakdown:
    announce("compiling")
    lowered = with_libtpu.ready_to_compile(function, arrays, chip)
    compiled = lowered.compile()
    module = compiled.as_text() or ""
    announce("timing")
    seconds, blind_spots = with_libtpu.seconds_by_instruction(module, chip, dtype)
    return Breakdown(lowered, operations.operations_in(module), seconds, _peak_bytes(compiled), _notes(blind_spots))


def _from_jaxpr(function: Callable[..., Any], arrays: list[Any], chip: TpuChip, dtype: str) -> Breakdown:
    announce("lowering")
    traced, lowered = without_libtpu.lower(function, arrays, chip)
    timeline = without_libtpu.timeline_with_kernels(traced, chip, dtype)
    found, seconds = [], {}
    for number, fusion in enumerate(timeline.operations):
        name = f"{fusion.name}.{number}"
        found.append(Operation(name, fusion.flops, fusion.nbytes, operations.calls_around(fusion.scopes)))
        seconds[name] = fusion.seconds
    held = sum(map(jaxprs.byte_count, (*traced.jaxpr.constvars, *traced.jaxpr.invars, *traced.jaxpr.outvars)))
    return Breakdown(lowered, found, seconds, int(held + timeline.peak_bytes), _notes(timeline.blind_spots))


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return int(held - memory.alias_size_in_bytes)


def _notes(blind_spots: Iterable[str]) -> list[str]:
    return [f"The time is a lower bound: {spot}." for spot in sorted(blind_spots)]

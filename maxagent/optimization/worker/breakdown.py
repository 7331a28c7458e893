"""Where a function's time goes on a target: measured, estimated from libtpu's output, or estimated from its jaxpr."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from maxagent.evidence import Basis
from maxagent.judge.worker.public import byte_count, jaxpr_estimate, libtpu_estimate
from maxagent.kernels.hardware import TpuChip
from maxagent.optimization.protocol.replies import ProfiledOperation, TimeBreakdown
from maxagent.optimization.worker.operations import measured_seconds, operations_in
from maxagent.optimization.worker.probes import probe_calls_around
from maxagent.sandbox.child import announce


class TimedProgram(NamedTuple):
    """A function as JAX lowered it for the target, and where its time goes."""

    lowered: jax.stages.Lowered
    breakdown: TimeBreakdown


def measure(function: Callable[..., Any], arrays: list[Any]) -> TimedProgram:
    """Compile and time a function on this process's device."""
    announce("compiling")
    lowered = jax.jit(function).lower(*arrays)
    compiled = lowered.compile()
    operations = operations_in(compiled.as_text() or "")
    announce("timing")
    names = {operation.name for operation in operations}
    seconds, notes = measured_seconds(functools.partial(compiled, *arrays), names)
    return TimedProgram(lowered, TimeBreakdown(operations, seconds, _peak_bytes(compiled), notes))


def estimate(function: Callable[..., Any], arrays: list[Any], chip: TpuChip, basis: Basis, dtype: str) -> TimedProgram:
    """Estimate a function's time on an absent TPU. A profile shows this estimate, and a patch is kept by the same."""
    if basis == "compiled":
        return _estimate_with_libtpu(function, arrays, chip, dtype)
    return _estimate_from_jaxpr(function, arrays, chip, dtype)


def _estimate_with_libtpu(function: Callable[..., Any], arrays: list[Any], chip: TpuChip, dtype: str) -> TimedProgram:
    announce("compiling")
    lowered = libtpu_estimate.ready_to_compile(function, arrays, chip)
    compiled = lowered.compile()
    hlo = compiled.as_text() or ""
    announce("timing")
    seconds, blind_spots = libtpu_estimate.seconds_by_instruction(hlo, chip, dtype)
    return TimedProgram(lowered, TimeBreakdown(operations_in(hlo), seconds, _peak_bytes(compiled), _notes(blind_spots)))


def _estimate_from_jaxpr(function: Callable[..., Any], arrays: list[Any], chip: TpuChip, dtype: str) -> TimedProgram:
    announce("lowering")
    traced, lowered = jaxpr_estimate.lower(function, arrays, chip)
    timeline = jaxpr_estimate.timeline_with_kernels(traced, chip, dtype)
    operations, seconds = [], {}
    for number, fusion in enumerate(timeline.operations):
        name = f"{fusion.name}.{number}"
        operations.append(ProfiledOperation(name, fusion.flops, fusion.nbytes, probe_calls_around(fusion.scopes)))
        seconds[name] = fusion.seconds
    jaxpr = traced.jaxpr
    inputs_and_outputs = sum(map(byte_count, (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)))
    peak_bytes = int(inputs_and_outputs + timeline.peak_bytes)
    return TimedProgram(lowered, TimeBreakdown(operations, seconds, peak_bytes, _notes(timeline.blind_spots)))


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return int(held - memory.alias_size_in_bytes)


def _notes(blind_spots: Iterable[str]) -> list[str]:
    return [f"The time is a lower bound: {spot}." for spot in sorted(blind_spots)]

"""Lowering a whole model for a TPU, and timing its operations from its jaxpr, to profile it or check a patch."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from maxagent.judge.cost_model.tpu.fitted import FITTED
from maxagent.judge.cost_model.tpu.fusions import TimedOperation, Timeline, longest_part
from maxagent.judge.cost_model.tpu.pipeline import kernel_seconds
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.tpu.kernel_time.summary import summarise_from_jaxpr
from maxagent.judge.worker.tpu.xla_time.timeline import timeline_of
from maxagent.kernels.hardware import TpuChip


def lower(function: Callable[..., Any], arrays: list[Any], chip: TpuChip) -> tuple[ClosedJaxpr, jax.stages.Lowered]:
    """The function's jaxpr, with the platform-dependent branches that a TPU takes, and JAX's lowered program."""

    def on_tpu(equation: JaxprEqn) -> list[JaxprEqn]:
        return [rewrites.on_platform(equation, "tpu")]

    with jaxprs.as_chip(Platform(name="tpu", chip=chip)):
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays))
        return rewrites.expanded(traced.jaxpr, on_tpu), traced.lower(lowering_platforms=("tpu",))


def timeline_with_kernels(traced: ClosedJaxpr, chip: TpuChip, dtype: str) -> Timeline:
    """The times of XLA's fusions, followed by those of the model's Pallas kernels."""
    timeline = timeline_of(traced.jaxpr, chip, FITTED)
    with jaxprs.as_chip(Platform(name="tpu", chip=chip)):
        calls = summarise(traced).kernels
    rates = TpuRates.of(chip, dtype)
    for call in calls:
        scope = timeline.kernel_scopes.get(id(call.equation), "")
        timeline.operations.append(_timed_kernel(call, scope, chip, rates))
        timeline.blind_spots |= call.walk.blind_spots
    return timeline


def _timed_kernel(call: KernelCall, scope: str, chip: TpuChip, rates: TpuRates) -> TimedOperation:
    parts = kernel_seconds(summarise_from_jaxpr(call, chip, rates, FITTED), rates, chip.cores)
    moved_bytes = call.walk.copied_bytes.sum() + sum(use.moved.sum() for use in (*call.inputs, *call.outputs))
    return TimedOperation(
        name="kernel",
        scopes=[scope],
        flops=call.repeats * float(call.walk.flops.sum()),
        nbytes=call.repeats * float(moved_bytes),
        seconds=call.repeats * sum(parts.values()),
        memory_seconds=call.repeats * parts["memory"],
        bound=longest_part(parts),
    )

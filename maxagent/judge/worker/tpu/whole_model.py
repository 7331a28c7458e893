"""Lowering a whole model for a TPU, and its time from its jaxpr: for a profile, or to check a patch."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from maxagent.judge.cost_model.tpu.fitted import FITTED
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.tpu.kernel_time.copies import with_copy_overheads
from maxagent.judge.worker.tpu.kernel_time.step_cycles import step_cycles
from maxagent.judge.worker.tpu.time_model import estimate_kernel
from maxagent.judge.worker.tpu.xla_time.timeline import Operation, Timeline, timeline_of
from maxagent.kernels.hardware import TpuChip


def lower(function: Callable[..., Any], arrays: list[Any], chip: TpuChip) -> tuple[ClosedJaxpr, Any]:
    """Its jaxpr, with the branches that a TPU takes, and JAX's lowered program."""

    def on_tpu(equation: JaxprEqn) -> list[JaxprEqn]:
        return [rewrites.on_platform(equation, "tpu")]

    with jaxprs.as_chip(Platform(name="tpu", chip=chip)):
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays))
        return rewrites.expanded(traced.jaxpr, on_tpu), traced.lower(lowering_platforms=("tpu",))


def timeline_with_kernels(traced: ClosedJaxpr, chip: TpuChip, dtype: str) -> Timeline:
    timeline = timeline_of(traced.jaxpr, chip, FITTED)
    with jaxprs.as_chip(Platform(name="tpu", chip=chip)):
        calls = summarise(traced).kernels
    pace = TpuRates.of(chip, dtype)
    for call in calls:
        own = estimate_kernel(with_copy_overheads(call, pace), step_cycles(call, chip, FITTED), pace, chip.cores)
        moved = call.walk.copied_bytes.sum() + sum(use.moved.sum() for use in (*call.inputs, *call.outputs))
        timeline.blind_spots |= call.walk.blind_spots
        timeline.operations.append(
            Operation(
                name="kernel",
                scopes=[timeline.kernel_scopes.get(id(call.equation), "")],
                flops=call.repeats * float(call.walk.flops.sum()),
                nbytes=call.repeats * float(moved),
                seconds=call.repeats * own.seconds,
                memory_seconds=call.repeats * own.parts["memory"],
                bound=max(own.parts, key=own.parts.__getitem__),
            )
        )
    return timeline

"""Helpers that trace a function for a TPU and estimate its time from the jaxpr, in the test's own process."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp

from maxagent.judge.cost_model.tpu.fitted import FITTED
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.task import Platform, Signature, Task
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.estimation import estimate_from_jaxpr
from maxagent.judge.worker.tpu.xla_time.timeline import timeline_of
from maxagent.kernels.hardware import chips

CHIPS = chips()


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def traced_for(chip, function, *inputs):
    with jaxprs.as_chip(Platform(name="tpu", chip=CHIPS[chip])):
        return jax.make_jaxpr(functools.partial(function))(*inputs)


def task_of(traced):
    """A task with the signature and the type that an estimate reads. Its other fields are empty."""
    inputs = [ArraySpec.of(aval) for aval in traced.in_avals]
    full = Signature(inputs=inputs, static_inputs={}, outputs=jaxprs.output_specs(traced))
    unused = dict.fromkeys(("flops", "traced_flops", "cpu_seconds", "least_bytes", "constant_bytes"), 0)
    return Task(
        full=full,
        dimensions={},
        flops_source="jaxpr",
        dtype=inputs[0].dtype,
        used_inputs=[],
        folder=Path(),
        drawn_inputs=[],
        **unused,
    )


def estimate(function, *inputs, chip="tpu-v6e"):
    traced = traced_for(chip, function, *inputs)
    return estimate_from_jaxpr(summarise(traced), CHIPS[chip], task_of(traced))


def timeline(function, *inputs, chip="tpu-v6e"):
    return timeline_of(traced_for(chip, function, *inputs).jaxpr, CHIPS[chip], FITTED)

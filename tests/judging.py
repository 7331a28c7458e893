"""Judges for small workloads, and kernels written on a line or two."""

import importlib.util
import textwrap

import pytest

from maxagent.judge import find_target, open_judge
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.task import Signature, Task
from maxagent.kernels.workload import Workload, load_workload

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
needs_flydsl = pytest.mark.skipif(not importlib.util.find_spec("flydsl"), reason="needs the rocm extra")
TPU_BASIS = find_target("tpu-v6e").basis  # The tests hold with libtpu and without it.

PRELUDE = """import jax, jax.numpy as jnp, numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
"""
BY_ROWS = """
def by_rows(body, x, block=64, index=lambda i: (i, 0), **options):
    rows = pl.BlockSpec((block, x.shape[1]), index)
    options = {"grid": (len(x) // block,), "in_specs": [rows], "out_specs": rows, **options}
    return pl.pallas_call(lambda a, b: b.__setitem__(..., body(a[...])), x, **options)(x)
"""


def kernel(text):
    """`text` is a file, or just the function that is its `workload`. Its first line is line 4."""
    text = textwrap.dedent(text).strip()
    return f"{PRELUDE}{text if 'workload' in text else f'workload = {text}'}\n{BY_ROWS}"


def built_in(name, target, shape=None, **options):
    """Open a judge for a built-in workload."""
    chosen = find_target(target)
    return open_judge(load_workload(name, chosen.backend, shape), chosen, **options)


def workload_source(inputs, reference):
    """A workload's file. `inputs` is an expression in which `draw(seed, *shape)` gives a normal array."""
    return f"""{kernel(reference)}
def create_inputs(dtype):
    draw = lambda seed, *shape: jax.random.normal(jax.random.key(seed), shape, dtype)
    return {inputs}
"""


def task(target, inputs, reference, **options):
    """Open a judge for the workload that `workload_source` writes."""
    return open_judge(Workload("task", workload_source(inputs, reference)), find_target(target), **options)


def task_of(*shape, grad=False):
    """A made-up task that has only its signature: one array of this shape, and with `grad` its cotangent."""
    array = ArraySpec(shape=shape, dtype="float32")
    inputs, scalars = ([array, array], {2: "1"}) if grad else ([array], {})
    return Task.model_construct(full=Signature(inputs=inputs, static_inputs=scalars, outputs=[array]), dimensions={})


def verdict_on(target, inputs, reference, candidate, **options):
    """Judge one candidate against a workload of its own. `options` go to `Judge.evaluate`."""
    with task(target, inputs, reference) as judge:
        return judge.evaluate(kernel(candidate), **options)


def assert_verdict(result, verdict, phrase=""):
    assert result.verdict == verdict and phrase in result.reason, f"{result.verdict}: {result.reason}"

"""The format in which a traced program leaves the process that imported its candidate."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import jaxpr_as_fun

from maxagent.judge.worker.jaxpr.serialisation import read_program, write_program

STEPS = [
    jax.nn.softmax,
    jax.nn.relu,
    jnp.sort,
    lambda x: x @ x.T / 8,
    lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    lambda x: x[np.array([3, 1, 1, 0])] + np.arange(4, dtype=np.float32),
    lambda x: x.at[1].add(x[0]),
    lambda x: jnp.where(x > 0, x, -jnp.inf).clip(-1),
    lambda x: jnp.fft.fft(x * 1j).real,
    lambda x: jax.lax.scan(lambda total, row: (total + row, total), x[0], x)[1],
    lambda x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    lambda x: pl.pallas_call(lambda a, b: b.__setitem__(..., a[...] + a[pl.ds(1, 1)]), x, interpret=True)(x),
]
INPUT = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


@pytest.mark.parametrize("steps", list(zip(STEPS[:6], STEPS[6:], strict=True)))
def test_a_program_reads_back_as_the_same_function_and_the_same_bytes(tmp_path, steps):
    def function(x):
        for step in steps:
            x = step(x)
        return x

    first, second = tmp_path / "first.json", tmp_path / "second.json"
    write_program(jax.make_jaxpr(function)(INPUT), first)
    write_program(jax.make_jaxpr(lambda x: function(x))(INPUT), second)
    assert first.read_bytes() == second.read_bytes()
    np.testing.assert_array_equal(jax.jit(jaxpr_as_fun(read_program(first, "cpu")))(INPUT)[0], jax.jit(function)(INPUT))


@pytest.mark.parametrize(("module", "name"), [("pathlib", "Path"), ("jax._src.core", "it.count"), ("jax", "jit")])
def test_only_jaxs_own_classes_can_be_named(tmp_path, module, name):
    (tmp_path / "0.json").write_text(json.dumps([["root"], {"root": ["class", module, name]}]))
    (tmp_path / "0.lines").write_text("[]")
    with pytest.raises(ValueError, match="JAX"):
        read_program(tmp_path / "0.json", "cpu")

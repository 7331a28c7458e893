"""Reading the sizes and the work of HLO instructions."""

import math

import jax
import jax.numpy as jnp
from hypothesis import given, settings
from hypothesis import strategies as st

from maxagent.judge.worker.analysis.hlo import convolution_flops, parse_module


def instruction(text):
    computations, entry = parse_module(f"ENTRY %main (a: f32[]) -> f32[] {{\n  ROOT %x.1 = {text}\n}}")
    return computations[entry]["x.1"]


@given(st.integers(1, 999), st.integers(1, 999), st.sampled_from([("bf16", 2), ("f32", 4), ("f8e4m3fn", 1)]))
def test_an_arrays_bytes_are_padded_to_its_tiles(rows, columns, dtype):
    name, size = dtype
    padded = 8 * math.ceil(rows / 8) * 128 * math.ceil(columns / 128) * size
    assert instruction(f"{name}[{rows},{columns}]{{1,0:T(8,128)}} copy(%a)").memory_bytes() == padded
    assert instruction(f"{name}[{columns},{rows}]{{0,1:T(8,128)}} copy(%a)").memory_bytes() == padded
    in_vmem = instruction(f"{name}[{rows},{columns}]{{1,0:T(8,128)S(1)}} copy(%a)")
    assert (in_vmem.memory_bytes(), in_vmem.memory_bytes(include_vmem=True)) == (0, padded)


@settings(max_examples=12)
@given(*[st.integers(1, 3)] * 4, st.integers(0, 3))
def test_a_convolutions_work_leaves_out_the_padding(window, stride, spread, gap, padding):
    def convolve(image, weights):
        return jax.lax.conv_general_dilated(image, weights, [stride], [(padding, 1)], [spread], [gap])

    inputs = jnp.ones((2, 3, 9)), jnp.ones((5, 3, window))
    computations, entry = parse_module(jax.jit(convolve).lower(*inputs).compiler_ir("hlo").as_hlo_module().to_string())
    *_, root = computations[entry].values()
    assert convolution_flops(root, computations[entry]) == 2 * convolve(*inputs).sum()  # Each product adds a one.

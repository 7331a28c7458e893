"""A Lindblad step in one kernel. The jump operators stay in VMEM, and so do all products of a state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_STATES = 1
UNROLL_JUMPS = False
JOIN_PARTS = False

KNOBS = {
    "BLOCK_STATES": [1, 2, 4, 8, 16],
    "UNROLL_JUMPS": [False, True],
    "JOIN_PARTS": [False, True],
}

TIME_STEP = 0.01

Complex = tuple[jax.Array, jax.Array]


def product(left: Complex, right: Complex, adjoint: bool = False) -> Complex:
    """With `adjoint`, of `left` and the adjoint of `right`."""

    def dot(first: jax.Array, second: jax.Array) -> jax.Array:
        return lax.dot_general(first, second, (((1,), (int(adjoint),)), ((), ())), preferred_element_type=jnp.float32)

    if JOIN_PARTS:  # Each part of `right` then enters the matrix unit once.
        (ac, bc), (ad, bd) = (jnp.split(dot(jnp.concatenate(left), part), 2) for part in right)
    else:
        (ac, bc), (ad, bd) = ([dot(factor, part) for factor in left] for part in right)
    return (ac + bd, bc - ad) if adjoint else (ac - bd, bc + ad)


def step_kernel(states: Any, generators: Any, jumps: Any, out: Any) -> None:
    def parts(ref: Any, index: Any) -> Complex:
        return ref[index, 0], ref[index, 1]

    @pl.loop(0, states.shape[0])
    def _state(index: jax.Array) -> None:
        state, generator = parts(states, index), parts(generators, index)

        def add_jump(number: Any, total: Complex) -> Any:
            jump = parts(jumps, number)
            real, imaginary = product(jump, state)
            return jax.tree.map(
                jnp.add, total, product((real.astype(out.dtype), imaginary.astype(out.dtype)), jump, True)
            )

        drift = jax.tree.map(jnp.add, product(generator, state), product(state, generator, True))
        for part, change in enumerate(lax.fori_loop(0, jumps.shape[0], add_jump, drift, unroll=UNROLL_JUMPS)):
            out[index, part] = (TIME_STEP * change).astype(out.dtype)


def workload(states: jax.Array, generators: jax.Array, jumps: jax.Array) -> jax.Array:
    block = min(BLOCK_STATES, len(states))
    some = pl.BlockSpec((block, *states.shape[1:]), lambda step: (step, 0, 0, 0))
    return pl.pallas_call(
        step_kernel,
        out_shape=jax.ShapeDtypeStruct(states.shape, states.dtype),
        grid=(pl.cdiv(len(states), block),),
        in_specs=[some, some, pl.BlockSpec(jumps.shape, lambda step: (0, 0, 0, 0))],
        out_specs=some,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )(states, generators, jumps)

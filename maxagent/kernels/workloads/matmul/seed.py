"""Blocked matrix multiplication with a float32 accumulator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_M = 128
BLOCK_K = 128
BLOCK_N = 128

KNOBS = {
    "BLOCK_M": [128, 256, 512, 1024, 2048, 4096],
    "BLOCK_K": [128, 256, 512, 1024, 2048, 4096],
    "BLOCK_N": [128, 256, 512, 1024, 2048, 4096],
}


def matmul_kernel(left_ref: Any, right_ref: Any, out_ref: Any, total_ref: Any, *, k: int) -> None:
    step = pl.program_id(2)

    @pl.when(step == 0)
    def _start() -> None:
        total_ref[...] = jnp.zeros_like(total_ref)

    left, right = left_ref[...], right_ref[...]
    if k % left.shape[1]:
        # The last block reaches past the arrays, and what lies there must not enter the sum.
        valid = k - step * left.shape[1]
        left = jnp.where(jax.lax.broadcasted_iota(jnp.int32, left.shape, 1) < valid, left, 0)
        right = jnp.where(jax.lax.broadcasted_iota(jnp.int32, right.shape, 0) < valid, right, 0)
    total_ref[...] += jnp.dot(left, right, preferred_element_type=jnp.float32)

    @pl.when(step == pl.num_programs(2) - 1)
    def _finish() -> None:
        out_ref[...] = total_ref[...].astype(out_ref.dtype)


def workload(left: jax.Array, right: jax.Array) -> jax.Array:
    (m, k), n = left.shape, right.shape[1]
    block_m, block_k, block_n = min(BLOCK_M, m), min(BLOCK_K, k), min(BLOCK_N, n)
    return pl.pallas_call(
        functools.partial(matmul_kernel, k=k),
        out_shape=jax.ShapeDtypeStruct((m, n), left.dtype),
        grid=(pl.cdiv(m, block_m), pl.cdiv(n, block_n), pl.cdiv(k, block_k)),
        in_specs=[
            pl.BlockSpec((block_m, block_k), lambda row, column, step: (row, step)),
            pl.BlockSpec((block_k, block_n), lambda row, column, step: (step, column)),
        ],
        out_specs=pl.BlockSpec((block_m, block_n), lambda row, column, step: (row, column)),
        scratch_shapes=[pltpu.VMEM((block_m, block_n), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(left, right)

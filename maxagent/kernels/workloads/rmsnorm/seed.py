"""Root-mean-square normalisation in one pass, a block of whole rows at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_ROWS = 16

KNOBS = {"BLOCK_ROWS": [16, 32, 64, 128, 256, 512]}

EPSILON = 1e-5


def rmsnorm_kernel(tokens_ref: Any, scale_ref: Any, out_ref: Any) -> None:
    rows = tokens_ref[...].astype(jnp.float32)
    normalised = rows * jax.lax.rsqrt(jnp.mean(rows * rows, axis=1, keepdims=True) + EPSILON)
    out_ref[...] = (normalised * scale_ref[...].astype(jnp.float32)).astype(out_ref.dtype)


def workload(tokens: jax.Array, scale: jax.Array) -> jax.Array:
    count, hidden = tokens.shape
    block = min(BLOCK_ROWS, count)
    rows = pl.BlockSpec((block, hidden), lambda row: (row, 0))
    return pl.pallas_call(
        rmsnorm_kernel,
        out_shape=jax.ShapeDtypeStruct(tokens.shape, tokens.dtype),
        grid=(pl.cdiv(count, block),),
        in_specs=[rows, pl.BlockSpec((1, hidden), lambda row: (0, 0))],
        out_specs=rows,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )(tokens, scale[None])

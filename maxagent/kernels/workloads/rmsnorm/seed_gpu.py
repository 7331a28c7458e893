"""Root-mean-square normalisation with Mosaic GPU. A warpgroup holds one row at a time in its registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

BLOCK_ROWS = 8

KNOBS = {"BLOCK_ROWS": [1, 2, 4, 8, 16, 32]}

EPSILON = 1e-5


def rmsnorm_kernel(tokens_ref: Any, scale_ref: Any, out_ref: Any) -> None:
    count, hidden = tokens_ref.shape
    first, scale = jax.lax.axis_index("rows") * BLOCK_ROWS, scale_ref[...].astype(jnp.float32)

    @pl.loop(first, jnp.minimum(first + BLOCK_ROWS, count))
    def _row(index: jax.Array) -> None:
        row = tokens_ref[index].astype(jnp.float32)
        out_ref[index] = (row * jax.lax.rsqrt((row * row).sum() / hidden + EPSILON) * scale).astype(out_ref.dtype)


def workload(tokens: jax.Array, scale: jax.Array) -> jax.Array:
    if tokens.shape[1] % 128:
        raise ValueError("a row is spread over 128 threads, so its length must be a multiple of 128")
    out, grid = jax.ShapeDtypeStruct(tokens.shape, tokens.dtype), (pl.cdiv(len(tokens), BLOCK_ROWS),)
    return plgpu.kernel(rmsnorm_kernel, out_type=out, grid=grid, grid_names=("rows",))(tokens, scale)

"""Root-mean-square normalisation for a CPU, where the time goes to writing the result.

There is no grid, because on a CPU Pallas copies a blocked input whole at every grid step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

SUM_BY_PRODUCT = True

KNOBS = {"SUM_BY_PRODUCT": [True, False]}

EPSILON = 1e-5


def rmsnorm_kernel(tokens_ref: Any, scale_ref: Any, out_ref: Any) -> None:
    rows = tokens_ref[...].astype(jnp.float32)
    squares = jnp.einsum("th,th->t", rows, rows) if SUM_BY_PRODUCT else (rows * rows).sum(axis=1)
    normalised = rows * jax.lax.rsqrt(squares[:, None] / rows.shape[1] + EPSILON)
    out_ref[...] = (normalised * scale_ref[...].astype(jnp.float32)).astype(out_ref.dtype)


def workload(tokens: jax.Array, scale: jax.Array) -> jax.Array:
    return pl.pallas_call(rmsnorm_kernel, out_shape=jax.ShapeDtypeStruct(tokens.shape, tokens.dtype))(tokens, scale)

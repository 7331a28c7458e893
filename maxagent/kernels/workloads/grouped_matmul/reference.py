"""A matmul for each group of rows. The rows are sorted by expert, and the groups cover them all."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

CONFIG = {"rows": 8192, "experts": 8, "k": 4096, "n": 14336}


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    rows, experts, k, n = CONFIG["rows"], CONFIG["experts"], CONFIG["k"], CONFIG["n"]
    rows_key, weights_key = jax.random.split(jax.random.key(0))
    # Uneven, and the same in every job, so that times can be compared.
    shares = np.random.default_rng(0).dirichlet([8.0] * experts)
    sizes = np.diff(np.round(np.cumsum(shares) * rows).astype(np.int32), prepend=np.int32(0))
    weights = jax.random.normal(weights_key, (experts, k, n), dtype) * k**-0.5
    return jax.random.normal(rows_key, (rows, k), dtype), weights, jnp.asarray(sizes)


def workload(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(rows, weights, sizes)


def get_flops() -> int:
    return 2 * CONFIG["rows"] * CONFIG["k"] * CONFIG["n"]

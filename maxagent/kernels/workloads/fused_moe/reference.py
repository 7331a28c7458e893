"""The gated feed-forward layers of several experts. The rows are sorted by expert, and the groups cover them all."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

CONFIG = {"rows": 16384, "experts": 20, "hidden": 6144, "width": 2560}


def group_sizes() -> np.ndarray:
    """Uneven, and the same in every job, so that times can be compared."""
    generator = np.random.default_rng(0)
    popularity = generator.lognormal(0, 0.35, CONFIG["experts"])
    return generator.multinomial(CONFIG["rows"], popularity / popularity.sum()).astype(np.int32)


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    experts, hidden, width = CONFIG["experts"], CONFIG["hidden"], CONFIG["width"]
    first, *keys = jax.random.split(jax.random.key(0), 4)
    shapes = (experts, hidden, width), (experts, hidden, width), (experts, width, hidden)
    weights = (jax.random.normal(key, shape, dtype) * shape[1] ** -0.5 for key, shape in zip(keys, shapes, strict=True))
    return jax.random.normal(first, (CONFIG["rows"], hidden), dtype), *weights, jnp.asarray(group_sizes())


def workload(rows: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, sizes: jax.Array) -> jax.Array:
    activations = jax.nn.silu(jax.lax.ragged_dot(rows, gate, sizes)) * jax.lax.ragged_dot(rows, up, sizes)
    return jax.lax.ragged_dot(activations, down, sizes)


def get_flops() -> int:
    """Each row meets its own expert alone."""
    return 6 * CONFIG["rows"] * CONFIG["hidden"] * CONFIG["width"]

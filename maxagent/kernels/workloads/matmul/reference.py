"""Dense matrix multiplication."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

CONFIG = {"m": 8192, "k": 8192, "n": 28672}


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, jax.Array]:
    left_key, right_key = jax.random.split(jax.random.key(0))
    m, k, n = CONFIG["m"], CONFIG["k"], CONFIG["n"]
    left, right = jax.random.normal(left_key, (m, k)), jax.random.normal(right_key, (k, n)) * k**-0.5
    return left.astype(dtype), right.astype(dtype)


def workload(left: jax.Array, right: jax.Array) -> jax.Array:
    return left @ right


def get_flops() -> int:
    return 2 * CONFIG["m"] * CONFIG["k"] * CONFIG["n"]

"""The gated feed-forward layer of Llama and its kin."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

CONFIG = {"tokens": 8192, "hidden": 4096, "width": 14336}


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    tokens, hidden, width = CONFIG["tokens"], CONFIG["hidden"], CONFIG["width"]
    first, *keys = jax.random.split(jax.random.key(0), 4)
    shapes = (hidden, width), (hidden, width), (width, hidden)
    weights = (jax.random.normal(key, shape, dtype) * shape[0] ** -0.5 for key, shape in zip(keys, shapes, strict=True))
    return jax.random.normal(first, (tokens, hidden), dtype), *weights


def workload(tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(tokens @ gate) * (tokens @ up)) @ down


def get_flops() -> int:
    return 6 * CONFIG["tokens"] * CONFIG["hidden"] * CONFIG["width"]

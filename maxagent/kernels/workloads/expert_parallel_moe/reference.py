"""Each token passes through the gated feed-forward layers of the experts that it chose, and their results are mixed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

CONFIG = {"tokens": 16384, "experts": 160, "hidden": 6144, "width": 2560}


def routing(chosen: int = 8, devices: int = 8) -> np.ndarray:
    """The same in every job. Experts are unevenly popular, but placed so that devices are about equally busy."""
    if CONFIG["experts"] % devices or CONFIG["tokens"] % devices:
        raise ValueError(f"tokens and experts must be multiples of {devices}")
    generator = np.random.default_rng(0)
    popularity = generator.lognormal(0, 0.35, (devices, CONFIG["experts"] // devices))
    logits = np.log(popularity / popularity.sum(axis=1, keepdims=True)).reshape(-1)
    noise = generator.gumbel(size=(CONFIG["tokens"], CONFIG["experts"]))
    return np.argsort(-logits - noise)[:, :chosen].astype(np.int32)


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    experts, hidden, width, choices = CONFIG["experts"], CONFIG["hidden"], CONFIG["width"], routing()
    first, second, *keys = jax.random.split(jax.random.key(0), 5)
    shapes = (experts, hidden, width), (experts, hidden, width), (experts, width, hidden)
    weights = (jax.random.normal(key, shape, dtype) * shape[1] ** -0.5 for key, shape in zip(keys, shapes, strict=True))
    scores = jax.nn.softmax(jax.random.normal(second, choices.shape, dtype))
    return jax.random.normal(first, (len(choices), hidden), dtype), *weights, jnp.asarray(choices), scores


def workload(
    tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, choices: jax.Array, scores: jax.Array
) -> jax.Array:
    order, sizes = jnp.argsort(choices.reshape(-1)), jnp.bincount(choices.reshape(-1), length=len(gate))
    rows = tokens[order // choices.shape[1]]
    activations = jax.nn.silu(jax.lax.ragged_dot(rows, gate, sizes)) * jax.lax.ragged_dot(rows, up, sizes)
    results = jax.lax.ragged_dot(activations, down, sizes)[jnp.argsort(order).reshape(choices.shape)]
    return (results * scores[..., None]).sum(axis=1)


def get_flops() -> int:
    return 6 * routing().size * CONFIG["hidden"] * CONFIG["width"]

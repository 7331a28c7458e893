"""The log-probability that a language model gives to each of some tokens."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

CONFIG = {"tokens": 8192, "hidden": 4096, "vocabulary": 128256}


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    tokens, hidden, vocabulary = CONFIG["tokens"], CONFIG["hidden"], CONFIG["vocabulary"]
    states_key, weights_key, labels_key = jax.random.split(jax.random.key(0), 3)
    return (
        jax.random.normal(states_key, (tokens, hidden), dtype),
        jax.random.normal(weights_key, (hidden, vocabulary), dtype) * (2 * hidden**-0.5),
        jax.random.randint(labels_key, (tokens,), 0, vocabulary),
    )


def workload(states: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.dot(states, weights, preferred_element_type=jnp.promote_types(states.dtype, jnp.float32))
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]


def get_flops() -> int:
    return 2 * CONFIG["tokens"] * CONFIG["hidden"] * CONFIG["vocabulary"]

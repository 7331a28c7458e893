"""Log-probabilities for a CPU, forward and backward, over blocks of the vocabulary whose logits stay in cache.

There is no grid, because on a CPU Pallas copies a blocked input whole at every grid step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

BLOCK_VOCABULARY = 1024

KNOBS = {"BLOCK_VOCABULARY": [256, 512, 1024, 2048, 4096]}


def over_blocks(step: Callable[[Any, jax.Array, Any], Any], weights: jax.Array, carry: Any) -> Any:
    """Pass `carry` through `step` for each block of columns, which gets that block and its first column's number."""
    vocabulary = weights.shape[1]
    size = min(BLOCK_VOCABULARY, vocabulary)

    def whole_block(number: jax.Array, carry: Any) -> Any:
        return step(carry, jax.lax.dynamic_slice_in_dim(weights, number * size, size, axis=1), number * size)

    carry = jax.lax.fori_loop(0, vocabulary // size, whole_block, carry)
    if rest := vocabulary % size:
        carry = step(carry, weights[:, -rest:], vocabulary - rest)
    return carry


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def forward_kernel(states_ref: Any, weights_ref: Any, labels_ref: Any, out_ref: Any, normaliser_ref: Any) -> None:
    states, labels = states_ref[...], labels_ref[...]

    def step(carry: tuple[jax.Array, ...], block: jax.Array, first: Any) -> tuple[jax.Array, ...]:
        peak, total, chosen = carry
        logits = dot(states, block)
        new_peak = jnp.maximum(peak, logits.max(axis=1))
        total = total * jnp.exp(peak - new_peak) + jnp.exp(logits - new_peak[:, None]).sum(axis=1)
        # The last block that starts at or before a label holds it.
        picked = jnp.take_along_axis(logits, (labels - first)[:, None], axis=1, mode="clip")[:, 0]
        return new_peak, total, jnp.where(labels >= first, picked, chosen)

    zeros = jnp.zeros(len(states), jnp.float32)
    peak, total, chosen = over_blocks(step, weights_ref[...], (zeros - jnp.inf, zeros, zeros))
    out_ref[...] = (chosen - peak) - jnp.log(total)
    normaliser_ref[...] = jnp.stack([peak, total])


def backward_kernel(*refs: Any) -> None:
    *input_refs, to_states_ref, to_weights_ref = refs
    states, weights, labels, (peak, total), cotangent = (ref[...] for ref in input_refs)

    def step(carry: tuple[jax.Array, ...], block: jax.Array, first: Any) -> tuple[jax.Array, ...]:
        to_states, to_weights = carry
        probabilities = jnp.exp(dot(states, block) - peak[:, None]) / total[:, None]
        is_label = (labels - first)[:, None] == jnp.arange(block.shape[1])
        to_logits = ((is_label - probabilities) * cotangent[:, None]).astype(states.dtype)
        to_block = dot(states.T, to_logits).astype(weights.dtype)
        return to_states + dot(to_logits, block.T), jax.lax.dynamic_update_slice_in_dim(to_weights, to_block, first, 1)

    to_states, to_weights = over_blocks(step, weights, (jnp.zeros(states.shape, jnp.float32), jnp.zeros_like(weights)))
    to_states_ref[...] = to_states.astype(states.dtype)
    to_weights_ref[...] = to_weights


def as_indices(labels: jax.Array, vocabulary: int) -> tuple[jax.Array, jax.Array]:
    """The labels' columns, and which exist. As in the reference, a negative label counts from the end."""
    return jnp.where(labels < 0, labels + vocabulary, labels), (-vocabulary <= labels) & (labels < vocabulary)


def forward(states: jax.Array, weights: jax.Array, labels: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    labels, exists = as_indices(labels, weights.shape[1])
    out_shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (labels.shape, (2, len(labels)))]
    out, normaliser = pl.pallas_call(forward_kernel, out_shape=out_shapes)(states, weights, labels)
    return jnp.where(exists, out, jnp.nan), (states, weights, labels, normaliser, exists)


def backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[Any, ...]:
    out_shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in saved[:2]]
    return *pl.pallas_call(backward_kernel, out_shape=out_shapes)(*saved[:-1], jnp.where(saved[-1], cotangent, 0)), None


@jax.custom_vjp
def workload(states: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
    return forward(states, weights, labels)[0]


workload.defvjp(forward, backward)

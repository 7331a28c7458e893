"""Log-probabilities without the logits: forward and backward compute them a block at a time, and never store them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_TOKENS = 512
BLOCK_WORDS = 256

KNOBS = {
    "BLOCK_TOKENS": [256, 512, 1024, 2048],
    "BLOCK_WORDS": [256, 512, 768, 1024],
}

VMEM_LIMIT_BYTES = 60 * 2**20


def dot(left: jax.Array, right: jax.Array, left_axis: int = 1, right_axis: int = 0) -> jax.Array:
    return lax.dot_general(left, right, (((left_axis,), (right_axis,)), ((), ())), preferred_element_type=jnp.float32)


def logits_of(states: Any, weights: Any, labels: Any, block: Any, vocabulary: int) -> tuple[jax.Array, jax.Array]:
    """One block of them, and where the labels are in it."""
    logits = dot(states[...], weights[...])
    words = block * logits.shape[1] + lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    return jnp.where(words < vocabulary, logits, -jnp.inf) if vocabulary % logits.shape[1] else logits, words == labels[
        ...
    ]


def forward_kernel(
    states: Any, weights: Any, labels: Any, chosen: Any, peak: Any, total: Any, *, vocabulary: int
) -> None:
    @pl.when(pl.program_id(1) == 0)
    def _start() -> None:
        peak[...] = jnp.full_like(peak, jnp.finfo(jnp.float32).min)
        chosen[...] = total[...] = jnp.zeros_like(total)

    logits, is_label = logits_of(states, weights, labels, pl.program_id(1), vocabulary)
    new_peak = jnp.maximum(peak[...], logits.max(axis=1, keepdims=True))
    total[...] = total[...] * jnp.exp(peak[...] - new_peak) + jnp.exp(logits - new_peak).sum(axis=1, keepdims=True)
    chosen[...] += jnp.where(is_label, logits, 0).sum(axis=1, keepdims=True)
    peak[...] = new_peak


def backward_kernel(
    states: Any,
    weights: Any,
    labels: Any,
    normaliser: Any,
    cotangent: Any,
    out: Any,
    total: Any,
    *,
    vocabulary: int,
    of_states: bool,
) -> None:
    logits, is_label = logits_of(states, weights, labels, pl.program_id(int(of_states)), vocabulary)
    slopes = (cotangent[...] * (jnp.where(is_label, 1.0, 0.0) - jnp.exp(logits - normaliser[...]))).astype(states.dtype)
    part = dot(slopes, weights[...], 1, 1) if of_states else dot(states[...], slopes, 0, 0)
    total[...] = part + jnp.where(pl.program_id(1) == 0, 0.0, total[...])

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def _finish() -> None:
        out[...] = total[...].astype(out.dtype)


class Blocking:
    """The grid's second axis is summed over: the words, or else the tokens."""

    def __init__(self, states: jax.Array, weights: jax.Array, over_words: bool) -> None:
        (tokens, hidden), self.vocabulary = states.shape, weights.shape[1]
        self.block = min(BLOCK_TOKENS, tokens), min(BLOCK_WORDS, self.vocabulary)
        self.order: slice = slice(None, None, 1 if over_words else -1)
        self.grid = [pl.cdiv(tokens, self.block[0]), pl.cdiv(self.vocabulary, self.block[1])]
        self.states = pl.BlockSpec((self.block[0], hidden), lambda *step: (step[self.order][0], 0))
        self.weights = pl.BlockSpec((hidden, self.block[1]), lambda *step: (0, step[self.order][1]))
        self.per_token = pl.BlockSpec((self.block[0], 1), lambda *step: (step[self.order][0], 0))

    def call(
        self, kernel: Callable[..., None], states: jax.Array, weights: jax.Array, *per_token: jax.Array, **options: Any
    ) -> Any:
        """Padded tokens have a cotangent of zero, and padded words a logit of minus infinity."""
        spare_tokens, spare_words = -len(states) % self.block[0], -self.vocabulary % self.block[1]
        by_token = [states, *(vector[:, None] for vector in per_token)]
        states, *columns = (jnp.pad(rows, ((0, spare_tokens), (0, 0))) if spare_tokens else rows for rows in by_token)
        return pl.pallas_call(
            functools.partial(kernel, vocabulary=self.vocabulary),
            grid=tuple(self.grid[self.order]),
            in_specs=[self.states, self.weights, *[self.per_token] * len(columns)],
            compiler_params=pltpu.CompilerParams(("parallel", "arbitrary"), vmem_limit_bytes=VMEM_LIMIT_BYTES),
            **options,
        )(states, jnp.pad(weights, ((0, 0), (0, spare_words))) if spare_words else weights, *columns)


def as_indices(labels: jax.Array, vocabulary: int) -> tuple[jax.Array, jax.Array]:
    """The labels' columns, and which exist. As in the reference, a negative label counts from the end."""
    return jnp.where(labels < 0, labels + vocabulary, labels), (-vocabulary <= labels) & (labels < vocabulary)


def forward(states: jax.Array, weights: jax.Array, labels: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    labels, exists = as_indices(labels, weights.shape[1])
    blocking, column = Blocking(states, weights, over_words=True), jax.ShapeDtypeStruct((len(states), 1), jnp.float32)
    outputs = blocking.call(
        forward_kernel, states, weights, labels, out_shape=[column] * 3, out_specs=[blocking.per_token] * 3
    )
    chosen, peak, total = (column[:, 0] for column in outputs)
    out = jnp.where(exists, chosen - peak - jnp.log(total), jnp.nan)
    return out, (states, weights, labels, peak + jnp.log(total), exists)


def backward(kept: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[Any, ...]:
    def gradient(array: jax.Array, of_states: bool) -> Any:
        blocking = Blocking(kept[0], kept[1], over_words=of_states)
        spec: Any = blocking.states if of_states else blocking.weights
        return blocking.call(
            functools.partial(backward_kernel, of_states=of_states),
            *kept[:-1],
            jnp.where(kept[-1], cotangent, 0),
            out_shape=jax.ShapeDtypeStruct(array.shape, array.dtype),
            out_specs=spec,
            scratch_shapes=[pltpu.VMEM(spec.block_shape, jnp.float32)],
        )

    return gradient(kept[0], of_states=True), gradient(kept[1], of_states=False), None


@jax.custom_vjp
def workload(states: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
    return forward(states, weights, labels)[0]


workload.defvjp(forward, backward)

"""Giving the migrated code the random numbers that PyTorch's side got."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import io_callback

from maxagent.migration.worker.shared.draws import Distribution, TrialDraws

# A compiled program outlives its trial, so its callbacks ask for the draws that are in use when it runs.
_in_use = TrialDraws()


class UnsharedDraw(Exception):
    """A function draws from the distribution of this name, which PyTorch makes from other numbers."""


@contextlib.contextmanager
def shared_draws(draws: TrialDraws | None = None) -> Iterator[None]:
    """Inside, NNX's streams and JAX's categorical draws take their numbers from `draws`."""
    global _in_use
    _in_use = draws or TrialDraws()
    methods: Any = {name: _as_method(sampler, getattr(nnx.Rngs, name)) for name, sampler in _SAMPLERS.items()}
    if _in_use.of_function:
        methods["truncated_normal"] = _as_method(_truncated_normal, nnx.Rngs.truncated_normal)
    with mock.patch.multiple(nnx.Rngs, **methods), mock.patch.object(jax.random, "categorical", _categorical):
        yield
        jax.effects_barrier()


def _as_method(sampler: Callable[..., jax.Array], original: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def method(rngs: nnx.Rngs, *args: Any, **kwargs: Any) -> jax.Array:
        if _in_use.is_initialising(nnx.Module):
            return original(rngs, *args, **kwargs)
        return sampler(rngs(), *args, **kwargs)  # A key is still taken, so that a stream which jit misses is an error.

    return method


def _draw(distribution: Distribution, key: Any, shape: Any = (), dtype: Any = None) -> jax.Array:
    sizes = tuple(np.atleast_1d(shape).astype(int).tolist())
    if _in_use.counts and isinstance(key, jax.core.Tracer):  # Each run of the program needs new numbers.
        result_type = jax.ShapeDtypeStruct(sizes, np.float32)
        return jnp.asarray(io_callback(lambda: _in_use.draw(distribution, sizes), result_type, ordered=True), dtype)
    return jnp.asarray(_in_use.draw(distribution, sizes), dtype)


def _uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0, maxval: Any = 1) -> jax.Array:
    return jnp.asarray(minval + (maxval - minval) * _draw("uniform", key, shape), dtype)


def _truncated_normal(key: Any, *args: Any, **kwargs: Any) -> jax.Array:
    raise UnsharedDraw("truncated normal")


def _bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> jax.Array:
    return _draw("uniform", key, jnp.shape(p) if shape is None else shape) < p


def _randint(key: Any, shape: Any, low: int, high: int) -> jax.Array:
    return low + (_draw("uniform", key, shape) * (high - low)).astype(int)


def _permutation(key: Any, count: int) -> jax.Array:
    return _draw("uniform", key, count).argsort()


def _gumbel(key: Any, shape: Any = (), dtype: Any = None) -> jax.Array:
    return jnp.asarray(-jnp.log(_draw("exponential", key, shape)), dtype)


def _categorical(key: Any, logits: Any, axis: int = -1, shape: Any = None) -> jax.Array:
    """The noise is laid out as on PyTorch's side: by sample, then by row of the logits, then by category."""
    logits = jnp.moveaxis(logits, axis, -1).astype(jnp.float32)
    *batch, categories = logits.shape
    shape = tuple(batch if shape is None else shape)
    batch = [1] * (len(shape) - len(batch)) + batch
    sample_axes = [index for index, size in enumerate(shape) if batch[index] != size]
    order = [*sample_axes, *(index for index in range(len(shape)) if index not in sample_axes)]

    rows = logits.reshape(-1, categories)
    is_traced = isinstance(rows, jax.core.Tracer)
    if _in_use.counts and is_traced:
        jax.debug.callback(_note_logits, rows, ordered=True)
    elif _in_use.counts:
        _note_logits(rows)
    samples = math.prod(shape[index] for index in sample_axes)
    chosen = (rows + _gumbel(rows if is_traced else key, (samples, *rows.shape))).argmax(-1)
    return chosen.reshape([shape[index] for index in order]).transpose(np.argsort(order).tolist())


def _note_logits(rows: Any) -> None:
    logits = np.asarray(rows)
    _in_use.note_weights(np.exp(logits - logits.max(-1, keepdims=True)))


_SAMPLERS: dict[str, Callable[..., jax.Array]] = {
    "normal": functools.partial(_draw, "normal"),
    "uniform": _uniform,
    "exponential": functools.partial(_draw, "exponential"),
    "bernoulli": _bernoulli,
    "randint": _randint,
    "permutation": _permutation,
    "gumbel": _gumbel,
    "categorical": _categorical,
}

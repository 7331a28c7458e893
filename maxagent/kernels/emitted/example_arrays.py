"""Drawing example arrays. A workload that is written for a function gets those of these that it uses.

Integers that may steer a kernel come from NumPy. They are then the same in every job, so that times can be compared.
"""
# mypy: allow-untyped-defs, allow-untyped-calls

import jax
import jax.numpy as jnp
import numpy as np


def _normal(seed, shape, dtype, mean=0.0, std=1.0):
    return (mean + std * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def _uniform(seed, shape, dtype, min, max):
    return jax.random.uniform(jax.random.key(seed), shape, minval=min, maxval=max).astype(dtype)


def _mask(seed, shape, dtype, share=0.5):
    return jax.random.bernoulli(jax.random.key(seed), share, shape).astype(dtype)


def _whole_range(seed, shape, dtype):
    limits = jnp.iinfo(dtype)
    return jax.random.randint(jax.random.key(seed), shape, int(limits.min), int(limits.max) + 1).astype(dtype)


def _given(seed, shape, dtype, values):
    return np.broadcast_to(np.asarray(values, dtype), shape)


def _integers(seed, shape, dtype, max, min=0, sorted=False, distinct=False):
    limits, count = jnp.iinfo(dtype), int(np.prod(shape))
    if not int(limits.min) <= min <= max <= int(limits.max) or (distinct and count > max - min + 1):
        raise ValueError(f"{np.dtype(dtype)}{list(shape)} cannot hold such values, from min={min} to max={max}")
    values = min + np.random.default_rng(seed).choice(max - min + 1, shape, replace=not distinct)
    return (np.sort(values) if sorted else np.asarray(values)).astype(dtype)


def _offsets(seed, shape, dtype, offsets):
    """The bounds of uneven groups along the last axis, from 0 to `offsets`."""
    if not shape or shape[-1] < 2 or not 0 <= offsets <= int(jnp.iinfo(dtype).max):
        raise ValueError(f"{np.dtype(dtype)}{list(shape)} cannot hold the bounds of groups that add up to {offsets}")
    shares = np.random.default_rng(seed).dirichlet([8.0] * (shape[-1] - 1), shape[:-1])
    return np.insert(np.round(np.cumsum(shares, -1) * offsets), 0, 0, -1).astype(dtype)


def _groups(seed, shape, dtype, sum):
    return np.diff(_offsets(seed, (*shape[:-1], shape[-1] + 1), dtype, sum))

"""Loads through a reshaped or bitcast reference, which Mosaic compiles and JAX's TPU interpreter cannot follow."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import ClosedJaxpr, JaxprEqn

from maxagent.judge.worker.jaxpr import rewrites


def with_plain_loads(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Replace each load through a view by a load of all that it views, followed by the same view of the value."""
    return rewrites.expanded(traced, _as_plain_load)


def _as_plain_load(equation: JaxprEqn) -> list[JaxprEqn]:
    if equation.primitive.name != "get":
        return [equation]
    tree = equation.params["tree"]
    avals = [operand.aval for operand in equation.invars]
    views = [position for position, transform in enumerate(tree.unflatten(avals[1:])) if not _is_indexer(transform)]
    if not views:
        return [equation]
    first_view = views[0]

    def load(ref: Any, *leaves: Any) -> Any:
        transforms = tree.unflatten(leaves)
        for indexer in transforms[:first_view]:
            ref = ref.at[indexer.indices]
        value = ref[...]
        for transform in transforms[first_view:]:
            value = _transformed(value, transform)
        return value

    return [rewrites.as_call(equation, jax.make_jaxpr(load)(*avals), equation.invars)]


def _is_indexer(transform: Any) -> bool:
    return hasattr(transform, "indices")


def _transformed(value: jax.Array, transform: Any) -> jax.Array:
    """Apply a reference's indexer, reshape or bitcast to a value."""
    if _is_indexer(transform):
        return _indexed(value, transform.indices)
    if hasattr(transform, "shape"):
        return value.reshape(transform.shape)
    return pltpu.bitcast(value, transform.dtype)


def _indexed(value: jax.Array, indices: tuple[Any, ...]) -> jax.Array:
    """Index a value as Pallas indexes a reference. What lies out of bounds reads as NaN."""
    for axis, index in reversed(list(enumerate(indices))):
        positions = index.start + index.stride * jnp.arange(index.size) if isinstance(index, pl.Slice) else index
        value = jnp.take(value, positions, axis, mode="fill")
    return value

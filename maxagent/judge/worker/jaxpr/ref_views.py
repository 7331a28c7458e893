"""Loads through a reshaped or bitcast reference, which Mosaic compiles and JAX's TPU interpreter cannot follow."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import ClosedJaxpr, JaxprEqn

from maxagent.judge.worker.jaxpr import rewrites


def with_plain_loads(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Such a load reads all that it views, and the rest is done to the value."""
    return rewrites.expanded(traced, _as_plain_load)


def _as_plain_load(equation: JaxprEqn) -> list[JaxprEqn]:
    if equation.primitive.name != "get":
        return [equation]
    tree, avals = equation.params["tree"], [one.aval for one in equation.invars]
    views = [place for place, one in enumerate(tree.unflatten(avals[1:])) if not hasattr(one, "indices")]
    if not views:
        return [equation]

    def load(ref: Any, *leaves: Any) -> Any:
        transforms = tree.unflatten(leaves)
        for indexer in transforms[: views[0]]:
            ref = ref.at[indexer.indices]
        value = ref[...]
        for one in transforms[views[0] :]:
            if hasattr(one, "indices"):
                value = _indexed(value, one.indices)
            else:
                value = value.reshape(one.shape) if hasattr(one, "shape") else pltpu.bitcast(value, one.dtype)
        return value

    return [rewrites.as_call(equation, jax.make_jaxpr(load)(*avals), equation.invars)]


def _indexed(value: jax.Array, indices: tuple[Any, ...]) -> jax.Array:
    """What lies out of bounds reads as NaN."""
    for axis, part in reversed(list(enumerate(indices))):
        places = part.start + part.stride * jnp.arange(part.size) if isinstance(part, pl.Slice) else part
        value = jnp.take(value, places, axis, mode="fill")
    return value

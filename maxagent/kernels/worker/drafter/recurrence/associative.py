"""Tracing `lax.associative_scan` as a loop. Its own trace is a tree of slices, whose depth follows the length."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn


def interleaves(equation: JaxprEqn) -> bool:
    """Whether it puts a gap after each element along one axis, as every associative scan does to merge its halves."""
    if equation.primitive.name != "pad":
        return False
    return [gap for _, _, gap in equation.params["padding_config"] if gap] == [1]


@contextlib.contextmanager
def associative_scans_as_loops() -> Iterator[None]:
    """Within this, `lax.associative_scan` combines its elements in order, which for an associative `fn` is the same."""
    original = lax.associative_scan
    lax.associative_scan = _scan_in_order
    jax.clear_caches()  # A jitted function would keep the trace that it has.
    try:
        yield
    finally:
        lax.associative_scan = original
        jax.clear_caches()


def _scan_in_order(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    axis %= jnp.ndim(jax.tree.leaves(elems)[0])
    # `fn` may count on the scanned axis, so each element keeps it, with a length of 1.
    items = jax.tree.map(lambda array: jnp.expand_dims(jnp.moveaxis(array, axis, 0), axis + 1), elems)
    length = len(jax.tree.leaves(items)[0])
    is_first = jnp.arange(length) == (length - 1 if reverse else 0)

    def step(total: Any, inputs: tuple[Any, jax.Array]) -> tuple[Any, Any]:
        item, starts = inputs  # No identity of `fn` is known, so the first element replaces the total.
        total = jax.tree.map(lambda own, joined: jnp.where(starts, own, joined), item, fn(total, item))
        return total, total

    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape[1:], array.dtype), items)
    _, totals = lax.scan(step, zeros, (items, is_first), reverse=reverse)
    return jax.tree.map(lambda array: jnp.moveaxis(array.squeeze(axis + 1), 0, axis), totals)

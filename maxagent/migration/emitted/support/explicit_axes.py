"""Calling a model on a mesh with Explicit axes, although its code does not say how each result is split."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


@functools.cache
def _mixed(mixin: Any, cls: Any) -> type:
    @functools.wraps(cls.__call__)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return mixin._around(module, cls.__call__, args, kwargs)

    return type(cls.__name__, (cls, mixin), {"__call__": call, "__module__": cls.__module__})


def _mix_in(mixin: type, module: Any) -> None:
    """Give one module a class of the same name, whose calls go through the method `_around` of `mixin`."""
    if callable(module) and not isinstance(module, mixin):
        object.__setattr__(module, "__class__", _mixed(mixin, module.__class__))


def _allow_explicit_axes(model: Any) -> None:
    for _, node in list(nnx.iter_graph(model)):
        if isinstance(node, nnx.Module):
            _mix_in(_AutoAxesInside, node)


def _arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _gathered(array: Any) -> jax.Array:
    """The array, no longer split over any Explicit axis."""
    sharding = jax.typeof(array := jnp.asarray(array)).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


class _AutoAxesInside:
    """Runs a module's call with Auto axes, on which the compiler lays out the activations."""

    def _around(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_inner_call = jax.sharding.get_abstract_mesh().are_all_axes_auto
        arrays = [] if is_inner_call else _arrays((nnx.state(self), args, kwargs))
        placed = next((array for array in arrays if jax.typeof(array).sharding.mesh.explicit_axes), None)
        if placed is None:
            return call(self, *args, **kwargs)
        # Outside jit, an array that the call makes must know its devices.
        is_traced = isinstance(placed, jax.core.Tracer) or isinstance(jnp.zeros(()), jax.core.Tracer)
        with contextlib.nullcontext() if is_traced else jax.set_mesh(placed.sharding.mesh):  # type: ignore[attr-defined]
            return _call_with_auto_axes(jax.typeof(placed).sharding.mesh, call, self, args, kwargs)


def _call_with_auto_axes(
    mesh: Any, call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A result that is as long as the first input is split as that is. Others are whole on each device."""
    batch = next((array for array in _arrays((args, kwargs)) if array.ndim), None)
    given = nnx.state(module), args, kwargs

    def inside(leaf: Any) -> Any:
        return jax.sharding.reshard(leaf, jax.P()) if isinstance(leaf, jax.Array) else leaf

    def outside(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        if id(leaf) in originals:
            return originals[id(leaf)]
        spec = jax.typeof(batch).sharding.spec[:1] if batch is not None and leaf.shape[:1] == batch.shape[:1] else ()
        return jax.sharding.reshard(leaf, jax.NamedSharding(mesh, jax.P(*spec)))

    auto_mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto_mesh):
        state, own_args, own_kwargs = jax.tree.map(inside, given)
        converted = _arrays((state, own_args, own_kwargs))  # They are kept, so that no other array gets their ids.
        originals = dict(zip(map(id, converted), _arrays(given), strict=True))
        copy = nnx.merge(nnx.graphdef(module), state)
        result = call(copy, *own_args, **own_kwargs)
    with jax.sharding.use_abstract_mesh(mesh):
        changed = nnx.state(copy, lambda _, leaf: any(id(array) not in originals for array in _arrays(leaf)))
        nnx.update(module, jax.tree.map(outside, changed))
        for before, after in zip((*args, *kwargs.values()), (*own_args, *map(own_kwargs.get, kwargs)), strict=True):
            if before is not after and not isinstance(before, jax.Array) and hasattr(before, "__dict__"):
                vars(before).update(vars(jax.tree.map(outside, after)))  # The call may have filled a cache.
        return jax.tree.map(outside, result)

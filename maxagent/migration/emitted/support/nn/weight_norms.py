"""Weights that are computed from other variables each time they are read."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.distances import norm, normalize


@functools.cache
def _with_computed(layer_type: type, name: str, compute: Callable[..., jax.Array], *options: Any) -> type:
    """A subclass of `layer_type`, with the same name, whose attribute `name` is computed when it is read."""

    def write(layer: Module, value: Any) -> None:
        """As in PyTorch, initialising the weight reaches a spectral norm's original, and is lost on a weight norm."""
        if hasattr(layer, f"{name}_orig"):
            getattr(layer, f"{name}_orig")[...] = value[...]

    computed = property(lambda layer: compute(layer, name, *options), write)
    return type(layer_type.__name__, (layer_type,), {name: computed})


def _norm_except(weight: jax.Array, dim: int | None) -> jax.Array:
    if dim in (None, -1):
        return norm(weight)
    return norm(weight, 2, tuple(axis for axis in range(weight.ndim) if axis != dim), keepdim=True)


def _length_times_direction(layer: Module, name: str, dim: int | None) -> jax.Array:
    direction = getattr(layer, f"{name}_v")[...]
    return getattr(layer, f"{name}_g")[...] * direction / _norm_except(direction, dim)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Make the module learn the weight `name` as a length, `{name}_g`, and a direction, `{name}_v`."""
    weight = getattr(module, name)[...]
    delattr(module, name)
    setattr(module, f"{name}_g", nnx.Param(_norm_except(weight, dim)))
    setattr(module, f"{name}_v", nnx.Param(weight))
    module.__class__ = _with_computed(type(module), name, _length_times_direction, dim)
    return module


def _over_spectral_norm(layer: Module, name: str, iterations: int, eps: float, dim: int) -> jax.Array:
    weight, left, right = (getattr(layer, f"{name}_{part}") for part in ("orig", "u", "v"))
    matrix = jax.numpy.moveaxis(weight[...], dim, 0).reshape(len(left), -1)
    for _ in range(iterations if layer.training else 0):
        right[...] = jax.lax.stop_gradient(normalize(matrix.T @ left[...], dim=0, eps=eps))
        left[...] = jax.lax.stop_gradient(normalize(matrix @ right[...], dim=0, eps=eps))
    return weight[...] / (left[...] @ matrix @ right[...])


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    *,
    rngs: nnx.Rngs | None = None,
) -> Module:
    """Make the module divide the weight `name` by its largest singular value, found by power iteration."""
    rngs, weight = make_rngs(rngs), getattr(module, name)
    dim = int(getattr(module, "transposed", False)) if dim is None else dim
    delattr(module, name)
    setattr(module, f"{name}_orig", weight)
    for part, size in (("u", weight.shape[dim]), ("v", weight.size // weight.shape[dim])):
        module.register_buffer(f"{name}_{part}", normalize(rngs.normal((size,)).astype(weight.dtype), dim=0, eps=eps))
    module.__class__ = _with_computed(type(module), name, _over_spectral_norm, n_power_iterations, eps, dim)
    return module

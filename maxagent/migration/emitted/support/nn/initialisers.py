"""Initialisers at PyTorch's scales. Each fills a variable in place; given a plain array, it returns a new one."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import make_rngs
from maxagent.migration.emitted.support.ops.choices import _chosen


def assign(tensor: Any, value: Any) -> Any:
    """`value` in the shape and dtype of `tensor`, and stored there if that is a variable."""
    filled = jnp.broadcast_to(jnp.asarray(value, tensor.dtype), tensor.shape)
    if not isinstance(tensor, nnx.Variable):
        return filled
    tensor.set_value(filled)
    return tensor


def fans(tensor: Any) -> tuple[int, int]:
    """The fan-in and fan-out of a weight of `[out, in, *kernel]`."""
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor by which an initialiser's scale makes up for this nonlinearity."""
    if nonlinearity.startswith("conv"):
        return 1
    slope = param if nonlinearity == "leaky_relu" and param is not None else 0.01
    gains = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
    return _chosen("nonlinearity", nonlinearity, gains | {"leaky_relu": math.sqrt(2 / (1 + slope**2))})


def init_constant(tensor: Any, val: Any) -> Any:
    return assign(tensor, val)


def init_zeros(tensor: Any) -> Any:
    return assign(tensor, 0)


def init_ones(tensor: Any) -> Any:
    return assign(tensor, 1)


def init_eye(tensor: Any) -> Any:
    return assign(tensor, jnp.eye(*tensor.shape))


def init_dirac(tensor: Any, groups: int = 1) -> Any:
    """Fill a kernel `[out, in, *kernel]` so that its convolution passes the channels through."""
    outputs, inputs, *kernel = tensor.shape
    channels = jnp.tile(jnp.eye(outputs // groups, inputs), (groups, 1))
    return assign(tensor, jnp.zeros(tensor.shape).at[(..., *(size // 2 for size in kernel))].set(channels))


def _drawn(draw: Any, shape: tuple[int, ...], shift: float, scale: float) -> jax.Array:
    """`shift + scale * draw(shape)`. Shapes share a few sizes of draw, since each size takes long to compile."""
    size = math.prod(shape)
    power_of_four = 4 ** ((size.bit_length() + 1) // 2)
    flat = draw((size if size > 2**22 else power_of_four,))
    return _cut_to_shape(flat, shape, shift * 1.0, scale * 1.0)


@functools.partial(jax.jit, static_argnums=1)
def _cut_to_shape(flat: jax.Array, shape: tuple[int, ...], shift: float, scale: float) -> jax.Array:
    return shift + scale * flat[: math.prod(shape)].reshape(shape)


def init_uniform(tensor: Any, a: float = 0.0, b: float = 1.0, *, rngs: nnx.Rngs | None = None) -> Any:
    return assign(tensor, _drawn(make_rngs(rngs).uniform, tensor.shape, a, b - a))


def init_normal(tensor: Any, mean: float = 0.0, std: float = 1.0, *, rngs: nnx.Rngs | None = None) -> Any:
    return assign(tensor, _drawn(make_rngs(rngs).normal, tensor.shape, mean, std))


def init_trunc_normal(
    tensor: Any, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, *, rngs: nnx.Rngs | None = None
) -> Any:
    """Fill with normal draws between `a` and `b`, which are the bounds themselves, not multiples of `std`."""
    return assign(
        tensor, mean + std * make_rngs(rngs).truncated_normal((a - mean) / std, (b - mean) / std, tensor.shape)
    )


def init_xavier_uniform(tensor: Any, gain: float = 1.0, *, rngs: nnx.Rngs | None = None) -> Any:
    bound = gain * math.sqrt(6 / sum(fans(tensor)))
    return init_uniform(tensor, -bound, bound, rngs=rngs)


def init_xavier_normal(tensor: Any, gain: float = 1.0, *, rngs: nnx.Rngs | None = None) -> Any:
    return init_normal(tensor, 0, gain * math.sqrt(2 / sum(fans(tensor))), rngs=rngs)


def fan(tensor: Any, mode: str) -> int:
    fan_in, fan_out = fans(tensor)
    return _chosen("mode", mode.lower(), {"fan_in": fan_in, "fan_out": fan_out})


def init_kaiming_uniform(
    tensor: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", *, rngs: nnx.Rngs | None = None
) -> Any:
    bound = calculate_gain(nonlinearity, a) * math.sqrt(3 / max(fan(tensor, mode), 1))
    return init_uniform(tensor, -bound, bound, rngs=rngs)


def init_kaiming_normal(
    tensor: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", *, rngs: nnx.Rngs | None = None
) -> Any:
    return init_normal(tensor, 0, calculate_gain(nonlinearity, a) / math.sqrt(max(fan(tensor, mode), 1)), rngs=rngs)


def init_orthogonal(tensor: Any, gain: float = 1, *, rngs: nnx.Rngs | None = None) -> Any:
    flat = len(tensor), math.prod(tensor.shape[1:])
    return assign(tensor, nnx.initializers.orthogonal(gain)(make_rngs(rngs)(), flat).reshape(tensor.shape))


def _reset_by_fan_in(layer: Any, rngs: nnx.Rngs | None) -> None:
    """Initialise a linear or convolution layer uniformly within `1 / sqrt(fan_in)`, as PyTorch does."""
    fan_in, _ = fans(layer.weight)
    bound = fan_in**-0.5 if fan_in else 0
    for variable in (layer.weight, layer.bias):
        if variable is not None:
            init_uniform(variable, -bound, bound, rngs=rngs)

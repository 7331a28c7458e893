"""Activations. Layers accept `inplace`, for the code that carries their result over to aliases."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_float32, autocast_low
from maxagent.migration.emitted.support.dtypes.widening import _at_width_of, _widened
from maxagent.migration.emitted.support.module import Module, make_rngs


def gelu(input: jax.Array, approximate: str = "none") -> jax.Array:
    """GELU, which is exact by default where `jax.nn.gelu` is not."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}. Use 'none' or 'tanh'.")
    with _at_width_of(input):
        return jax.nn.gelu(input, approximate=approximate == "tanh")


def leaky_relu(input: jax.Array, negative_slope: float = 0.01, inplace: bool = False) -> jax.Array:
    """Leaky ReLU. At zero the gradient is the slope, where that of `jax.nn.leaky_relu` is one."""
    with _at_width_of(input):
        return jnp.where(input > 0, input, negative_slope * input)


@_autocasts(autocast_float32, on="cuda")
def softplus(input: jax.Array, beta: float = 1.0, threshold: float = 20.0) -> jax.Array:
    with _at_width_of(input):
        return jnp.where(input * beta > threshold, input, jax.nn.softplus(input * beta) / beta)


def hardtanh(input: jax.Array, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> jax.Array:
    if min_val > max_val:
        raise ValueError(f"min_val is {min_val}, which is more than max_val, {max_val}")
    low, high = (
        jnp.asarray(bound).astype(input.dtype) if _is_integer(input) else bound for bound in (min_val, max_val)
    )
    with _at_width_of(input):
        return jnp.where(input <= low, low, jnp.where(input >= high, high, input))


def _is_integer(input: jax.Array) -> bool:
    return jnp.issubdtype(input.dtype, jnp.integer)


def relu6(input: jax.Array, inplace: bool = False) -> jax.Array:
    """`min(max(input, 0), 6)`. Integers stay integers, as they do not in `jax.nn.relu6`."""
    return jnp.clip(input, 0, 6) if _is_integer(input) else jax.nn.relu6(input)


def hardshrink(input: jax.Array, lambd: float = 0.5) -> jax.Array:
    with _at_width_of(input):
        return jnp.where(jnp.abs(input) <= lambd, 0, input)


def softshrink(input: jax.Array, lambd: float = 0.5) -> jax.Array:
    with _at_width_of(input):
        return jnp.where(jnp.abs(input) <= lambd, 0, input - jnp.sign(input) * lambd)


def tanhshrink(input: jax.Array) -> jax.Array:
    return input - jnp.tanh(input)


def threshold(input: jax.Array, threshold: float, value: float, inplace: bool = False) -> jax.Array:
    with _at_width_of(input):
        return jnp.where(input <= threshold, jnp.asarray(value, input.dtype), input)


@_autocasts(autocast_low)
def prelu(input: jax.Array, weight: Any) -> jax.Array:
    """Leaky ReLU on `[batch, channels, ...]`, whose slopes `weight` are `[channels]` or `[1]`."""
    slopes = weight.reshape(() if weight.size == 1 else (-1, *[1] * (input.ndim - 2)))
    return (jnp.where(input > 0, 1, _widened(slopes)) * input).astype(jnp.result_type(input, slopes))


@_autocasts(autocast_float32, on="cuda")
def _along_softmax_axis(function: Callable[..., jax.Array], input: jax.Array, dim: int | None, dtype: Any) -> jax.Array:
    """Apply a softmax in float32 at least. Without `dim`, PyTorch chooses the axis by the input's rank."""
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
    input = input if dtype is None else input.astype(dtype)
    return function(jnp.atleast_1d(_widened(input)), axis=dim).reshape(input.shape).astype(input.dtype)


def softmax(input: jax.Array, dim: int | None = None, dtype: Any = None) -> jax.Array:
    return _along_softmax_axis(jax.nn.softmax, input, dim, dtype)


def log_softmax(input: jax.Array, dim: int | None = None, dtype: Any = None) -> jax.Array:
    return _along_softmax_axis(jax.nn.log_softmax, input, dim, dtype)


def gumbel_softmax(
    logits: jax.Array,
    tau: float = 1,
    hard: bool = False,
    eps: float = 0,
    dim: int = -1,
    *,
    rngs: nnx.Rngs | None = None,
) -> jax.Array:
    """A differentiable draw from `logits`. If `hard`, it is one-hot and has the soft draw's gradient."""
    soft = jax.nn.softmax((logits - jnp.log(make_rngs(rngs).exponential(logits.shape))) / tau, axis=dim)
    soft = soft.astype(logits.dtype)
    if not hard:
        return soft
    chosen = jax.nn.one_hot(soft.argmax(dim), soft.shape[dim], dtype=soft.dtype, axis=dim)
    return chosen - jax.lax.stop_gradient(soft) + soft


def activation(name: str) -> Callable[..., jax.Array]:
    """The function that `torch.nn.functional` has under this name."""
    differing: dict[str, Callable[..., jax.Array]] = {
        "gelu": gelu,
        "leaky_relu": leaky_relu,
        "softplus": softplus,
        "hardtanh": hardtanh,
        "hardswish": jax.nn.hard_swish,
        "hardsigmoid": jax.nn.hard_sigmoid,
        "logsigmoid": jax.nn.log_sigmoid,
        "softsign": jax.nn.soft_sign,
    }
    alike = ("relu", "relu6", "elu", "selu", "celu", "silu", "mish", "glu", "sigmoid", "tanh")
    if name in alike:
        return getattr(jax.nn, name)
    if name not in differing:
        raise NotImplementedError(
            f"torch.nn.functional.{name}, looked up by name, was not translated to JAX. "
            f"Use one of {', '.join(sorted([*alike, *differing]))}."
        )
    return differing[name]


class _Activation(Module):
    """The base of the activations that have no settings. A subclass gives `_function`."""

    _function: Callable[[jax.Array], jax.Array]

    def __init__(self, inplace: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.inplace = inplace

    def __call__(self, input: jax.Array) -> jax.Array:
        with _at_width_of(input):
            return type(self)._function(input)


class ReLU(_Activation):
    """`max(input, 0)`."""

    _function = staticmethod(jax.nn.relu)


class ReLU6(_Activation):
    """`min(max(input, 0), 6)`."""

    _function = staticmethod(relu6)


class SELU(_Activation):
    """The scaled exponential linear unit."""

    _function = staticmethod(jax.nn.selu)


class SiLU(_Activation):
    """`input * sigmoid(input)`."""

    _function = staticmethod(jax.nn.silu)


class Mish(_Activation):
    """`input * tanh(softplus(input))`."""

    _function = staticmethod(jax.nn.mish)


class Sigmoid(_Activation):
    """`1 / (1 + exp(-input))`."""

    _function = staticmethod(jax.scipy.special.expit)


class Tanh(_Activation):
    """The hyperbolic tangent."""

    _function = staticmethod(jnp.tanh)


class Hardswish(_Activation):
    """`input * relu6(input + 3) / 6`."""

    _function = staticmethod(jax.nn.hard_swish)


class Hardsigmoid(_Activation):
    """`relu6(input + 3) / 6`."""

    _function = staticmethod(jax.nn.hard_sigmoid)


class LogSigmoid(_Activation):
    """`log(sigmoid(input))`."""

    _function = staticmethod(jax.nn.log_sigmoid)


class Softsign(_Activation):
    """`input / (1 + abs(input))`."""

    _function = staticmethod(jax.nn.soft_sign)


class Tanhshrink(_Activation):
    """`input - tanh(input)`."""

    _function = staticmethod(tanhshrink)


class GELU(Module):
    """The Gaussian error linear unit. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none", *, rngs: nnx.Rngs | None = None) -> None:
        self.approximate = approximate

    def __call__(self, input: jax.Array) -> jax.Array:
        return gelu(input, self.approximate)


class LeakyReLU(Module):
    """`input` where it is positive, and `negative_slope * input` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def __call__(self, input: jax.Array) -> jax.Array:
        return leaky_relu(input, self.negative_slope)


class ELU(Module):
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.alpha, self.inplace = alpha, inplace

    def __call__(self, input: jax.Array) -> jax.Array:
        with _at_width_of(input):
            return jax.nn.elu(input, self.alpha)


class CELU(Module):
    """`input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.alpha, self.inplace = alpha, inplace

    def __call__(self, input: jax.Array) -> jax.Array:
        with _at_width_of(input):
            return jax.nn.celu(input, self.alpha)


class GLU(Module):
    """The first half of the axis `dim`, times the sigmoid of its second half."""

    def __init__(self, dim: int = -1, *, rngs: nnx.Rngs | None = None) -> None:
        self.dim = dim

    def __call__(self, input: jax.Array) -> jax.Array:
        return jax.nn.glu(_widened(input), self.dim).astype(input.dtype)


class Softplus(Module):
    """`log(1 + exp(beta * input)) / beta`, and `input` itself above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0, *, rngs: nnx.Rngs | None = None) -> None:
        self.beta, self.threshold = beta, threshold

    def __call__(self, input: jax.Array) -> jax.Array:
        return softplus(input, self.beta, self.threshold)


class Hardtanh(Module):
    """`input` limited to the range from `min_val` to `max_val`."""

    def __init__(
        self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def __call__(self, input: jax.Array) -> jax.Array:
        return hardtanh(input, self.min_val, self.max_val)


class Hardshrink(Module):
    """`input`, with zero where its magnitude is at most `lambd`."""

    def __init__(self, lambd: float = 0.5, *, rngs: nnx.Rngs | None = None) -> None:
        self.lambd = lambd

    def __call__(self, input: jax.Array) -> jax.Array:
        return hardshrink(input, self.lambd)


class Softshrink(Module):
    """`input`, moved toward zero by at most `lambd`."""

    def __init__(self, lambd: float = 0.5, *, rngs: nnx.Rngs | None = None) -> None:
        self.lambd = lambd

    def __call__(self, input: jax.Array) -> jax.Array:
        return softshrink(input, self.lambd)


class Threshold(Module):
    """`input` where it exceeds `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def __call__(self, input: jax.Array) -> jax.Array:
        return threshold(input, self.threshold, self.value)


class _AlongAxis(Module):
    """The base of the activations that work along the axis `dim`."""

    def __init__(self, dim: int | None = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.dim = dim


class Softmax(_AlongAxis):
    """The softmax along `dim`."""

    def __call__(self, input: jax.Array) -> jax.Array:
        return softmax(input, self.dim)


class Softmin(_AlongAxis):
    """The softmax of `-input` along `dim`."""

    def __call__(self, input: jax.Array) -> jax.Array:
        return softmax(-input, self.dim)


class LogSoftmax(_AlongAxis):
    """The logarithm of the softmax along `dim`."""

    def __call__(self, input: jax.Array) -> jax.Array:
        return log_softmax(input, self.dim)


class Softmax2d(Module):
    """The softmax over the channels of `[..., channels, height, width]`."""

    def __call__(self, input: jax.Array) -> jax.Array:
        return softmax(input, -3)


class PReLU(Module):
    """Leaky ReLU with learned slopes, one in all or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = nnx.Param(jnp.full(num_parameters, init, dtype or jnp.float32))

    def __call__(self, input: jax.Array) -> jax.Array:
        return prelu(input, self.weight)


class RReLU(Module):
    """Leaky ReLU whose slopes are drawn from `lower` to `upper` in training, and are their mean otherwise."""

    def __init__(
        self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.lower, self.upper = lower, upper
        self.rngs = make_rngs(rngs).fork()

    def __call__(self, input: jax.Array) -> jax.Array:
        position = self.rngs.uniform(input.shape) if self.training else 0.5
        slope = self.lower + (self.upper - self.lower) * position
        return jnp.where(input > 0, input, slope * input).astype(input.dtype)

"""Normalisation, with PyTorch's epsilons, momentum and running variance."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_float32
from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.nn.initialisers import assign
from maxagent.migration.emitted.support.ops.sizes import per_axis


def _standardised(input: jax.Array, axes: tuple[int, ...], eps: float) -> jax.Array:
    wide = _widened(input)
    centred = wide - wide.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _scaled(input: jax.Array, weight: Any, bias: Any, trailing_axes: int = 0) -> jax.Array:
    spread = (..., *[None] * trailing_axes)
    output = input if weight is None else input * weight[spread]
    return output if bias is None else output + bias[spread]


class _Affine(Module):
    """The base of the normalisations, which may have a learned `weight` and `bias`."""

    def _add_affine(self, shape: Any, has_weight: bool, has_bias: bool, dtype: Any) -> None:
        self.weight = nnx.Param(jnp.ones(shape, dtype)) if has_weight else None
        self.bias = nnx.Param(jnp.zeros(shape, dtype)) if has_weight and has_bias else None

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                assign(parameter, value)


@_autocasts(autocast_float32, on="cuda")
def layer_norm(
    input: jax.Array, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> jax.Array:
    """Standardise `[..., *normalized_shape]` over those last axes, then scale and shift it."""
    return _scaled(_standardised(input, tuple(range(-len(normalized_shape), 0)), eps), weight, bias).astype(input.dtype)


class LayerNorm(_Affine):
    """Standardises `[..., *normalized_shape]` over those last axes, then scales and shifts it."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.normalized_shape, self.eps = per_axis(normalized_shape, 1), eps
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, bias, dtype)

    def __call__(self, input: jax.Array) -> jax.Array:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@_autocasts(autocast_float32, on="cuda")
def rms_norm(input: jax.Array, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None) -> jax.Array:
    """Divide `[..., *normalized_shape]` by its root mean square over those last axes, then scale it."""
    wide = _widened(input)
    mean_square = jnp.square(wide).mean(tuple(range(-len(normalized_shape), 0)), keepdims=True)
    scale = jax.lax.rsqrt(mean_square + (jnp.finfo(wide.dtype).eps if eps is None else eps))
    return _scaled(wide * scale, weight, None).astype(input.dtype)


class RMSNorm(_Affine):
    """Divides `[..., *normalized_shape]` by its root mean square over those last axes, then scales it."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.normalized_shape, self.eps = per_axis(normalized_shape, 1), eps
        self._add_affine(self.normalized_shape, elementwise_affine, False, dtype)

    def __call__(self, input: jax.Array) -> jax.Array:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


@_autocasts(autocast_float32, on="cuda")
def group_norm(input: jax.Array, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> jax.Array:
    """Standardise `[batch, channels, ...]` within each example's groups of channels."""
    if input.shape[1] % num_groups:
        raise ValueError(f"{input.shape[1]} channels do not divide into {num_groups} groups")
    grouped = _standardised(input.reshape(len(input), num_groups, math.prod(input.shape[1:]) // num_groups), (2,), eps)
    return _scaled(grouped.reshape(input.shape), weight, bias, input.ndim - 2).astype(input.dtype)


class GroupNorm(_Affine):
    """Standardises `[batch, channels, ...]` within each example's groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._add_affine(num_channels, affine, bias, dtype)

    def __call__(self, input: jax.Array) -> jax.Array:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def _track(input: jax.Array, axes: tuple[int, ...], running_mean: Any, running_var: Any, momentum: Any) -> None:
    """Update the running statistics. `momentum` is the new batch's weight, and the variance is the unbiased one."""
    if not input.size:
        return
    if math.prod(input.shape[axis] for axis in axes) == 1:
        raise ValueError(f"Statistics need more than one value for each channel, and the input is {input.shape}")
    wide = jax.lax.stop_gradient(_widened(input))
    for running, current in ((running_mean, wide.mean(axes)), (running_var, wide.var(axes, ddof=1))):
        if running is not None:
            assign(running, (1 - momentum) * running[...] + momentum * current.reshape(-1, running.size).mean(0))


def batch_norm(
    input: jax.Array,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> jax.Array:
    """Standardise each channel of `[batch, channels, ...]`: in training by the batch, else by the running values."""
    spatial = input.ndim - 2
    if training:
        axes = (0, *range(2, input.ndim))
        _track(input, axes, running_mean, running_var, momentum)
        return _scaled(_standardised(input, axes, eps), weight, bias, spatial).astype(input.dtype)
    scale = _scaled(jax.lax.rsqrt(_widened(running_var[...]) + eps), weight, None)
    shift = _scaled(-running_mean[...], scale, bias)
    return _scaled(_widened(input), scale, shift, spatial).astype(input.dtype)


def instance_norm(
    input: jax.Array,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> jax.Array:
    """Standardise each channel of each example in `[batch, channels, ...]`."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    axes = tuple(range(2, input.ndim))
    _track(input, axes, running_mean, running_var, momentum)
    return _scaled(_standardised(input, axes, eps), weight, bias, len(axes)).astype(input.dtype)


class _NormBase(_Affine):
    """The base of the normalisations that may keep running statistics for each channel."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_affine(num_features, affine, bias, dtype)
        self.running_mean = nnx.BatchStat(jnp.zeros(num_features, dtype)) if track_running_stats else None
        self.running_var = nnx.BatchStat(jnp.ones(num_features, dtype)) if track_running_stats else None
        self.num_batches_tracked: Any = nnx.BatchStat(jnp.zeros((), int)) if track_running_stats else None
        self.reset_parameters(rngs=rngs)


class _BatchNorm(_NormBase):
    """The base of the batch normalisations. A `momentum` of None keeps a plain average of all batches."""

    def __call__(self, input: jax.Array) -> jax.Array:
        momentum, statistics = self.momentum, (self.running_mean, self.running_var)
        if self.training and not self.track_running_stats:
            statistics = None, None
        elif self.training:
            self.num_batches_tracked[...] += 1
            momentum = 1 / self.num_batches_tracked[...] if momentum is None else momentum
        from_batch = self.training or self.running_mean is None
        return batch_norm(input, *statistics, self.weight, self.bias, from_batch, momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of `[batch, channels, length]`."""


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of `[batch, channels, height, width]`."""


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of `[batch, channels, depth, height, width]`."""


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation. Under jit, statistics already span every device that holds part of the batch."""


class _InstanceNorm(_NormBase):
    """The base of the instance normalisations, whose input may lack the batch axis."""

    _rank: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype, bias=bias)

    def __call__(self, input: jax.Array) -> jax.Array:
        if input.ndim - self._rank not in (1, 2):
            raise ValueError(f"{type(self).__name__} takes {self._rank + 1} or {self._rank + 2} axes, not {input.ndim}")
        batch = input if input.ndim == self._rank + 2 else input[None]
        from_input = self.training or not self.track_running_stats
        state = self.running_mean, self.running_var, self.weight, self.bias
        return instance_norm(batch, *state, from_input, self.momentum or 0.0, self.eps).reshape(input.shape)


def local_response_norm(
    input: jax.Array, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> jax.Array:
    is_float = jnp.issubdtype(input.dtype, jnp.floating)
    squares = jnp.square(_widened(input))
    padded = jnp.pad(squares, [(0, 0), (size // 2, (size - 1) // 2)] + [(0, 0)] * (input.ndim - 2))
    total = sum(padded[:, offset : offset + input.shape[1]] for offset in range(size))
    output = input / (k + alpha * (total / size if is_float else total // size)) ** beta
    return output.astype(input.dtype) if is_float else output


class LocalResponseNorm(Module):
    """Scales `[batch, channels, ...]` down by the mean square of `size` neighbouring channels."""

    def __init__(
        self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def __call__(self, input: jax.Array) -> jax.Array:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class InstanceNorm1d(_InstanceNorm):
    """Instance normalisation of `[batch, channels, length]`."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Instance normalisation of `[batch, channels, height, width]`."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Instance normalisation of `[batch, channels, depth, height, width]`."""

    _rank = 3

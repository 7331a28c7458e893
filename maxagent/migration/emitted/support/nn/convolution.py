"""Convolutions on channels-first arrays, with or without a batch axis."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_low
from maxagent.migration.emitted.support.dtypes.widening import _plus_bias
from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.initialisers import _reset_by_fan_in
from maxagent.migration.emitted.support.nn.linear import _is_under_qwix, _times_weight
from maxagent.migration.emitted.support.nn.padding import pad
from maxagent.migration.emitted.support.ops.sizes import per_axis
from maxagent.migration.emitted.support.ops.windows import _windows


def _convolve(input: jax.Array, weight: Any, bias: Any, groups: int, **window: Any) -> jax.Array:
    batched = input.ndim == weight.ndim
    dtype = jnp.result_type(input, weight.dtype)
    batch = (input if batched else input[None]).astype(dtype)
    output = jax.lax.conv_general_dilated(batch, jnp.asarray(weight, dtype), feature_group_count=groups, **window)
    return _plus_channel_bias(output if batched else output[0], bias, weight.ndim - 2)


def _plus_channel_bias(output: jax.Array, bias: Any, rank: int) -> jax.Array:
    return output if bias is None else _plus_bias(output, bias.reshape(-1, *[1] * rank))


def _padding_pairs(padding: Any, kernel_size: tuple[int, ...], dilation: tuple[int, ...]) -> list[tuple[int, int]]:
    if padding == "same":
        reaches = [spacing * (size - 1) for size, spacing in zip(kernel_size, dilation, strict=True)]
        return [(reach // 2, reach - reach // 2) for reach in reaches]
    return [(amount, amount) for amount in per_axis(0 if padding == "valid" else padding, len(kernel_size))]


@_autocasts(autocast_low)
def conv(
    input: jax.Array,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> jax.Array:
    """Convolve `[batch, in_channels, *lengths]` with a `weight` of `[out_channels, in_channels / groups, *kernel]`."""
    rank = weight.ndim - 2
    dilation = per_axis(dilation, rank)
    pairs = _padding_pairs(padding, weight.shape[2:], dilation)
    return _convolve(
        input, weight, bias, groups, window_strides=per_axis(stride, rank), padding=pairs, rhs_dilation=dilation
    )


@_autocasts(autocast_low)
def conv_transpose(
    input: jax.Array,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> jax.Array:
    """The transpose of `conv`. `weight` is `[in_channels, out_channels / groups, *kernel]`."""
    in_channels, per_group, *kernel = weight.shape
    rank = len(kernel)
    grouped = weight.reshape(groups, in_channels // groups, per_group, *kernel).swapaxes(1, 2)
    flipped = jnp.flip(grouped.reshape(groups * per_group, in_channels // groups, *kernel), tuple(range(2, 2 + rank)))
    stride, padding, extra, dilation = (per_axis(value, rank) for value in (stride, padding, output_padding, dilation))
    margins = [dilation[axis] * (kernel[axis] - 1) - padding[axis] for axis in range(rank)]
    pairs = [(margin, margin + more) for margin, more in zip(margins, extra, strict=True)]
    return _convolve(
        input,
        flipped,
        bias,
        groups,
        window_strides=(1,) * rank,
        padding=pairs,
        lhs_dilation=stride,
        rhs_dilation=dilation,
    )


@_autocasts(autocast_low)
def _conv_as_product(
    input: jax.Array, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> jax.Array:
    """`conv` as a slower matrix product: qwix's LoRA takes no kernel that has its output channels first."""
    rank, channel = weight.ndim - 2, input.ndim - weight.ndim + 1
    padded = jnp.pad(input, [(0, 0)] * (channel + 1) + _padding_pairs(padding, weight.shape[2:], dilation))
    windows = _windows(padded, weight.shape[2:], stride, dilation)
    summed = range(1, weight.ndim)
    if groups == 1:
        output = jnp.moveaxis(_times_weight(windows, weight, (range(channel, channel + rank + 1), summed)), -1, channel)
    else:
        grouped = windows.reshape(*windows.shape[:channel], groups, -1, *windows.shape[channel + 1 :])
        per_output = jnp.repeat(grouped, weight.shape[0] // groups, channel)
        products = _times_weight(
            per_output, weight, (range(channel + 1, channel + rank + 2), summed), ((channel,), (0,))
        )
        output = jnp.moveaxis(products, 0, channel)
    return _plus_channel_bias(output, bias, rank)


@_autocasts(autocast_low)
def _conv_transpose_as_product(
    input: jax.Array, weight: Any, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> jax.Array:
    """`conv_transpose` as a matrix product, for qwix, which cannot follow a flipped kernel."""
    rank, kernel = weight.ndim - 2, weight.shape[2:]
    batch = input.reshape(-1, *input.shape[-rank - 1 :])
    if groups == 1:
        products = _times_weight(batch, weight, ((1,), (0,)))[:, None]
    else:
        products = _times_weight(batch, weight, ((), ()), ((1,), (0,)))
        products = products.reshape(groups, -1, *products.shape[1:]).sum(1).swapaxes(0, 1)
    windows = jnp.moveaxis(products, range(2, 2 + rank), range(-rank, 0))
    axes = zip(batch.shape[2:], kernel, stride, dilation, strict=True)
    lengths = [(places - 1) * step + spacing * (width - 1) + 1 for places, width, step, spacing in axes]
    canvas = jax.ShapeDtypeStruct((*windows.shape[:3], *lengths), windows.dtype)
    (added,) = jax.linear_transpose(lambda image: _windows(image, kernel, stride, dilation), canvas)(windows)
    margins = [amount for margin, more in zip(padding, extra, strict=True) for amount in (more - margin, -margin)]
    output = pad(added.reshape(*input.shape[: -rank - 1], -1, *lengths), margins[::-1])
    return _plus_channel_bias(output, bias, rank)


class _ConvNd(Module):
    """The base of the convolutions. `weight` is `[out_channels, in_channels / groups, *kernel_size]`."""

    _rank: int
    transposed = False
    output_padding: tuple[int, ...] = (0,)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{in_channels} input and {out_channels} output channels do not divide into {groups} groups"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, self._rank)
        self.stride = per_axis(stride, self._rank)
        self.dilation = per_axis(dilation, self._rank)
        self.padding = padding if isinstance(padding, str) else per_axis(padding, self._rank)
        self.padding_mode = padding_mode
        whole, divided = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = nnx.Param(jnp.zeros((whole, divided // groups, *self.kernel_size), dtype))
        self.bias = nnx.Param(jnp.zeros(out_channels, dtype)) if bias else None
        self.reset_parameters(rngs=make_rngs(rngs))

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        _reset_by_fan_in(self, rngs)

    def _conv_forward(self, input: jax.Array, weight: Any, bias: Any) -> jax.Array:
        has_lora = getattr(self, "qwix_rngs", None) is not None or hasattr(self, "weight_lora_a")
        convolve = _conv_as_product if has_lora else conv
        if self.padding_mode == "zeros":
            return convolve(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        pairs = _padding_pairs(self.padding, self.kernel_size, self.dilation)
        padded = pad(input, [amount for pair in reversed(pairs) for amount in pair], self.padding_mode)
        return convolve(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def __call__(self, input: jax.Array) -> jax.Array:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    """The base of the transposed convolutions. `weight` is `[in_channels, out_channels / groups, ...]`."""

    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.output_padding = per_axis(output_padding, self._rank)
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, dtype=dtype, rngs=rngs)

    def __call__(self, input: jax.Array, output_size: Any = None) -> jax.Array:
        extra = self.output_padding
        if output_size is not None:
            axes: Any = input.shape[-self._rank :], self.stride, self.padding, self.dilation, self.kernel_size
            least = [
                (length - 1) * step - 2 * margin + spacing * (width - 1) + 1
                for length, step, margin, spacing, width in zip(*axes, strict=True)
            ]
            extra = tuple(wanted - size for wanted, size in zip(output_size[-self._rank :], least, strict=True))
        convolve = _conv_transpose_as_product if _is_under_qwix(self) else conv_transpose
        return convolve(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)


class Conv1d(_ConvNd):
    """A convolution of `[batch, in_channels, length]`."""

    _rank = 1


class Conv2d(_ConvNd):
    """A convolution of `[batch, in_channels, height, width]`."""

    _rank = 2


class Conv3d(_ConvNd):
    """A convolution of `[batch, in_channels, depth, height, width]`."""

    _rank = 3


class ConvTranspose1d(_ConvTransposeNd):
    """A transposed convolution of `[batch, in_channels, length]`."""

    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    """A transposed convolution of `[batch, in_channels, height, width]`."""

    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    """A transposed convolution of `[batch, in_channels, depth, height, width]`."""

    _rank = 3

"""Pooling over the last `rank` axes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import autocast_float32
from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.ops.sizes import per_axis
from maxagent.migration.emitted.support.ops.windows import _windows


def _autocast_for_pooling(input: jax.Array, rank: int) -> jax.Array:
    return autocast_float32(input, "cpu") if rank == 3 else input


def _pool_window(
    shape: tuple[int, ...], rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> dict[str, Any]:
    """The arguments of `lax.reduce_window` for a pooling with PyTorch's settings."""
    kernel, steps = per_axis(kernel_size, rank), per_axis(stride or kernel_size, rank)
    dilation, pairs = per_axis(dilation, rank), []
    for size, width, step, margin, spacing in zip(
        shape[-rank:], kernel, steps, per_axis(padding, rank), dilation, strict=True
    ):
        slack = size + 2 * margin - spacing * (width - 1) - 1
        extra = -slack % step if ceil_mode else 0
        # A last window that would start in the padding is dropped.
        pairs.append((margin, margin + (extra if slack + extra < size + margin else 0)))
    leading = (1,) * (len(shape) - rank)
    return {
        "window_dimensions": leading + kernel,
        "window_strides": leading + steps,
        "padding": [(0, 0)] * len(leading) + pairs,
        "window_dilation": leading + dilation,
    }


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _max_with_indices(input: jax.Array, lowest: Any, padding: Any, kernel: Any, stride: Any, dilation: Any) -> Any:
    """Each window's largest element and its index. Of equal ones it takes the first that is not padding."""
    rank = len(kernel)

    def by_window(array: jax.Array, fill: Any) -> jax.Array:
        windows = _windows(jnp.pad(array, padding, constant_values=fill), kernel, stride, dilation)
        return windows.reshape(*input.shape[:-rank], math.prod(kernel), *windows.shape[-rank:])

    members, places, axis = by_window(input, lowest), by_window(_positions(input, rank), -1), input.ndim - rank
    is_largest = ((members == members.max(axis, keepdims=True)) | jnp.isnan(members)) & (places >= 0)
    best = is_largest.argmax(axis, keepdims=True)
    return tuple(jnp.take_along_axis(array, best, axis).squeeze(axis) for array in (members, places))


def max_pool(
    input: jax.Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int,
) -> Any:
    """The largest element of each window over the last `rank` axes, and perhaps its flat index in those axes."""
    input = _autocast_for_pooling(input, rank)
    window = _pool_window(input.shape, rank, kernel_size, stride, padding, dilation, ceil_mode)
    lowest = -np.inf if jnp.issubdtype(input.dtype, jnp.floating) else input.dtype.type(jnp.iinfo(input.dtype).min)
    if not return_indices and set(window["window_dilation"]) == {1}:  # Dilated windows have no gradient in JAX.
        return jax.lax.reduce_window(input, lowest, jax.lax.max, **window)
    sizes = (window[name][-rank:] for name in ("window_dimensions", "window_strides", "window_dilation"))
    output, indices = _max_with_indices(input, lowest, tuple(window["padding"]), *sizes)
    return (output, indices) if return_indices else output


def _positions(input: jax.Array, rank: int) -> jax.Array:
    """Each element's index in its flattened last `rank` axes."""
    return jnp.broadcast_to(jnp.arange(math.prod(input.shape[-rank:])).reshape(input.shape[-rank:]), input.shape)


def max_unpool(
    input: jax.Array,
    indices: jax.Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
    *,
    rank: int,
) -> jax.Array:
    """Put pooled values back at their `indices`, among zeros. An index out of range gives NaN."""
    input = autocast_float32(input, "cpu")
    if output_size is None:
        window = (per_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding))
        axes = zip(input.shape[-rank:], *window, strict=True)
        output_size = [(length - 1) * step + width - 2 * margin for length, width, step, margin in axes]
    leading, spatial = input.shape[:-rank], tuple(output_size[-rank:])
    places, size = indices.reshape(-1, math.prod(input.shape[-rank:])), math.prod(spatial)

    def written(values: jax.Array, places: jax.Array) -> Any:
        return jnp.zeros((len(places), size), values.dtype).at[jnp.arange(len(places))[:, None], places]

    # Where windows overlap an index repeats. It is written once, but each of its values gets the gradient.
    scatter: Any = jax.custom_jvp(lambda values, places: written(values, places).set(values))
    scatter.defjvp(lambda primals, tangents: (scatter(*primals), written(*primals).add(tangents[0])))
    flat = scatter(input.reshape(places.shape), places)
    is_bad = ((places < 0) | (places >= size)).any(axis=-1, keepdims=True)
    return jnp.where(is_bad, jnp.nan, flat).reshape(*leading, *spatial)


def avg_pool(
    input: jax.Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> jax.Array:
    """The mean of each window over the last `rank` axes."""
    input = _autocast_for_pooling(input, rank)
    window = _pool_window(input.shape, rank, kernel_size, stride, padding, 1, ceil_mode)
    if jnp.issubdtype(input.dtype, jnp.integer):
        with jax.enable_x64():
            total = jax.lax.reduce_window(input.astype(jnp.int64), np.int64(0), jax.lax.add, **window)
            counts = divisor_override or _window_counts(input.shape, total.shape, window, rank, count_include_pad)
            return jax.lax.div(total, jnp.broadcast_to(counts, total.shape)).astype(input.dtype)
    total = jax.lax.reduce_window(_widened(input), 0.0, jax.lax.add, **window)
    counts = divisor_override or _window_counts(input.shape, total.shape, window, rank, count_include_pad)
    return (total / jnp.asarray(counts, total.dtype)).astype(input.dtype)


def _window_counts(
    shape: tuple[int, ...], pooled_shape: tuple[int, ...], window: dict[str, Any], rank: int, count_include_pad: bool
) -> np.ndarray:
    """How many elements each window averages over."""
    counts = np.ones((), int)
    for axis in range(-rank, 0):
        margin = window["padding"][axis][0]
        counted = margin if count_include_pad else 0
        starts = np.arange(pooled_shape[axis]) * window["window_strides"][axis] - margin
        stops = np.minimum(starts + window["window_dimensions"][axis], shape[axis] + counted)
        counts = counts[..., None] * (stops - np.maximum(starts, -counted))
    return counts


def lp_pool(
    input: jax.Array, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False, *, rank: int
) -> jax.Array:
    """The `norm_type`-norm of each window. A window of zeros has a gradient of zero."""
    if isinstance(norm_type, float) and math.isinf(norm_type):
        sign = 1 if norm_type > 0 else -1
        return sign * max_pool(sign * jnp.sign(input) * input, kernel_size, stride, ceil_mode=ceil_mode, rank=rank)
    mean = avg_pool(_widened(input) ** norm_type, kernel_size, stride, 0, ceil_mode, rank=rank)
    total = jnp.where(mean == 0, 0, mean) * math.prod(per_axis(kernel_size, rank))
    return (total ** (1 / norm_type)).astype(input.dtype)


def _adaptive_pool(arrays: Any, axis: int, count: int | None, reduce: Any) -> Any:
    """Reduces each of `count` cells along one axis, of an array or of a tuple of like arrays."""
    shape = jax.tree.leaves(arrays)[0].shape
    size = shape[axis]
    count = size if count is None else count

    def between(start: int, stop: int) -> Any:
        return jax.tree.map(lambda array: jax.lax.slice_in_dim(array, start, stop, axis=axis), arrays)

    if not count:
        return between(0, 0)
    if size % count == 0:
        cells_shape = (*shape[:axis], count, size // count, *shape[axis + 1 :])
        return reduce(jax.tree.map(lambda array: array.reshape(cells_shape), arrays), axis + 1)
    cells = [reduce(between(cell * size // count, -(-(cell + 1) * size // count)), axis) for cell in range(count)]
    return jax.tree.map(lambda *parts: jnp.stack(parts, axis), *cells)


def adaptive_avg_pool(input: jax.Array, output_size: Any, *, rank: int) -> jax.Array:
    """The means of cells that divide the last `rank` axes into `output_size`."""
    input = _autocast_for_pooling(input, rank)
    output = _widened(input)
    for axis, count in enumerate(per_axis(output_size, rank), input.ndim - rank):
        output = _adaptive_pool(output, axis, count, jnp.mean)
    return output.astype(input.dtype)


def adaptive_max_pool(input: jax.Array, output_size: Any, return_indices: bool = False, *, rank: int) -> Any:
    """The maxima of cells that divide the last `rank` axes. At a tie the first gets the whole gradient."""
    input = _autocast_for_pooling(input, rank)
    output, indices = input, _positions(input, rank)
    for axis, count in reversed(list(enumerate(per_axis(output_size, rank), input.ndim - rank))):
        output, indices = _adaptive_pool((output, indices), axis, count, _first_largest)
    return (output, indices) if return_indices else output


@functools.partial(jax.jit, static_argnums=1)
def _first_largest(arrays: tuple[jax.Array, ...], axis: int) -> tuple[jax.Array, ...]:
    """Of each array, the element at which the first array is largest."""
    is_largest = (arrays[0] == arrays[0].max(axis, keepdims=True)) | jnp.isnan(arrays[0])
    is_chosen = jax.lax.broadcasted_iota(int, is_largest.shape, axis) == is_largest.argmax(axis, keepdims=True)
    return tuple(jnp.where(is_chosen, array, 0).sum(axis, array.dtype) for array in arrays)


class _Pool(Module):
    """The base of the pooling layers that have a window. A subclass gives the number of axes, `_rank`."""

    _rank: int

    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0, *, rngs: nnx.Rngs | None = None) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding


class _MaxPool(_Pool):
    """The base of the layers that take each window's largest element."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def __call__(self, input: jax.Array) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool(input, *window, self.ceil_mode, self.return_indices, rank=self._rank)


class _MaxUnpool(_Pool):
    """The base of the layers that undo a max pooling."""

    def __call__(self, input: jax.Array, indices: jax.Array, output_size: Any = None) -> jax.Array:
        return max_unpool(input, indices, self.kernel_size, self.stride, self.padding, output_size, rank=self._rank)


class _AvgPool(_Pool):
    """The base of the layers that take each window's mean."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def __call__(self, input: jax.Array) -> jax.Array:
        window = self.kernel_size, self.stride, self.padding
        return avg_pool(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override, rank=self._rank)


class _LPPool(_Pool):
    """The base of the layers that take each window's norm."""

    def __init__(
        self,
        norm_type: float,
        kernel_size: Any,
        stride: Any = None,
        ceil_mode: bool = False,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(kernel_size, stride)
        self.norm_type, self.ceil_mode = norm_type, ceil_mode

    def __call__(self, input: jax.Array) -> jax.Array:
        return lp_pool(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode, rank=self._rank)


class _AdaptivePool(Module):
    """The base of the pooling layers that have a fixed output size."""

    _rank: int

    def __init__(self, output_size: Any, *, rngs: nnx.Rngs | None = None) -> None:
        self.output_size = output_size


class _AdaptiveAvgPool(_AdaptivePool):
    """The base of the layers that average down to a fixed size."""

    def __call__(self, input: jax.Array) -> jax.Array:
        return adaptive_avg_pool(input, self.output_size, rank=self._rank)


class _AdaptiveMaxPool(_AdaptivePool):
    """The base of the layers that take maxima down to a fixed size."""

    def __init__(self, output_size: Any, return_indices: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def __call__(self, input: jax.Array) -> Any:
        return adaptive_max_pool(input, self.output_size, self.return_indices, rank=self._rank)


class MaxPool1d(_MaxPool):
    """Max pooling of `[..., length]`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """Max pooling of `[..., height, width]`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """Max pooling of `[..., depth, height, width]`."""

    _rank = 3


class MaxUnpool1d(_MaxUnpool):
    """Puts the result of a max pooling back into `[..., length]`, among zeros."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """Puts the result of a max pooling back into `[..., height, width]`, among zeros."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """Puts the result of a max pooling back into `[..., depth, height, width]`, among zeros."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """Average pooling of `[..., length]`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """Average pooling of `[..., height, width]`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """Average pooling of `[..., depth, height, width]`."""

    _rank = 3


class LPPool1d(_LPPool):
    """Pools `[..., length]` by each window's norm."""

    _rank = 1


class LPPool2d(_LPPool):
    """Pools `[..., height, width]` by each window's norm."""

    _rank = 2


class LPPool3d(_LPPool):
    """Pools `[..., depth, height, width]` by each window's norm."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of `[..., length]` to `output_size`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of `[..., height, width]` to `output_size`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling of `[..., depth, height, width]` to `output_size`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of `[..., length]` to `output_size`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of `[..., height, width]` to `output_size`."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of `[..., depth, height, width]` to `output_size`."""

    _rank = 3

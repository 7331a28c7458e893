"""What a convolution computes, with the transposes, padding and spacing before it folded in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter.fusion import DoesNotFit
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.sizes import ONE, Size

SPATIAL_AXES = 3
DTYPES = ("float32", "bfloat16")
# A kernel's code grows with its taps, and with the phases of a transposed convolution.
_MOST_TAPS = 16
_MOST_SPACING = 4
_ZERO = Size((0,))


class WindowSizes(NamedTuple):
    """The fields of a `runtime.Window`, as they follow the inputs' sizes."""

    taps: Size = ONE
    stride: Size = ONE
    dilation: Size = ONE
    before: Size = _ZERO
    after: Size = _ZERO
    spacing: Size = ONE


class _Padding(NamedTuple):
    """The zeros around one axis, and the distance between its elements."""

    before: Size = _ZERO
    after: Size = _ZERO
    spacing: Size = ONE


@dataclass(frozen=True)
class ConvolutionForm:
    """A convolution over three axes, of which the first may have a length of 1."""

    image: Node  # [samples, channels, planes, rows, columns]
    filters: Node  # [outputs, *taps, inputs]
    windows: list[WindowSizes]
    is_exact: bool  # It asks for more than the default precision.


def derived(function: Callable[..., Any], *sizes: Size | int) -> Size:
    """Apply arithmetic to sizes, in each trace."""
    arrays = (np.array(size.values if isinstance(size, Size) else (size,)) for size in sizes)
    return Size.of(function(*arrays).tolist())


def read_convolution(node: Node) -> ConvolutionForm:
    """Read a `conv_general_dilated`. Raises `DoesNotFit` if it is better left to XLA."""
    params, (image, filters) = node.params, node.inputs
    numbers, rank = params["dimension_numbers"], len(node.shape) - 2
    is_grouped = params["feature_group_count"] != 1 or params["batch_group_count"] != 1
    has_known_dtypes = image.dtype == filters.dtype and {image.dtype.name, node.dtype.name} <= set(DTYPES)
    is_empty = not (node.elements and image.elements)
    if is_grouped or is_empty or not has_known_dtypes or not 1 <= rank <= SPATIAL_AXES:
        raise DoesNotFit

    paddings = [
        _Padding(*map(_as_size, (*edges, spacing)))
        for edges, spacing in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    image, paddings = _before_padding(image, numbers.lhs_spec, paddings)
    outputs, inputs, *taps = numbers.rhs_spec
    filters = filters.transposed([outputs, *taps, inputs])
    steps = zip(filters.shape[1:-1], params["window_strides"], params["rhs_dilation"], paddings, strict=True)
    windows = [
        WindowSizes(size, _as_size(stride), _as_size(dilation), *padding) for size, stride, dilation, padding in steps
    ]
    if any(window.taps.full > _MOST_TAPS or window.spacing.full > _MOST_SPACING for window in windows):
        raise DoesNotFit

    missing = [ONE] * (SPATIAL_AXES - rank)
    return ConvolutionForm(
        image.reshaped([*image.shape[:2], *missing, *image.shape[2:]]),
        filters.reshaped([filters.shape[0], *missing, *filters.shape[1:]]),
        [WindowSizes()] * len(missing) + windows,
        is_exact=image.dtype == np.float32 and params["precision"] not in (None, (lax.Precision.DEFAULT,) * 2),
    )


def multiplications(node: Node) -> int:
    """Count those of a `conv_general_dilated`, as if its input had no zeros."""
    filters = node.inputs[1]
    outputs = node.params["dimension_numbers"].rhs_spec[0]
    return node.elements * math.prod(size.full for axis, size in enumerate(filters.shape) if axis != outputs)


def _as_size(value: Size | int) -> Size:
    return value if isinstance(value, Size) else Size((value,))


def _before_padding(image: Node, order: Sequence[int], paddings: list[_Padding]) -> tuple[Node, list[_Padding]]:
    """Go back through transposes and inserted zeros. Return that array with its axes in `order`, and its padding."""
    while True:
        if image.op == "transpose":
            image, order = image.inputs[0], [image.params["permutation"][axis] for axis in order]
            continue
        source, inner = _inserted_zeros(image)
        pads_only_space = bool(inner) and all(inner[axis] == _Padding() for axis in order[:2])
        if not pads_only_space or any(padding.spacing != ONE for padding in paddings):
            return image.transposed(order), paddings
        image = source
        paddings = [
            _Padding(derived(np.add, own.before, outer.before), derived(np.add, own.after, outer.after), own.spacing)
            for own, outer in zip((inner[axis] for axis in order[2:]), paddings, strict=True)
        ]


def _inserted_zeros(node: Node) -> tuple[Node, list[_Padding]]:
    """Return the array among whose elements the node puts zeros, and each axis's padding. That is empty if none is."""
    if node.op == "pad" and _is_zero(node.inputs[1]):
        config = [list(map(_as_size, amounts)) for amounts in node.params["padding_config"]]
        if all(min(size.values) >= 0 for amounts in config for size in amounts):  # What is cut off must stay so.
            return node.inputs[0], [_Padding(low, high, derived(np.add, gap, 1)) for low, high, gap in config]
    if node.op == "scatter" and _is_zero(node.inputs[0]):
        return node.inputs[2], _padding_of_scatter(node)
    return node, []


def _padding_of_scatter(node: Node) -> list[_Padding]:
    """Recognise `zeros.at[:, ::2, ::2].set(x)`, with which transposed convolutions are written by hand."""
    _, indices, updates = node.inputs
    numbers = node.params["dimension_numbers"]
    axes = numbers.scatter_dims_to_operand_dims
    other_axes = tuple(axis for axis in range(len(node.shape)) if axis not in axes)
    coordinates = indices.inputs if indices.op == "concatenate" else [indices]
    keeps_axes = numbers.inserted_window_dims == axes and numbers.update_window_dims == other_axes
    if not keeps_axes or len(coordinates) != len(axes) or len(indices.shape) != len(axes) + 1:
        return []
    if any(updates.shape[axis] != node.shape[axis] for axis in other_axes):
        return []

    paddings = [_Padding()] * len(node.shape)
    for position, (axis, coordinate) in enumerate(zip(axes, coordinates, strict=True)):
        is_spread = coordinate.op == "broadcast_in_dim" and coordinate.params["broadcast_dimensions"] == (position,)
        progression = _progression(coordinate.inputs[0]) if is_spread else None
        if progression is None or coordinate.inputs[0].shape != (updates.shape[axis],):
            return []
        start, step = progression
        last = derived(lambda start, step, count: start + step * (count - 1), start, step, updates.shape[axis])
        after = derived(lambda length, last: length - last - 1, node.shape[axis], last)
        if min(*start.values, *after.values) < 0 or min(step.values) < 1:
            return []
        paddings[axis] = _Padding(start, after, step)
    return paddings


def _progression(node: Node) -> tuple[Size, Size] | None:
    """Return `start` and `step` if a vector is `start + step * iota`."""
    if node.op == "iota":
        return _ZERO, ONE
    if node.op not in ("add", "mul") or node.inputs[0].op != "literal":
        return None
    number, inner = node.inputs[0].params["value"], _progression(node.inputs[1])
    if inner is None:
        return None
    start, step = inner
    if node.op == "add":
        return derived(np.add, start, number), step
    return Size.product([start, number]), Size.product([step, number])


def _is_zero(node: Node) -> bool:
    while node.op == "broadcast_in_dim":
        node = node.inputs[0]
    return node.op == "literal" and node.params["value"] == _ZERO

"""Padding, with amounts listed from the last axis backwards."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import autocast_float32
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.ops.choices import _chosen
from maxagent.migration.emitted.support.ops.sizes import per_axis

_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _autocast_for_padding(input: jax.Array, mode: str, rank: int) -> jax.Array:
    is_cast = mode == "replicate" or (mode == "reflect" and rank < 3)
    return autocast_float32(input, "cpu") if is_cast else input


def pad(input: jax.Array, pad: Sequence[int], mode: str = "constant", value: Any = None) -> jax.Array:
    """Pad the last axes by the amounts `pad`: (left, right, top, bottom, …). A negative amount crops."""
    input = _autocast_for_padding(input, mode, len(pad) // 2)
    amounts = [(int(before), int(after)) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    widths = [(0, 0)] * (input.ndim - len(amounts)) + amounts[::-1]
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    if mode == "constant":
        return jnp.pad(input, grown, constant_values=0 if value is None else value)[kept]
    if mode == "circular":
        return jnp.pad(input[kept], grown, "wrap")
    return jnp.pad(input, grown, _chosen("mode", mode, _PADDING_MODES))[kept]


class _Pad(Module):
    """The base of the padding layers. A subclass gives the number of axes and the mode."""

    _rank: int
    _mode = "constant"

    def __init__(self, padding: Any, value: float = 0.0, *, rngs: nnx.Rngs | None = None) -> None:
        self.padding, self.value = per_axis(padding, 2 * self._rank), value

    def __call__(self, input: jax.Array) -> jax.Array:
        return pad(input, self.padding, self._mode, self.value)


class ConstantPad1d(_Pad):
    """Pads `[..., length]` with `value`."""

    _rank = 1


class ConstantPad2d(_Pad):
    """Pads `[..., height, width]` with `value`."""

    _rank = 2


class ConstantPad3d(_Pad):
    """Pads `[..., depth, height, width]` with `value`."""

    _rank = 3


class ZeroPad1d(_Pad):
    """Pads `[..., length]` with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pads `[..., height, width]` with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pads `[..., depth, height, width]` with zeros."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads `[..., length]` with its mirror image."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads `[..., height, width]` with its mirror image."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads `[..., depth, height, width]` with its mirror image."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads `[..., length]` with copies of its edges."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads `[..., height, width]` with copies of its edges."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads `[..., depth, height, width]` with copies of its edges."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads `[..., length]` with its opposite side."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads `[..., height, width]` with its opposite side."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads `[..., depth, height, width]` with its opposite side."""

    _rank, _mode = 3, "circular"

"""Loads, stores and copies that do not fit the tiles of the memory that they address."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from maxagent.judge.cost_model.tpu import tiling
from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES
from maxagent.judge.worker.tpu.arrays import bits_of, is_numeric, packing_of
from maxagent.judge.worker.tpu.rules.divisibility import is_multiple
from maxagent.judge.worker.tpu.rules.kernel_body import LOADS, STORES, Operation, Value
from maxagent.judge.worker.tpu.rules.refusal import refusal

_TILED_SPACES = ("vmem", "hbm", "any")

_AxisRole = Literal["untiled", "rows", "columns"]


@dataclass(frozen=True)
class _Span:
    """What is taken along one axis, of the `length` that the axis has. A plain index takes one element."""

    length: int | None
    start: Value | int
    size: Value | int = 1
    stride: int = 1

    @property
    def has_computed_start(self) -> bool:
        return isinstance(self.start, Value) and not self.start.is_static

    @property
    def reaches_end(self) -> bool:
        return isinstance(self.start, int) and isinstance(self.size, int) and self.start + self.size == self.length


@dataclass(frozen=True)
class _Window:
    """One indexing of a reference. `rows` and `columns` are its spans along the tiled axes that it still has."""

    dtype: Any
    buffer_width: int
    tile_rows: int
    rows: _Span | None
    columns: _Span | None
    is_strided: bool

    @property
    def may_start_on_any_row(self) -> bool:
        """Rows of words lie one after another if a tile spans them, and a single one can be picked from any tile."""
        is_one_row = self.rows is not None and self.rows.size == 1
        return packing_of(self.dtype) == 1 and (self.buffer_width <= LANES or is_one_row)


class _AlignedAxis(NamedTuple):
    """An axis along which a span must respect tiles of `tile` elements. `name` is how messages call it."""

    name: str
    span: _Span
    tile: int


def check(operation: Operation) -> None:
    """Raise `Rejected` if the operation addresses memory in a way that the chip cannot."""
    if operation.name in LOADS | STORES:
        for window in _windows(*_accessed(operation)):
            _check_strides(operation, window)
            _check_computed_starts(operation, window)
    elif operation.name == "dma_start":
        source_and_destination = operation.params["tree"].unflatten(operation.operands)[:2]
        for end in source_and_destination:
            for window in _windows(*_unwrapped(end)):
                _check_copy(operation, window)


def _check_strides(operation: Operation, window: _Window) -> None:
    if not window.is_strided:
        return
    if window.columns is not None and window.columns.stride != 1:
        problem = "a TPU cannot load or store with a stride along the last axis"
        fix = "separate those columns outside the kernel, or bring them together with pltpu.roll and a mask"
    elif packing_of(window.dtype) > 1:
        problem = f"a TPU cannot load or store {window.dtype} with a stride"
        fix = "keep the buffer in a 32-bit type, or give the strided index an axis of its own"
    elif (width := window.buffer_width) > LANES:
        problem = f"a load or store with a stride needs a buffer of at most {LANES} columns, and this has {width}"
        fix = f"use a block of {LANES} columns, or give the strided index an axis of its own"
    else:
        return
    raise refusal("strided-slice", operation.line, problem, fix)


def _check_computed_starts(operation: Operation, window: _Window) -> None:
    """A constant start may lie anywhere, since the compiler then knows how far to shift the registers."""
    for axis, span, tile in _aligned_axes(window, window.tile_rows):
        if span.has_computed_start and not is_multiple(span.start, tile):
            problem = f"the compiler cannot prove that this index into the {axis} axis is a multiple of {tile}"
            fix = f"declare it with pl.multiple_of(index, {tile}) if it is, or else index an earlier axis or mask"
            raise refusal("slice-alignment", operation.line, problem, fix)


def _check_copy(operation: Operation, window: _Window) -> None:
    # The compiler lowers the tiles' height to suit a short copy, as far as the rows that share a word allow.
    height = window.rows.size if window.rows and isinstance(window.rows.size, int) else 1
    tile_rows = max(packing_of(window.dtype), math.gcd(height, window.tile_rows))
    for axis, span, tile in _aligned_axes(window, tile_rows):
        if span.size == span.length:
            continue
        if not is_multiple(span.start, tile):
            problem = f"a copy must start at a provable multiple of {tile} on the {axis} axis"
        elif not span.reaches_end and not is_multiple(span.size, tile):
            problem = f"a copy must take all of the {axis} axis, or a provable multiple of {tile}"
        else:
            continue
        fix = "copy whole tiles, declare computed bounds with pl.multiple_of, or slice an axis before the last two"
        raise refusal("slice-alignment", operation.line, problem, fix)


def _aligned_axes(window: _Window, tile_rows: int) -> Iterator[_AlignedAxis]:
    if window.columns is not None:
        yield _AlignedAxis("last", window.columns, LANES)
    if window.rows is not None and not window.may_start_on_any_row:
        yield _AlignedAxis("second to last", window.rows, tile_rows)


def _accessed(operation: Operation) -> tuple[Any, Sequence[Any]]:
    """The reference of a load or a store, and the transforms through which it is seen."""
    if "args_tree" in operation.params:
        reference, transforms, *_ = operation.params["args_tree"].unflatten(operation.operands)
        return reference, transforms
    first_index = 1 if operation.name in LOADS else 2  # A store has its value before its indices.
    return operation.operands[0], operation.params["tree"].unflatten(operation.operands[first_index:])


def _unwrapped(reference: Any) -> tuple[Any, Sequence[Any]]:
    """The reference at one end of a copy, and the transforms through which it is seen."""
    transforms: tuple[Any, ...] = ()
    while hasattr(reference, "transforms"):
        reference, transforms = reference.ref, (*reference.transforms, *transforms)
    return reference, transforms


def _windows(reference: Any, transforms: Sequence[Any]) -> Iterator[_Window]:
    """A window for each transform that indexes a tiled buffer. Bitcasts and reshapes change the later ones' tiles."""
    if not isinstance(reference, Value) or reference.space not in _TILED_SPACES:
        return
    if not reference.shape or not is_numeric(reference.dtype):
        return
    dtype, width = reference.dtype, reference.shape[-1]
    tile_rows = tiling.tile_rows(reference.shape[-2], bits_of(dtype)) if len(reference.shape) > 1 else 1
    roles = _axis_roles(len(reference.shape))
    for transform in transforms:
        if hasattr(transform, "indices"):
            spans = [_span(index, length) for index, length in zip(transform.indices, transform.shape, strict=True)]
            by_role = dict(zip(roles, spans, strict=True))
            is_strided = any(span.stride != 1 for span in spans)
            yield _Window(dtype, width, tile_rows, by_role.get("rows"), by_role.get("columns"), is_strided)
            roles = [role for role, index in zip(roles, transform.indices, strict=True) if _is_slice(index)]
        elif hasattr(transform, "dtype"):  # A bitcast packs or unpacks rows.
            repacked_rows = tile_rows * packing_of(transform.dtype) // packing_of(dtype)
            tile_rows, dtype = min(max(1, repacked_rows), SUBLANES), transform.dtype
        elif hasattr(transform, "shape"):  # After a reshape, the compiler chooses the tiles' height anew.
            width, tile_rows, roles = transform.shape[-1], packing_of(dtype), _axis_roles(len(transform.shape))
        else:
            return


def _axis_roles(rank: int) -> list[_AxisRole]:
    roles: list[_AxisRole] = ["untiled"] * rank
    roles += ["rows", "columns"]
    return roles[-rank:]


def _is_slice(index: Any) -> bool:
    return hasattr(index, "stride")


def _span(index: Any, length: Any) -> _Span:
    static_length = length if isinstance(length, int) else None
    if _is_slice(index):
        return _Span(static_length, _folded(index.start), _folded(index.size), index.stride)
    return _Span(static_length, _folded(index))


def _folded(index: Any) -> Value | int:
    """The index as a number, if it is a literal."""
    if not isinstance(index, Value):
        return int(index)
    return index if index.literal is None else int(index.literal)

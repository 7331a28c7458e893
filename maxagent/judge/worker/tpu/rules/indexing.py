"""Loads, stores and copies that do not fit the tiles of the memory that they address."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.judge.worker.tpu.rules import tiling
from maxagent.judge.worker.tpu.rules.dataflow import LOADS, STORES, Operation, Value
from maxagent.judge.worker.tpu.rules.divisibility import is_multiple
from maxagent.judge.worker.tpu.rules.refusal import refusal
from maxagent.judge.worker.tpu.units import LANES, SUBLANES

_TILED_SPACES = ("vmem", "hbm", "any")


@dataclass(frozen=True)
class _Span:
    """What is taken along one axis, of the `length` that it has. A plain index takes one element."""

    length: int | None
    start: Value | int
    size: Value | int = 1
    stride: int = 1

    @property
    def is_computed(self) -> bool:
        return isinstance(self.start, Value) and not self.start.is_static


@dataclass(frozen=True)
class _Window:
    """One indexing of a reference. `rows` and `columns` are its spans along the tiled axes that it still has."""

    dtype: Any
    width: int  # Of the whole buffer.
    row_tile: int
    rows: _Span | None
    columns: _Span | None
    is_strided: bool

    @property
    def may_start_on_any_row(self) -> bool:
        """Rows of words lie one after another if a tile spans them, and a single one can be picked from any tile."""
        is_one_row = self.rows is not None and self.rows.size == 1
        return tiling.packing(self.dtype) == 1 and (self.width <= LANES or is_one_row)


def check(operation: Operation) -> None:
    if operation.name in LOADS | STORES:
        reference, transforms = _accessed(operation)
        for window in _windows(reference, transforms):
            _check_strides(operation, window)
            _check_computed_starts(operation, window)
    elif operation.name == "dma_start":
        for end in operation.params["tree"].unflatten(operation.operands)[:2]:
            for window in _windows(*_unwrapped(end)):
                _check_copy(operation, window)


def _check_strides(operation: Operation, window: _Window) -> None:
    if not window.is_strided:
        return
    if window.columns is not None and window.columns.stride != 1:
        problem = "a TPU cannot load or store with a stride along the last axis"
        fix = "separate those columns outside the kernel, or bring them together with pltpu.roll and a mask"
    elif tiling.packing(window.dtype) > 1:
        problem = f"a TPU cannot load or store {window.dtype} with a stride"
        fix = "keep the buffer in a 32-bit type, or give the strided index an axis of its own"
    elif window.width > LANES:
        problem = (
            f"a load or store with a stride needs a buffer of at most {LANES} columns, and this has {window.width}"
        )
        fix = f"use a block of {LANES} columns, or give the strided index an axis of its own"
    else:
        return
    raise refusal("strided-slice", operation.line, problem, fix)


def _check_computed_starts(operation: Operation, window: _Window) -> None:
    """A constant start may lie anywhere, since the compiler then knows how far to shift the registers."""
    for axis, span, tile in _aligned_axes(window, window.row_tile):
        if span.is_computed and not is_multiple(span.start, tile):
            problem = f"the compiler cannot prove that this index into the {axis} axis is a multiple of {tile}"
            fix = f"declare it with pl.multiple_of(index, {tile}) if it is, or else index an earlier axis or mask"
            raise refusal("slice-alignment", operation.line, problem, fix)


def _check_copy(operation: Operation, window: _Window) -> None:
    # The compiler lowers the tiles' height to suit a short copy, as far as the rows that share a word allow.
    height = window.rows.size if window.rows and isinstance(window.rows.size, int) else 1
    row_tile = max(tiling.packing(window.dtype), math.gcd(height, window.row_tile))
    for axis, span, tile in _aligned_axes(window, row_tile):
        if span.size == span.length:
            continue
        reaches_end = (
            isinstance(span.start, int) and isinstance(span.size, int) and span.start + span.size == span.length
        )
        if not is_multiple(span.start, tile):
            problem = f"a copy must start at a provable multiple of {tile} on the {axis} axis"
        elif not reaches_end and not is_multiple(span.size, tile):
            problem = f"a copy must take all of the {axis} axis, or a provable multiple of {tile}"
        else:
            continue
        fix = "copy whole tiles, declare computed bounds with pl.multiple_of, or slice an axis before the last two"
        raise refusal("slice-alignment", operation.line, problem, fix)


def _aligned_axes(window: _Window, row_tile: int) -> Iterator[tuple[str, _Span, int]]:
    if window.columns is not None:
        yield "last", window.columns, LANES
    if window.rows is not None and not window.may_start_on_any_row:
        yield "second to last", window.rows, row_tile


def _accessed(operation: Operation) -> tuple[Any, Sequence[Any]]:
    """The reference of a load or a store, and the transforms through which it is seen."""
    if "args_tree" in operation.params:
        reference, transforms, *_ = operation.params["args_tree"].unflatten(operation.operands)
        return reference, transforms
    indices = operation.operands[1 if operation.name in LOADS else 2 :]
    return operation.operands[0], operation.params["tree"].unflatten(indices)


def _unwrapped(reference: Any) -> tuple[Any, Sequence[Any]]:
    transforms: tuple[Any, ...] = ()
    while hasattr(reference, "transforms"):
        reference, transforms = reference.ref, (*reference.transforms, *transforms)
    return reference, transforms


def _windows(reference: Any, transforms: Sequence[Any]) -> Iterator[_Window]:
    if not isinstance(reference, Value) or reference.space not in _TILED_SPACES or not reference.shape:
        return
    dtype, width = reference.dtype, reference.shape[-1]
    if not tiling.is_numeric(dtype):
        return
    row_tile = tiling.tile_rows(reference.shape[-2], dtype) if len(reference.shape) > 1 else 1
    roles = _roles(len(reference.shape))
    for transform in transforms:
        if hasattr(transform, "indices"):
            spans = [_span(index, length) for index, length in zip(transform.indices, transform.shape, strict=True)]
            tiled = dict(zip(roles, spans, strict=True))
            is_strided = any(span.stride != 1 for span in spans)
            yield _Window(dtype, width, row_tile, tiled.get("rows"), tiled.get("columns"), is_strided)
            roles = [role for role, index in zip(roles, transform.indices, strict=True) if hasattr(index, "stride")]
        elif hasattr(transform, "dtype"):  # A bitcast, which packs or unpacks rows.
            row_tile = max(1, row_tile * tiling.packing(transform.dtype) // tiling.packing(dtype))
            row_tile, dtype = min(row_tile, SUBLANES), transform.dtype
        elif hasattr(transform, "shape"):  # A reshape, after which the compiler chooses the tiles' height anew.
            width, row_tile, roles = transform.shape[-1], tiling.packing(dtype), _roles(len(transform.shape))
        else:
            return


def _roles(rank: int) -> list[str]:
    return [*["untiled"] * rank, "rows", "columns"][-rank:]


def _span(index: Any, length: Any) -> _Span:
    static_length = length if isinstance(length, int) else None
    if hasattr(index, "stride"):
        return _Span(static_length, _folded(index.start), _folded(index.size), index.stride)
    return _Span(static_length, _folded(index))


def _folded(index: Any) -> Value | int:
    if not isinstance(index, Value):
        return int(index)
    return index if index.literal is None else int(index.literal)

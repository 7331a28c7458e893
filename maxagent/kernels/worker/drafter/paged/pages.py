"""Reading an operand of a product as whole pages, gathered from a cache by a table."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter.fusion import DoesNotFit, require
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.paged.factors import Factor, Factors, Layout, flattened, layout_before
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term
from maxagent.kernels.worker.drafter.views import VIEWS

_SUBLANES = 8

# The orders of a cache's axes that a kernel can read as they are. The features always come last.
CacheOrder = Literal["page, position, head", "page, head, position", "head, page, position"]


@dataclass(frozen=True)
class Paging:
    """What the factors of gathered keys stand for. The values must agree. Keys are repeated along any other factor."""

    table: Term  # For each of the `sequences` and each `slot`, the index of a page.
    sequences: Factors
    heads: Factors  # It is empty if there is only one.
    slot: Factor
    position: Factor  # Within a page.


@dataclass(frozen=True)
class Cache:
    """An array of pages, and the axes that have each role in it."""

    node: Node
    page_axis: int
    position_axis: int
    head_axis: int | None
    feature_axis: int

    @property
    def order(self) -> CacheOrder:
        """The order in which the kernel takes its axes. If it is stored in another, XLA transposes it."""
        if self.node.shape[self.position_axis].full % _SUBLANES:  # Its pages would then end inside a tile.
            return "page, position, head"
        if self.head_axis is None or self.page_axis < self.head_axis < self.position_axis:
            return "page, head, position"
        return "head, page, position" if self.head_axis < self.page_axis else "page, position, head"

    @property
    def pages(self) -> Size:
        return self.node.shape[self.page_axis]

    @property
    def bytes_per_position(self) -> int:
        positions = self.pages.full * self.node.shape[self.position_axis].full
        return int(self.node.elements // positions * self.node.dtype.itemsize)

    def as_passed(self) -> Node:
        """Return it with four axes, in its `order`."""
        roles = {"page": self.page_axis, "position": self.position_axis, "head": self.head_axis}
        axes = [*(roles[role] for role in self.order.split(", ")), self.feature_axis]
        term = Term.of(self.node)
        labels = tuple(None if axis is None else term.labels[axis] for axis in axes)
        return term.arranged(labels, [ONE if axis is None else self.node.shape[axis] for axis in axes])


@dataclass(frozen=True)
class Pages:
    """Keys or values. They are every `head_step`-th head of a cache, so that both can lie in the same one."""

    cache: Cache
    first_head: int
    head_step: int


def gather_behind(node: Node) -> Node:
    """Return the gather of which the node is a view, perhaps in another float type."""
    while _only_rearranges(node):
        node = node.inputs[0]
    require(node.op == "gather" and node.dtype.name in ("bfloat16", "float32"))
    return node


def read_pages(operand: Node, layout: Layout, columns: Factors, features: Factors) -> tuple[Pages, Paging]:
    """Read a product's operand, which has that layout. The softmax runs over `columns`."""
    gather = gather_behind(operand)
    while operand is not gather:
        layout = layout_before(operand, layout) if operand.op in VIEWS else layout
        operand = operand.inputs[0]
    require(all(len(factors) <= 1 for factors in layout) and len(features) == 1)
    whole_axes, indices = _read_gather(gather, layout)

    positions = [factor for factor in columns if factor in whole_axes]
    slots = [factor for factor in columns if factor not in whole_axes]
    require(len(positions) == len(slots) == 1 and features[0] in whole_axes)
    page_axes = [axis for axis, index in indices.items() if slots[0] in index.labels]
    require(len(page_axes) == 1)
    table = indices.pop(page_axes[0])
    position_axis, feature_axis = whole_axes.pop(positions[0]), whole_axes.pop(features[0])

    # What is left can only be the heads, of which the gather takes either all or some.
    require(len(whole_axes) + len(indices) <= 1 and table.node.dtype == np.int32)
    heads, head_axis = tuple(whole_axes), next(iter([*whole_axes.values(), *indices]), None)
    first_head, head_step = 0, 1
    for axis, index in indices.items():
        heads = tuple(factor for factor in flattened(layout) if factor in index.labels)
        require(len(heads) == 1 and heads[0] not in table.labels)
        first_head, head_step = _as_range(index, gather.inputs[0].shape[axis], heads[0].size)

    cache = Cache(gather.inputs[0], page_axes[0], position_axis, head_axis, feature_axis)
    sequences = tuple(factor for factor in flattened(layout) if factor in table.labels and factor not in slots)
    return Pages(cache, first_head, head_step), Paging(table, sequences, heads, slots[0], positions[0])


def _only_rearranges(node: Node) -> bool:
    return node.op in VIEWS or (node.op == "convert_element_type" and node.is_float)


def _read_gather(gather: Node, layout: Layout) -> tuple[dict[Factor, int], dict[int, Term]]:
    """Return the long axes that a gather takes whole, by their factors, and the index along each of the others."""
    cache, numbers = gather.inputs[0], gather.params["dimension_numbers"]
    # A kernel clamps an index that is out of range, which will also do where the reference would give NaN.
    fill = gather.params["fill_value"]
    require(gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or fill is None or math.isnan(fill))
    require(not numbers.operand_batching_dims)

    kept_axes = [axis for axis in range(len(cache.shape)) if axis not in numbers.collapsed_slice_dims]
    whole_axes = {
        factor: axis for axis, offset in zip(kept_axes, numbers.offset_dims, strict=True) for factor in layout[offset]
    }
    require(all(factor.size == cache.shape[axis] for factor, axis in whole_axes.items()))

    batches = [factors for axis, factors in enumerate(layout) if axis not in numbers.offset_dims]
    labels = (*(factors[0] if factors else None for factors in batches), None)
    coordinates = dict(zip(numbers.start_index_map, _coordinates(gather.inputs[1]), strict=True))
    indexed_axes = [axis for axis in cache.long_axes if axis not in whole_axes.values()]
    require(all(axis in coordinates for axis in indexed_axes))
    return whole_axes, {axis: Term(coordinates[axis], labels).without_views() for axis in indexed_axes}


def _coordinates(indices: Node) -> list[Node]:
    """Return the arrays that a gather's indices join along their last axis."""
    is_joined = indices.op == "concatenate" and indices.params["dimension"] == len(indices.shape) - 1
    pieces = indices.inputs if is_joined else [indices]
    require(all(piece.shape[-1] == ONE for piece in pieces))
    return pieces


def _as_range(index: Term, length: Size, count: Size) -> tuple[int, int]:
    """Return the start and the step of `count` indices, which must be evenly spaced in an axis of that length."""
    start, step = _as_line(index)
    last = start + step * (np.array(count.values) - 1)
    require(start >= 0 and step > 0 and (last < np.array(length.values)).all())
    return start, step


def _as_line(index: Term) -> tuple[int, int]:
    """Return `start` and `step` if an index is `start + step * iota`."""
    node = index.node
    if node.op == "literal" and node.params["value"].is_fixed:
        return node.params["value"].full, 0
    if node.op == "iota" and index.labels[node.params["dimension"]]:
        return 0, 1
    if node.op in ("add", "mul"):
        (left_start, left_step), (right_start, right_step) = map(_as_line, index.operands())
        if node.op == "add":
            return left_start + right_start, left_step + right_step
        if not (left_step and right_step):
            return left_start * right_start, left_start * right_step + right_start * left_step
    raise DoesNotFit

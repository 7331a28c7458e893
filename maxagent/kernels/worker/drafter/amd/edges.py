"""Reading a causal or banded mask as straight edges, from which a kernel works out the blocks that it can skip."""

from collections.abc import Callable
from typing import NamedTuple

from maxagent.kernels.worker.drafter.attention import Attention
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS

_OPPOSITES = {"ge": "lt", "gt": "le", "le": "gt", "lt": "ge", "and": "or", "or": "and"}


class Linear(NamedTuple):
    """`per_row * row + per_column * column + constant`, where `constant` is an expression."""

    per_row: int
    per_column: int
    constant: str

    def plus(self, other: "Linear", factor: int) -> "Linear":
        constant = f"({self.constant}) {'+' if factor > 0 else '-'} ({other.constant})"
        per_row, per_column = self.per_row + factor * other.per_row, self.per_column + factor * other.per_column
        return Linear(per_row, per_column, self.constant if other.constant == "0" else constant)


class _NotStraight(Exception):
    """The mask is not an intersection of half-planes."""


def find_edges(attention: Attention, write_number: Callable[[Tile], str]) -> list[Linear]:
    """Return functions that are all at least zero exactly where a score is visible, or none if there are no such."""
    # Under a second mask a row may see nothing, and then averages over the columns that this one hides too.
    if attention.visible is None or any(tile.is_fill for tile in ancestors([attention.scores])):
        return []
    try:
        return _edges(attention.visible, attention.is_inverted, write_number)
    except _NotStraight:
        return []


def _edges(mask: Tile, is_inverted: bool, write_number: Callable[[Tile], str]) -> list[Linear]:
    op = _OPPOSITES.get(mask.op, mask.op) if is_inverted else mask.op
    if op == "not":
        return _edges(mask.inputs[0], not is_inverted, write_number)
    if op == "and":
        return [edge for side in mask.inputs for edge in _edges(side, is_inverted, write_number)]
    if op not in ("ge", "gt", "le", "lt"):
        raise _NotStraight
    larger, smaller = (_linear(side, write_number) for side in mask.inputs[:: 1 if op in ("ge", "gt") else -1])
    edge = larger.plus(smaller, -1)
    if not edge.per_column:
        raise _NotStraight
    return [edge.plus(Linear(0, 0, "1"), -1) if op in ("gt", "lt") else edge]


def _linear(tile: Tile, write_number: Callable[[Tile], str]) -> Linear:
    if tile.kind is not ValueKind.INT:
        raise _NotStraight
    if tile.op == "number":
        return Linear(0, 0, write_number(tile))
    if tile.op == "index" and tile.detail in (ROWS, COLUMNS):
        return Linear(int(tile.detail == ROWS), int(tile.detail == COLUMNS), "0")
    if tile.op in ("add", "sub"):
        left, right = (_linear(side, write_number) for side in tile.inputs)
        return left.plus(right, 1 if tile.op == "add" else -1)
    raise _NotStraight

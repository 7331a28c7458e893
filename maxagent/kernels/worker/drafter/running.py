"""Reductions of a product's rows that go one block of columns at a time, so that no whole row is ever held.

A sum, a maximum or a minimum runs as it is. A sum that needs an earlier reduction runs if that can be taken out of it:
`sum(w * (x - r))` is `sum(w * x) - r * sum(w)`, and `sum(exp(x - r))` is kept relative to the running maximum of `x`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from maxagent.kernels.worker.drafter.fusion import DoesNotFit, Region
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.tiles import Tile, TileFactory, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS

# For each reduction: the operation that joins two parts, the value that changes nothing, and a name for its state.
_PARTS = {
    "reduce_sum": ("add", 0.0, "running_sum"),
    "reduce_max": ("max", -math.inf, "running_max"),
    "reduce_min": ("min", math.inf, "running_min"),
}
_MAX_STATES = 8

_Weighting = Callable[[Tile], Tile]  # What a sum does to each of its terms, such as to mask it. It is linear.


@dataclass(frozen=True)
class State:
    """A number for each row, which is carried from one block of columns to the next."""

    noun: str
    initial: float
    previous: Tile
    updated: Tile


@dataclass(frozen=True)
class Running:
    """A region's reductions as states, and its outputs as they follow from the states after the last block."""

    states: list[State]
    outputs: list[Tile]


def find_running(region: Region) -> Running | None:
    """Return the running form of a region, if all its outputs are reductions of its product's rows that have one."""
    ops = {tile.op for tile in region.tiles()}
    if "product" not in ops or "second product" in ops or any(COLUMNS in tile.axes for tile in region.output_tiles()):
        return None
    builder = _Builder(region.sizes[COLUMNS])
    try:
        outputs = [builder.row_value(tile) for tile in region.output_tiles()]
    except DoesNotFit:
        return None
    return Running(list(builder.states.values()), outputs)


def _needs_reduction(tile: Tile) -> bool:
    return any(source.op in REDUCTIONS for source in ancestors([tile]))


def _unweighted(term: Tile) -> Tile:
    return term


class _Builder:
    """Makes the states of one region. Its methods raise `DoesNotFit` for what needs a whole row."""

    def __init__(self, columns: Size) -> None:
        self._columns = columns
        self._tiles = TileFactory()
        self._row_values: dict[Tile, Tile] = {}
        self.states: dict[tuple[str, Tile], State] = {}

    def row_value(self, tile: Tile) -> Tile:
        """Return a tile that has no columns, computed from the states."""
        if tile not in self._row_values:
            self._row_values[tile] = self._new_row_value(tile) if _needs_reduction(tile) else tile
        return self._row_values[tile]

    def _new_row_value(self, tile: Tile) -> Tile:
        if tile.op == "reduce_sum":
            return self._sum(tile.inputs[0], _unweighted)
        if tile.op not in REDUCTIONS:
            return self._tiles.make(tile.op, list(map(self.row_value, tile.inputs)), tile.kind, tile.detail)
        if _needs_reduction(tile.inputs[0]):
            raise DoesNotFit
        return self._state(tile.op, tile.inputs[0]).updated

    def _sum(self, term: Tile, weigh: _Weighting) -> Tile:
        """Return the sum of `weigh(term)` along each row."""
        if COLUMNS not in term.axes:
            return self._sum_of_row_value(self.row_value(term), weigh)
        if not _needs_reduction(term):
            return self._state("reduce_sum", weigh(term)).updated
        if term.op in ("add", "add_any", "sub", "neg"):
            return self._make(term.op, *(self._sum(source, weigh) for source in term.inputs))
        if term.op == "exp":
            return self._sum_of_exponentials(term.inputs[0], weigh)
        if term.op in ("mul", "div", "select_n"):
            return self._sum_of_weighted(term, weigh)
        raise DoesNotFit

    def _sum_of_row_value(self, value: Tile, weigh: _Weighting) -> Tile:
        weights = weigh(self._number(1.0))
        if COLUMNS not in weights.axes:
            return self._make("mul", weigh(value), self._tiles.make("number", (), ValueKind.FLOAT, self._columns))
        total = self._state("reduce_sum", weights).updated
        zero = self._number(0.0)
        is_unused = self._tiles.make("eq", [total, zero], ValueKind.BOOL)  # A masked row's value may be infinite.
        return self._make("select_n", is_unused, self._make("mul", value, total), zero)

    def _sum_of_weighted(self, term: Tile, weigh: _Weighting) -> Tile:
        """Sum a product, a quotient or a masked value, in which one operand varies and the others weigh it."""
        operands = term.inputs
        candidates = {"mul": (0, 1), "div": (0,), "select_n": (1, 2)}[term.op]
        for position in candidates:
            varying, others = operands[position], operands[:position] + operands[position + 1 :]
            if term.op == "select_n" and others[1].number != 0:
                continue

            def apply(value: Tile, others: tuple[Tile, ...] = others, position: int = position) -> Tile:
                return self._make(term.op, *others[:position], value, *others[position:])

            if not any(map(_needs_reduction, others)):
                return self._sum(varying, lambda value: weigh(apply(value)))
            if not any(COLUMNS in other.axes for other in others):
                return apply(self._sum(varying, weigh), tuple(map(self.row_value, others)))
        raise DoesNotFit

    def _sum_of_exponentials(self, exponent: Tile, weigh: _Weighting) -> Tile:
        offsets = []
        while exponent.op == "sub" and COLUMNS not in exponent.inputs[1].axes and _needs_reduction(exponent):
            exponent, offset = exponent.inputs
            offsets.append(self.row_value(offset))
        if _needs_reduction(exponent):
            raise DoesNotFit

        peak = self._state("reduce_max", exponent)
        if weigh is not _unweighted and offsets[-1] is not peak.updated:
            raise DoesNotFit  # A term that the weights hide could set the maximum, and make the others underflow.
        is_finite = self._tiles.make("is_finite", [peak.updated], ValueKind.BOOL)
        shift = self._make("select_n", is_finite, self._number(0.0), peak.updated)
        terms = weigh(self._make("exp", self._make("sub", exponent, shift)))
        total = self._state("reduce_sum", terms, decay=self._make("exp", self._make("sub", peak.previous, shift)))
        if offsets == [peak.updated]:
            return total.updated
        remainder = peak.updated
        for offset in reversed(offsets):
            remainder = self._make("sub", remainder, offset)
        return self._make("mul", total.updated, self._make("exp", remainder))

    def _state(self, op: str, operand: Tile, decay: Tile | None = None) -> State:
        """Return the state of a reduction. At each block, what it holds is first multiplied by `decay`."""
        if (op, operand) not in self.states:
            if len(self.states) == _MAX_STATES:
                raise DoesNotFit
            join, initial, noun = _PARTS[op]
            previous = Tile("state", (), ValueKind.FLOAT, frozenset({ROWS}))
            inside = self._make("within columns", operand, self._number(initial))
            part = self._tiles.make(op, [inside], ValueKind.FLOAT, axes=inside.axes - {COLUMNS})
            kept = self._make("mul", previous, decay) if decay else previous
            self.states[op, operand] = State(noun, initial, previous, self._make(join, kept, part))
        return self.states[op, operand]

    def _make(self, op: str, *inputs: Tile) -> Tile:
        return self._tiles.make(op, inputs, ValueKind.FLOAT)

    def _number(self, value: float) -> Tile:
        return self._tiles.make("number", (), ValueKind.FLOAT, Size((value,)))

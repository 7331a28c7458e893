"""Finding the positional masks outside which some tiles are zero, however the reference applies them."""

from collections.abc import Sequence
from typing import NamedTuple

from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.tiles import Tile, TileFactory, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS

_KEEP_ZERO = ("abs", "neg", "square", "sqrt", "tanh", "relu", "silu")


class Mask(NamedTuple):
    """A condition on positions, and the value that it has where a key is visible."""

    condition: Tile
    when_visible: bool


def is_pairwise(tile: Tile) -> bool:
    """Whether the tile has a value for each query and key."""
    return tile.axes >= {ROWS, COLUMNS}


def take_out_masks(terms: list[Tile], factory: TileFactory) -> tuple[list[Mask], list[Tile]]:
    """Return the masks that make all the terms zero, and the terms as they are where all those masks show them."""
    masks = []
    while mask := _find_mask(terms, factory):
        masks.append(mask)
        terms = _assuming(terms, mask.condition, mask.when_visible, factory)
    return masks, terms


def _find_mask(terms: list[Tile], factory: TileFactory) -> Mask | None:
    for tile in reversed(_pairwise_steps(terms)):  # A band is found before its two edges.
        if tile.kind is ValueKind.BOOL and tile.is_of_indices:
            for when_visible in (True, False):
                if all(term.number == 0 for term in _assuming(terms, tile, not when_visible, factory)):
                    return Mask(tile, when_visible)
    return None


def _pairwise_steps(terms: list[Tile]) -> list[Tile]:
    def is_step(tile: Tile) -> bool:
        return is_pairwise(tile) and tile.op not in ("product", "load")

    return list(filter(is_step, ancestors(terms, lambda tile: tile.inputs if is_step(tile) else ())))


def _assuming(terms: list[Tile], condition: Tile, value: bool, factory: TileFactory) -> list[Tile]:
    """Return the terms as they are where the condition has that value."""
    changed = {condition: _number(value, ValueKind.BOOL, factory)}
    for tile in _pairwise_steps(terms):
        if tile is not condition and any(source in changed for source in tile.inputs):
            inputs = [changed.get(source, source) for source in tile.inputs]
            changed[tile] = _folded(tile, inputs, factory) or factory.make(tile.op, inputs, tile.kind, tile.detail)
    return [changed.get(term, term) for term in terms]


def _folded(tile: Tile, inputs: Sequence[Tile], factory: TileFactory) -> Tile | None:
    """Return what the tile comes to with other inputs, if their numbers decide that. Any other input is finite."""
    numbers = [source.number for source in inputs]
    zero = _number(0, tile.kind, factory)
    match tile.op:
        case "select_n" if numbers[0] is not None:
            return inputs[1 + numbers[0]]
        case "not" if numbers[0] is not None and tile.kind is ValueKind.BOOL:
            return _number(not numbers[0], tile.kind, factory)
        case "sub" if None not in numbers:
            return _number(numbers[0] - numbers[1], tile.kind, factory)
        case "mul" | "and" if 0 in numbers:
            return zero
        case "mul" if 1 in numbers:
            return inputs[1 - numbers.index(1)]
        case "and" if 1 in numbers and tile.kind is ValueKind.BOOL:
            return inputs[1 - numbers.index(1)]
        case "div" if numbers[0] == 0:
            return zero
        case "exp" | "exp2" if inputs[0].is_fill:
            return zero
        case "max" | "min" if numbers == [0, 0]:
            return zero
        case "integer_pow" if numbers == [0] and tile.detail > 0:
            return zero
    return zero if tile.op in _KEEP_ZERO and numbers == [0] else None


def _number(value: float, kind: ValueKind, factory: TileFactory) -> Tile:
    return factory.make("number", (), kind, Size((kind.value(value),)))

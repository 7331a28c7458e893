"""Proving that one matrix, the state, can stand for all the keys and values before a chunk of queries.

That holds for causal weights of the form `(q[i] @ k[j]) * a[i] * b[j] * decay(i, j)`, if
`decay(i, j) = decay(i, t) * decay(t, j)` for every `t` between. A kernel takes `t` at the end of a chunk, and evaluates
the reference's own expression there. Each factor is then an element of the reference's matrix of decays, so none
overflows where that does not, as `exp(c[i]) * exp(-c[j])` would.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.linear_attention.masks import Mask, is_pairwise
from maxagent.kernels.worker.drafter.linear_attention.reading import Factor, LinearAttention
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


@dataclass(frozen=True)
class Chunks:
    """What multiplies the first product in a chunked attention's weights."""

    per_query: list[Factor]
    per_key: list[Factor]
    decays: list[Factor]
    levels: dict[Tile, Tile]  # Each vector that the decays read at a query's position, and at a key's.


def find_chunks(attention: LinearAttention, region: Region) -> Chunks | None:
    """Return the chunked form, if there is one."""
    is_causal = len(attention.masks) == 1 and _is_causal(attention.masks[0])
    sums_are_linear = all(term is attention.weights for term in attention.sums.values())
    if not is_causal or not sums_are_linear or region.sizes[ROWS] != region.sizes[COLUMNS]:
        return None
    factors = list(_factors(attention.weights, "mul"))
    if ("mul", attention.product) not in factors:
        return None
    factors.remove(("mul", attention.product))
    decays = [(op, tile) for op, tile in factors if is_pairwise(tile)]
    if not all(op == "mul" and _is_decay(tile) for op, tile in decays):
        return None

    loads = [tile for tile in ancestors([tile for _, tile in decays]) if tile.op == "load"]
    return Chunks(
        per_query=[(op, tile) for op, tile in factors if COLUMNS not in tile.axes],
        per_key=[(op, tile) for op, tile in factors if tile.axes == {COLUMNS}],
        decays=decays,
        levels={at_query: at_key for at_query in loads for at_key in loads if _are_twin_loads(at_query, at_key)},
    )


def _factors(tile: Tile, op: str) -> Iterator[Factor]:
    if op == "mul" and tile.op in ("mul", "div") and is_pairwise(tile) and tile.kind is ValueKind.FLOAT:
        yield from _factors(tile.inputs[0], "mul")
        yield from _factors(tile.inputs[1], tile.op)
    else:
        yield op, tile


def _is_causal(mask: Mask) -> bool:
    """Whether it shows all earlier keys and no later one. It may show or hide a query's own."""
    compare = _COMPARISONS.get(mask.condition.op)
    if compare is None:
        return False
    left, right = map(_coefficients, mask.condition.inputs)
    per_row, per_column, constant = left - right
    if per_row != -per_column:
        return False
    shows_earlier, shows_later = (compare(per_row * gap + constant, 0) == mask.when_visible for gap in (1, -1))
    return bool(shows_earlier and not shows_later)


def _coefficients(tile: Tile) -> np.ndarray:
    """Return `a`, `b` and `c` if the tile is `a * row + b * column + c`, and otherwise NaNs."""
    match tile.op:
        case "number" if tile.number is not None:
            return np.array([0, 0, tile.number], float)
        case "index":
            return np.array([tile.detail == ROWS, tile.detail == COLUMNS, 0], float)
        case "convert" if tile.kind is ValueKind.FLOAT:
            return _coefficients(tile.inputs[0])
        case "neg":
            return -_coefficients(tile.inputs[0])
        case "add" | "sub":
            left, right = map(_coefficients, tile.inputs)
            return np.asarray(left + right if tile.op == "add" else left - right)
    return np.full(3, np.nan)


def _is_decay(tile: Tile) -> bool:
    if tile.op == "pow":
        base, exponent = tile.inputs
        return not base.axes and _is_difference(exponent)
    return tile.op in ("exp", "exp2") and _is_difference(tile.inputs[0])


def _is_difference(tile: Tile) -> bool:
    """Whether it is `f(row) - f(column)` for some `f`, wherever the column is not after the row."""
    inputs = tile.inputs
    if tile.op == "sub" and (_are_twins(*inputs) or _are_twins(*reversed(inputs))):
        return True
    match tile.op:
        case "neg" | "add" | "sub":
            return all(map(_is_difference, inputs))
        case "convert":
            return tile.kind is ValueKind.FLOAT and _is_difference(inputs[0])
        case "mul":
            return any(_is_difference(value) and not scale.axes for value, scale in (inputs, inputs[::-1]))
        case "div":
            return tile.kind is ValueKind.FLOAT and _is_difference(inputs[0]) and not inputs[1].axes
        case "abs":
            return tuple(_coefficients(inputs[0])) in ((1, -1, 0), (-1, 1, 0))
        case "max":
            return {tuple(_coefficients(source)) for source in inputs} == {(1, -1, 0), (0, 0, 0)}
    return False


def _are_twins(at_query: Tile, at_key: Tile) -> bool:
    """Whether they are the same function, of the row and of the column."""
    if not at_query.axes:
        return at_query is at_key
    if at_query.axes != {ROWS} or at_key.axes != {COLUMNS} or (at_query.op, at_query.kind) != (at_key.op, at_key.kind):
        return False
    if at_query.op == "load":
        return _are_twin_loads(at_query, at_key)
    if at_query.op == "index":
        return True
    return at_query.detail == at_key.detail and all(map(_are_twins, at_query.inputs, at_key.inputs))


def _are_twin_loads(at_query: Tile, at_key: Tile) -> bool:
    if at_query.axes != {ROWS} or at_query.kind is not ValueKind.FLOAT:
        return False
    mirrored = tuple(COLUMNS if label == ROWS else label for label in at_query.detail.labels)
    return at_query.detail.node is at_key.detail.node and mirrored == at_key.detail.labels

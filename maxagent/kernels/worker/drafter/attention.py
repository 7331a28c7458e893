"""Recognising a softmax between two products, which a kernel can compute without ever holding a whole row."""

import dataclasses
import math
from dataclasses import dataclass

from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.tiles import Tile
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH

_DEEPEST_HEAD = 1024


@dataclass(frozen=True)
class Attention:
    """The tiles of an attention. `visible` and the next two are set only if positions alone hide some scores."""

    product: Tile  # Queries times keys.
    weighted: Tile  # Weights times values.
    scores: Tile  # What the softmax takes, before any such mask that is its last step.
    visible: Tile | None = None
    is_inverted: bool = False  # `visible` is true for what is hidden.
    fill: Tile | None = None  # The score of what is hidden, or None if `scores` adds one itself.
    zeroes_empty_rows: bool = False  # A row of minus infinities gives zeros, and not NaN.


@dataclass(frozen=True)
class Mask:
    """`where(condition, scores, fill)`, or if it `is_inverted`, `where(condition, fill, scores)`."""

    scores: Tile
    condition: Tile
    is_inverted: bool
    fill: Tile


def attention_products(region: Region) -> tuple[Tile, Tile] | None:
    """Return the region's first and second product, if it has one of each and a head is short enough to hold."""
    tiles = region.tiles()
    first_products = [tile for tile in tiles if tile.op == "product"]
    second_products = [tile for tile in tiles if tile.op == "second product"]
    if len(first_products) != 1 or len(second_products) != 1 or region.sizes[DEPTH].full > _DEEPEST_HEAD:
        return None
    return first_products[0], second_products[0]


def find_attention(region: Region) -> Attention | None:
    """Return the region's attention, if it is one and nothing else in it needs a whole row of scores."""
    products = attention_products(region)
    if products is None:
        return None
    product, weighted = products

    guarded = _guarded_softmax_operand(weighted.inputs[0])
    scores = guarded or softmax_operand(weighted.inputs[0])
    if scores is None or any(tile.op in REDUCTIONS for tile in ancestors([scores])):
        return None
    epilogue = ancestors(region.output_tiles(), lambda tile: () if tile is weighted else tile.inputs)
    if any(COLUMNS in tile.axes for tile in epilogue):
        return None

    fill: Tile | None
    attention = Attention(product, weighted, scores, zeroes_empty_rows=guarded is not None)
    if (mask := split_mask(scores)) and mask.condition.is_of_indices:
        scores, fill = mask.scores, mask.fill
    elif mask := _infinite_mask(scores):
        fill = mask.fill
    elif mask := _added_mask(scores):
        fill = None
    else:
        return attention
    return dataclasses.replace(
        attention, scores=scores, visible=mask.condition, is_inverted=mask.is_inverted, fill=fill
    )


def _infinite_mask(scores: Tile) -> Mask | None:
    """Return a positional mask whose scores are minus infinity, whatever other masks and biases are applied too."""
    if scores.op == "add":
        return next(filter(None, map(_infinite_mask, scores.inputs)), None)
    mask = split_mask(scores)
    if mask is None or mask.fill.number != -math.inf:
        return None
    joint = "or" if mask.is_inverted else "and"
    for condition in reversed(ancestors([mask.condition], lambda tile: tile.inputs if tile.op == joint else ())):
        if condition.is_of_indices and condition.axes:
            return dataclasses.replace(mask, condition=condition)
    return _infinite_mask(mask.scores)


def _added_mask(scores: Tile) -> Mask | None:
    """Return the mask of `scores + where(condition, 0, fill)`, if it follows from positions."""
    masks = filter(None, map(split_mask, scores.inputs if scores.op == "add" else ()))
    return next((mask for mask in masks if mask.scores.number == 0 and mask.condition.is_of_indices), None)


def split_mask(tile: Tile) -> Mask | None:
    """Return the parts of a tile that chooses between scores and a fill."""
    if tile.op == "select_n":
        condition, if_false, if_true = tile.inputs
        if if_false.is_fill:
            return Mask(if_true, condition, is_inverted=False, fill=if_false)
        if if_true.is_fill:
            return Mask(if_false, condition, is_inverted=True, fill=if_true)
    return None


def softmax_operand(weights: Tile) -> Tile | None:
    """Return `x` if `weights` is `exp(x - max(x)) / sum(exp(x - max(x)))`."""
    softmax = _split_softmax(weights)
    return softmax.scores if softmax and softmax.is_peak(softmax.peak) and softmax.is_total(softmax.total) else None


def _guarded_softmax_operand(weights: Tile) -> Tile | None:
    """Return `x` if `weights` is its softmax, but for zeros in a row that is all minus infinity."""
    if weights.op == "select_n":
        for softmax in filter(None, map(_split_softmax, weights.inputs[1:])):
            chosen, number = softmax.unless_empty(weights)
            if number == 0:
                return softmax_operand(chosen) or _guarded_softmax_operand(chosen)
    parts = _split_softmax(weights)
    if parts is None:
        return None
    peak, peak_if_empty = parts.unless_empty(_without_stop_gradient(parts.peak))
    total, total_if_empty = parts.unless_empty(parts.total)
    if total.op == "max" and 0 < (total.inputs[1].number or 0) <= 1:  # Any other row's sum is at least 1.
        total, total_if_empty = total.inputs[0], total.inputs[1].number
    gives_zeros = peak_if_empty is not None and math.isfinite(peak_if_empty) and (total_if_empty or 0) > 0
    return parts.scores if gives_zeros and parts.is_peak(peak) and parts.is_total(total) else None


@dataclass(frozen=True)
class _Softmax:
    """`exponential / total`, where `exponential` is `exp(scores - peak)`. The peak and the total may be anything."""

    scores: Tile
    peak: Tile
    exponential: Tile
    total: Tile

    def is_peak(self, tile: Tile) -> bool:
        """Whether it is each row's largest score. A softmax has the same gradient whether or not that has one."""
        tile = _without_stop_gradient(tile)
        return tile.op == "reduce_max" and self.scores in (tile.inputs[0], _without_stop_gradient(tile.inputs[0]))

    def is_total(self, tile: Tile) -> bool:
        return tile.op == "reduce_sum" and tile.inputs[0] is self.exponential

    def unless_empty(self, tile: Tile) -> tuple[Tile, float | None]:
        """Split `where(the row sees nothing, number, value)` into its value and number. Any other tile has none."""
        if tile.op == "select_n":
            condition, *cases = tile.inputs
            if (if_empty := self._if_empty(condition)) is not None and cases[if_empty].number is not None:
                return cases[not if_empty], cases[if_empty].number
        return tile, None

    def _if_empty(self, condition: Tile) -> bool | None:
        """Return a condition's value for the rows that see nothing, if it has the other value for all others."""
        if condition.op == "is_finite" and self.is_peak(condition.inputs[0]):
            return False
        if condition.op in ("eq", "ne", "gt"):
            tested, bound = condition.inputs
            if (bound.number == -math.inf and self.is_peak(tested)) or (bound.number == 0 and self.is_total(tested)):
                return condition.op == "eq"
        return None


def _split_softmax(weights: Tile) -> _Softmax | None:
    if weights.op != "div":
        return None
    exponential, total = weights.inputs
    if exponential.op != "exp" or exponential.inputs[0].op != "sub":
        return None
    scores, peak = exponential.inputs[0].inputs
    return _Softmax(scores, peak, exponential, total)


def _without_stop_gradient(tile: Tile) -> Tile:
    return _without_stop_gradient(tile.inputs[0]) if tile.op == "stop_gradient" else tile

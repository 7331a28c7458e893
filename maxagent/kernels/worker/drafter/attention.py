"""Recognising a softmax between two products, which a kernel can compute without ever holding a whole row."""

from dataclasses import dataclass

from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.tiles import Tile
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH

_DEEPEST_HEAD = 1024


@dataclass(frozen=True)
class Attention:
    """The tiles of an attention. The last three are set only if there is a mask that follows from positions alone."""

    product: Tile  # Queries times keys.
    weighted: Tile  # Weights times values.
    scores: Tile  # What the softmax takes, before any such mask.
    visible: Tile | None = None
    is_inverted: bool = False  # `visible` is true for what is hidden.
    fill: Tile | None = None  # The score of what is hidden.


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

    scores = softmax_operand(weighted.inputs[0])
    if scores is None or any(tile.op in REDUCTIONS for tile in ancestors([scores])):
        return None
    epilogue = ancestors(region.output_tiles(), lambda tile: () if tile is weighted else tile.inputs)
    if any(COLUMNS in tile.axes for tile in epilogue):
        return None

    if (mask := split_mask(scores)) and mask.condition.is_of_indices:
        return Attention(product, weighted, mask.scores, mask.condition, mask.is_inverted, mask.fill)
    return Attention(product, weighted, scores)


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
    if weights.op != "div":
        return None
    exponential, total = weights.inputs
    if exponential.op != "exp" or total.op != "reduce_sum" or total.inputs[0] is not exponential:
        return None
    shifted = exponential.inputs[0]
    if shifted.op != "sub":
        return None
    scores, peak = shifted.inputs
    return scores if peak.op == "reduce_max" and peak.inputs[0] is scores else None

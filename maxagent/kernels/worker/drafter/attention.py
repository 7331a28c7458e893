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
    """`visible` is a mask that follows from positions alone, and `scores` and `fill` are what it chooses between."""

    product: Tile
    weighted: Tile
    scores: Tile
    visible: Tile | None = None
    is_inverted: bool = False
    fill: Tile | None = None


def find_attention(region: Region) -> Attention | None:
    tiles = region.tiles()
    products, seconds = ([one for one in tiles if one.op == op] for op in ("product", "second product"))
    if len(products) != 1 or len(seconds) != 1 or region.sizes[DEPTH].full > _DEEPEST_HEAD:
        return None
    scores = _softmax_operand(seconds[0].inputs[0])
    if scores is None or any(one.op in REDUCTIONS for one in ancestors([scores])):
        return None
    roots = [region.fused[node].tile for node in region.outputs]
    after = ancestors(roots, lambda tile: () if tile is seconds[0] else tile.inputs)
    if any(COLUMNS in one.axes for one in after):
        return None
    if scores.op == "select_n" and scores.inputs[0].is_of_indices:
        mask, otherwise, chosen = scores.inputs
        if otherwise.is_fill or chosen.is_fill:
            kept, fill = (chosen, otherwise) if otherwise.is_fill else (otherwise, chosen)
            return Attention(products[0], seconds[0], kept, mask, not otherwise.is_fill, fill)
    return Attention(products[0], seconds[0], scores)


def _softmax_operand(weights: Tile) -> Tile | None:
    if weights.op != "div":
        return None
    exponential, total = weights.inputs
    if exponential.op != "exp" or total.op != "reduce_sum" or total.inputs[0] is not exponential:
        return None
    if (shifted := exponential.inputs[0]).op != "sub":
        return None
    scores, peak = shifted.inputs
    return scores if peak.op == "reduce_max" and peak.inputs[0] is scores else None

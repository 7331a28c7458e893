"""Folding a product's batch axes into its rows, as `x[batch, seq, k] @ w[k, n]` is one product of `batch * seq` rows.

Blocks can then be longer than a sequence, and no operand is transposed to bring a short axis to the front.
"""

from dataclasses import replace

from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.sizes import ONE, Size, Unexplained, formula
from maxagent.kernels.worker.drafter.terms import Term
from maxagent.kernels.worker.drafter.tiles import Tile
from maxagent.kernels.worker.drafter.views import ROWS, Axis


def fold_batches(region: Region) -> None:
    """Fold them in place, if nothing in the region tells a batch from a row."""
    tiles = region.tiles()
    anchor = next(iter(region.fused.values()))
    folded = {axis: region.sizes[axis] for axis in anchor.labels if axis and (axis.is_batch or axis == ROWS)}
    rows = Size.product(folded.values())
    sizes = {axis: size for axis, size in region.sizes.items() if axis not in folded} | {ROWS: rows}
    has_product = anchor.tile.op == "product"
    if not has_product or not region.batches or region.sizes[ROWS] == ONE:
        return
    if not all(_can_be_folded(tile, folded, sizes) for tile in tiles):
        return
    for load in tiles:
        if load.op == "load" and ROWS in load.axes:
            operand = Term(load.detail.node, load.detail.labels)
            others = {axis: size for axis, size in operand.sizes.items() if axis not in folded}
            node = operand.spread(folded | others).node.reshaped([rows, *others.values()])
            load.detail = replace(load.detail, node=node, labels=(ROWS, *others))
    region.sizes, region.batches, region.folded = sizes, [], folded


def _can_be_folded(tile: Tile, folded: dict[Axis, Size], sizes: dict[Axis, Size]) -> bool:
    if tile.op == "load":
        axes = {axis for axis in tile.detail.labels if axis and (axis.is_batch or axis == ROWS)}
        return not axes or axes == folded.keys()
    if tile.op == "number":  # It may follow from the length of a sequence, which the kernel would no longer know.
        try:
            formula(tile.detail, {size: axis.name for axis, size in sizes.items()})
        except Unexplained:
            return False
    return not (tile.op == "index" and tile.detail == ROWS)

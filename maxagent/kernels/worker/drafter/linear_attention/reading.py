"""Recognising weights between two products that need, of their whole row, only some sums to divide by."""

from dataclasses import dataclass

from maxagent.kernels.worker.drafter.attention import attention_products
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, Region
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.linear_attention.masks import Mask, is_pairwise, take_out_masks
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.tiles import Tile, TileFactory
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS, batch_axes

Factor = tuple[str, Tile]  # `mul` or `div`, and its second operand.


@dataclass(frozen=True)
class LinearAttention:
    """The tiles of an attention without a softmax. `weights` and the summed terms are zero where a mask hides them."""

    product: Tile  # Queries times keys.
    weighted: Tile  # The reference's second product.
    weights: Tile  # Without the masks and the normalisers.
    masks: list[Mask]
    sums: dict[Tile, Tile]  # For each sum along the keys, its term without the masks.
    normalisers: list[Factor]  # They need those sums, and so are applied after the second product.


def read_linear_attention(region: Region) -> LinearAttention:
    """Return the region's form, or raise `DoesNotFit`."""
    products = attention_products(region)
    if products is None:
        raise DoesNotFit
    product, weighted = products

    factory = TileFactory()
    weights, normalisers = _without_normalisers(weighted.inputs[0], factory)
    sums = [tile for tile in region.tiles() if tile.op in REDUCTIONS and COLUMNS in tile.inputs[0].axes]
    if any(total.op != "reduce_sum" or _needs_whole_row(total.inputs[0]) for total in sums):
        raise DoesNotFit
    after_the_keys = [*region.output_tiles(), *(scale for _, scale in normalisers)]
    epilogue = ancestors(after_the_keys, lambda tile: () if tile is weighted or tile in sums else tile.inputs)
    if any(COLUMNS in tile.axes for tile in epilogue):
        raise DoesNotFit

    masks, (weights, *terms) = take_out_masks([weights, *(total.inputs[0] for total in sums)], factory)
    # For an MLP, even one with a norm inside, a matmul's kernel has better blocks.
    has_own_values = bool(batch_axes(weighted.inputs[1].detail.labels)) or region.sizes[ROWS] == region.sizes[COLUMNS]
    is_attention = masks or (sums and has_own_values)
    if not is_attention or not all(map(is_pairwise, (weights, *terms))):
        raise DoesNotFit
    return LinearAttention(product, weighted, weights, masks, dict(zip(sums, terms, strict=True)), normalisers)


def _needs_whole_row(tile: Tile) -> bool:
    return any(source.op in (*REDUCTIONS, "second product") for source in ancestors([tile]))


def _without_normalisers(weights: Tile, factory: TileFactory) -> tuple[Tile, list[Factor]]:
    """Split off the factors and divisors that need a whole row."""
    if not _needs_whole_row(weights):
        return weights, []
    for position in {"mul": (0, 1), "div": (0,)}.get(weights.op, ()):
        varying, other = weights.inputs[position], weights.inputs[1 - position]
        if COLUMNS not in other.axes:
            rest, normalisers = _without_normalisers(varying, factory)
            return rest, [*normalisers, (weights.op, other)]
        if COLUMNS in varying.axes and not _needs_whole_row(other):
            rest, normalisers = _without_normalisers(varying, factory)
            return factory.make(weights.op, [rest, other], weights.kind), normalisers
    raise DoesNotFit

"""Recognising a product, elementwise steps and a second product, which can add up one block of columns at a time.

The wide array between the two products, such as a feed-forward layer's activations, then never leaves VMEM.
"""

from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.tiles import Tile
from maxagent.kernels.worker.drafter.views import COLUMNS

WIDEST_CHAIN = 8192  # A block of the second product's whole rows is accumulated in VMEM.


def find_chain(region: Region) -> Tile | None:
    """Return the region's second product, if nothing before it needs a whole row and nothing after it has columns."""
    tiles = region.tiles()
    second = next((tile for tile in tiles if tile.op == "second product"), None)
    if second is None:
        return None
    before = ancestors(second.inputs)
    after = ancestors(region.output_tiles(), lambda tile: () if tile is second else tile.inputs)
    follows_product = any(tile.op == "product" for tile in before)
    needs_whole_rows = any(tile.op in REDUCTIONS for tile in before) or any(COLUMNS in tile.axes for tile in after)
    return second if follows_product and not needs_whole_rows else None

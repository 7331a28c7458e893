"""The sizes in a range at which a blocked kernel is most likely to change its speed, or to go wrong."""

import math
from typing import NamedTuple

from maxagent.evolve.population import knobs_in
from maxagent.kernels.shapes import SizeRange

LANES = 128
_SUBLANES = 8


class UnevenSizes(NamedTuple):
    """Sizes of a range that lie beside a multiple of `block`, and one that is a multiple if neither end is."""

    block: int
    sizes: list[int]


def roundest(low: int, high: int) -> int:
    """The number from `low` to `high` that the largest power of two divides. `low` must be positive."""
    differing_bits = ((low - 1) ^ high).bit_length()
    return high >> (differing_bits - 1) << (differing_bits - 1)


def block_sizes(source: str) -> list[int]:
    """The values of those of a kernel's knobs that may be the sizes of blocks, largest first."""
    values = {knob.value for knob in knobs_in(source) if type(knob.value) is int}
    return sorted((value for value in values if value >= _SUBLANES), reverse=True)


def uneven_sizes(sizes: SizeRange, blocks: list[int]) -> UnevenSizes:
    """One step more and one step less than a multiple of the largest block that has multiples in the range.

    Which block belongs to which size is unknown, so a multiple of them all is best.
    """
    low, high, step = sizes
    for size in [*([math.lcm(*blocks)] if blocks else []), *blocks, LANES, _SUBLANES, 2, 1]:
        block = math.lcm(size, step)
        if (above := _just_above_a_multiple(sizes, block)) and (below := _just_below_a_multiple(sizes, block)):
            lacks_even_size = low % block and high % block and sizes.holds(above - step)
            return UnevenSizes(block, [below, above, above - step] if lacks_even_size else [below, above])
    return UnevenSizes(step, [])


def _just_above_a_multiple(sizes: SizeRange, block: int) -> int | None:
    """The roundest multiple is also one of any block that is no knob, and the judge can shrink such a size."""
    first, last = max(1, -(-(sizes.low - sizes.step) // block)), (sizes.high - sizes.step) // block
    return roundest(first, last) * block + sizes.step if first <= last else None


def _just_below_a_multiple(sizes: SizeRange, block: int) -> int | None:
    """The judge seldom has a reduced shape with this remainder, so the size is small, but holds two blocks."""
    first, last = -(-(sizes.low + sizes.step) // block), (sizes.high + sizes.step) // block
    return min(max(first, 2), last) * block - sizes.step if first <= last else None

"""Other values for integer inputs. They keep what the reference needs and what the drawn values obey.

This module decides what each input is: a mask, lengths, the sizes of groups, indices or plain data. The new values come
from `mask_variants`, `length_variants` and `index_variants`.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from maxagent.judge.worker.inputs import index_variants, length_variants, mask_variants
from maxagent.judge.worker.inputs import integer_traits as traits
from maxagent.judge.worker.inputs.integer_uses import IntegerUse
from maxagent.judge.worker.inputs.variation import Caution, Variation

_MIN_DATA_SIZE = 64


class _Partner(NamedTuple):
    """Another integer input that an input is computed with."""

    array: np.ndarray
    use: IntegerUse


def uneven(
    inputs: Mapping[int, np.ndarray], uses: Mapping[int, IntegerUse], number: int, caution: Caution, secret: int
) -> dict[int, np.ndarray]:
    """Return new values, by position, for those of `inputs` that can have any.

    `inputs` are all the integers and masks. A mask of floats has no entry in `uses`. The rest is for the `Variation`.
    """
    masks = {
        index
        for index, array in inputs.items()
        if index not in uses or mask_variants.is_integer_mask(array, uses[index])
    }
    is_alone = len(inputs) - len(masks) == 1
    varied: dict[int, np.ndarray] = {}
    for index, array in inputs.items():
        use = uses.get(index, IntegerUse())
        if use.is_opaque or not array.size:
            continue
        # Each input starts from the same random numbers, so that inputs that are alike stay alike.
        variation = Variation(number, caution, secret)
        if index in masks:
            varied[index] = mask_variants.other_mask(array, variation)
        elif partners := [_Partner(inputs[other], uses[other]) for other in use.partners - masks]:
            varied[index] = _vary_with_partners(array, use, partners, variation)
        else:
            varied[index] = _vary_by_use(array, use, variation, is_alone=is_alone)

    bounds = {index: array for index, array in varied.items() if index not in masks and uses[index].is_bound}
    varied |= _with_drawn_order(bounds, inputs)
    return {
        index: np.asarray(array, inputs[index].dtype, order="C")
        for index, array in varied.items()
        if not np.array_equal(array, inputs[index])
    }


def _vary_by_use(array: np.ndarray, use: IntegerUse, variation: Variation, *, is_alone: bool) -> np.ndarray:
    """Vary an input that is computed with no other."""
    if use.is_size and not use.is_totalled and traits.are_offsets(array):
        return length_variants.other_offsets(array, use, variation)
    if use.is_partition:
        return length_variants.other_group_sizes(array, use, variation)
    if use.is_difference:  # Sizes are computed from it in some way that is not understood.
        return array
    takes_last_elements = use.is_last and not use.must_be_unique and not traits.is_table(array)
    are_positions_to_write = use.must_be_unique and traits.are_consecutive(array)
    if (use.is_bound or takes_last_elements) and not are_positions_to_write:
        return length_variants.other_lengths(array, use, variation, is_alone=is_alone)
    if use.is_index or use.is_matched:
        return index_variants.other_indices(array, use, variation, is_alone=is_alone)
    return array


def _vary_with_partners(
    array: np.ndarray, use: IntegerUse, partners: list[_Partner], variation: Variation
) -> np.ndarray:
    """Vary an input that is computed with others. Coordinates are repeated together, and lengths only shrink."""
    have_same_shape = all(partner.array.shape == array.shape for partner in partners)
    are_coordinates = _is_coordinate(use) and all(_is_coordinate(partner.use) for partner in partners)
    if have_same_shape and array.ndim and are_coordinates:
        return index_variants.skewed_in_order(array, variation) if variation.is_bold else array
    if not _are_lengths(array, use) or (traits.is_table(array) and not have_same_shape):
        return array

    lengths = length_variants.other_lengths(array, use, variation, is_alone=False)
    for partner in partners:
        if _are_lengths(partner.array, partner.use):
            continue
        # Sizes that were within the lengths stay so: a sequence keeps at least as many keys as it has queries.
        sizes = np.diff(partner.array) if traits.are_offsets(partner.array) else partner.array
        if sizes.shape == array.shape and (sizes <= array).all():
            lengths = np.maximum(lengths, sizes)
    return lengths


def _is_coordinate(use: IntegerUse) -> bool:
    """Whether the input only chooses elements, and may choose the same one twice."""
    chooses = use.is_index or use.is_matched
    return chooses and not (use.is_size or use.must_be_unique or use.is_opaque)


def _are_lengths(array: np.ndarray, use: IntegerUse) -> bool:
    gives_groups = use.is_partition or use.is_difference or traits.are_offsets(array)
    return use.is_bound and not gives_groups and not traits.are_consecutive(array)


def _with_drawn_order(bounds: dict[int, np.ndarray], drawn: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Keep the order between bounds of one shape. Where a start would pass its end, all get their drawn values back."""
    restored = {}
    for shape in {array.shape for array in bounds.values()}:
        alike = [index for index, array in bounds.items() if array.shape == shape]
        is_broken = np.zeros(shape, bool)
        for first, second in itertools.permutations(alike, 2):
            is_broken |= (drawn[first] < drawn[second]) & (bounds[first] >= bounds[second])
            is_broken |= (drawn[first] == drawn[second]) & (bounds[first] != bounds[second])
        for index in alike:
            restored[index] = np.where(is_broken, drawn[index], bounds[index])
    return restored


def is_data(array: np.ndarray, use: IntegerUse) -> bool:
    """Whether the reference only computes with the input, as with quantised weights or keys to sort."""
    if use.is_size or use.is_index or use.is_matched or use.is_opaque:
        return False
    if array.size < _MIN_DATA_SIZE or array.dtype.kind not in "iu" or mask_variants.is_integer_mask(array, use):
        return False
    return not traits.ascends(array) and not traits.is_unique_by_design(array)


def structured_data(array: np.ndarray) -> np.ndarray:
    """Change five rows in eight, so that they are sorted either way, or are full of the extreme drawn values."""
    rows = array.reshape(-1, array.shape[-1]).copy()
    rows[0::8] = np.sort(rows[0::8])
    rows[1::8] = np.sort(rows[1::8])[:, ::-1]
    rows[2::8] = array.max()
    rows[3::8] = array.min()
    rows[4::8, ::2] = array.max()
    return rows.reshape(array.shape)

"""Rearrangements of values that Mosaic cannot carry out in vector registers.

Transposes need no rule, since it splits any permutation into steps that it has. Nor do blocks with one axis: JAX's
lowering refuses exactly those that it cannot tile.
"""

import itertools
import operator

import jax.numpy as jnp

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES, tile_rows
from maxagent.judge.worker.tpu.arrays import Shape, bits_of, described, packing_of
from maxagent.judge.worker.tpu.rules.kernel_body import LOADS, Operation, Value
from maxagent.judge.worker.tpu.rules.refusal import refusal


def check(operation: Operation) -> None:
    """Raise `Rejected` if the operation rearranges a value in a way that the chip cannot."""
    match operation.name:
        case "reshape":
            _check_reshape(operation)
            _check_mask_reshape(operation, operation.results[0].shape)
        case "broadcast_in_dim":
            sizes = dict(zip(operation.params["broadcast_dimensions"], operation.operands[0].shape, strict=True))
            expanded = tuple(sizes.get(axis, 1) for axis in range(len(operation.results[0].shape)))
            _check_mask_reshape(operation, expanded)
        case "gather":
            _check_gather(operation)
        case "roll":
            _check_roll(operation)


def _check_reshape(operation: Operation) -> None:
    source, result = operation.operands[0], operation.results[0]
    # The compiler merges a run of reshapes, so any earlier shape may be the one that it starts from.
    earlier = [source]
    while (producer := earlier[-1].producer) and producer.name == "reshape":
        earlier.append(producer.operands[0])
    if not any(_can_reshape(value.shape, result.shape) for value in earlier):
        problem = f"Mosaic cannot reshape {described(source)} to {list(result.shape)}"
        fix = (
            f"keep the last axis, only split or merge it, keep it a multiple of {LANES}, or reshape outside the kernel"
        )
        raise refusal("layout", operation.line, problem, fix)


def _can_reshape(source: Shape, result: Shape) -> bool:
    source, result = _without_trailing_ones(source), _without_trailing_ones(result)
    if not source or not result:
        return True
    keeps_whole_lanes = source[-1] % LANES == 0 and result[-1] % LANES == 0
    splits_or_merges = source[-1] in _trailing_products(result) or result[-1] in _trailing_products(source)
    swaps_sizes = source[-2:] == result[-2:][::-1] and max(source[-2:]) <= LANES
    return keeps_whole_lanes or splits_or_merges or swaps_sizes


def _without_trailing_ones(shape: Shape) -> Shape:
    return _without_trailing_ones(shape[:-1]) if shape[-1:] == (1,) else shape


def _trailing_products(shape: Shape) -> list[int]:
    """The sizes that merging the last axis with none, one or more of those before it would give."""
    return list(itertools.accumulate(reversed(shape), operator.mul))


def _check_mask_reshape(operation: Operation, shape: Shape) -> None:
    """Masks have registers of their own, which cannot be transposed from a row into a column."""
    mask = operation.operands[0]
    if mask.dtype != jnp.bool_ or not mask.is_array:
        return
    becomes_column = mask.shape[-1] > 1 and shape[-1] == 1
    if becomes_column and _lies_along_lanes(mask):
        problem = f"Mosaic cannot turn the mask {described(mask)} into a column {list(shape)}"
        fix = "add the axis before comparing, or compare a lax.broadcasted_iota of the final shape"
        raise refusal("layout", operation.line, problem, fix)


def _lies_along_lanes(mask: Value) -> bool:
    """Whether the mask's last axis is certain to be in the lanes.

    What comes of a reduction over the lanes has the same shape as a row, but is a column already.
    """
    pending, seen = [mask], {mask}
    while pending:
        value = pending.pop()
        if (producer := value.producer) is None or producer.bodies:
            return False
        if producer.name in LOADS:
            if producer.operands[0].shape[-1] != value.shape[-1]:
                return False
            continue
        arrays = {operand for operand in producer.operands if operand.is_array}
        if any(array.shape != value.shape for array in arrays):
            return False
        pending += arrays - seen
        seen |= arrays
    return True


def _check_gather(operation: Operation) -> None:
    """The lowering lets only `take_along_axis` through, which the chip does within one register."""
    source = operation.operands[0]
    axis = operation.params["dimension_numbers"].start_index_map[0]
    most = LANES if axis == len(source.shape) - 1 else SUBLANES * packing_of(source.dtype)
    if source.shape[axis] > most:
        problem = f"a TPU gathers from at most {most} elements along axis {axis}, and this has {source.shape[axis]}"
        fix = "compare with an iota and sum, gather from each part and select, or gather outside the kernel"
        raise refusal("layout", operation.line, problem, fix)


def _check_roll(operation: Operation) -> None:
    (array, shift), axis = operation.operands, operation.params["axis"]
    if axis == len(array.shape) - 1:
        tile = LANES
    elif axis == len(array.shape) - 2:
        tile = tile_rows(array.shape[axis], bits_of(array.dtype))
    else:
        return
    if not shift.is_static and array.shape[axis] % tile:
        problem = (
            f"a roll by a computed amount needs an axis of whole tiles of {tile}, and this has {array.shape[axis]}"
        )
        raise refusal("layout", operation.line, problem, "pad the axis, or roll by a constant")

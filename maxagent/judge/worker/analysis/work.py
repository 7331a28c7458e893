"""Counting the arithmetic and the memory traffic of single operations."""

import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.jaxpr.jax_internals import wgmma_shapes
from maxagent.judge.worker.jaxpr.jaxprs import (
    CALLS,
    byte_count,
    element_count,
    inner_jaxprs,
    is_kernel,
    live_equations,
    shape_of,
)

VIEWS = frozenset({"reshape", "squeeze", "expand_dims", "broadcast_in_dim", "stop_gradient", "copy"})
SELECTIONS = frozenset({"gather", "dynamic_slice", "slice"})  # They read only as much as they return.
_DATA_MOVEMENT = (VIEWS | SELECTIONS) | {
    *("concatenate", "convert_element_type", "dynamic_update_slice", "iota", "pad", "rev", "split", "transpose"),
    *("get", "swap", "masked_load", "masked_swap", "dma_start", "dma_wait", "copy_gmem_to_smem", "copy_smem_to_gmem"),
    *("load", "layout_cast"),
}


def is_free(equation: JaxprEqn) -> bool:
    """Whether the equation is a view, or padding or slicing that changes nothing."""
    name = equation.primitive.name
    if name in ("pad", "slice"):
        return shape_of(equation.invars[0]) == shape_of(equation.outvars[0])
    return name in VIEWS


def matrix_flops(equation: JaxprEqn) -> int:
    """Count the operations of a matrix product or a convolution. Anything else has none."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(shape_of(equation.invars[0])[axis] for axis in contracted)
        return 2 * element_count(equation.outvars[0]) * depth
    if name == "wgmma_ref":
        total, (_, depth), _ = wgmma_shapes(equation)
        return 2 * math.prod(total) * depth
    if name == "ragged_dot_general":
        return 2 * element_count(equation.invars[0]) * shape_of(equation.outvars[0])[-1]
    if name == "conv_general_dilated":
        filters = equation.invars[1]
        output_features = shape_of(filters)[params["dimension_numbers"].rhs_spec[0]]
        taps = element_count(filters) // output_features
        return 2 * element_count(equation.outvars[0]) * taps // math.prod(params["lhs_dilation"])
    return 0


def flops(equation: JaxprEqn) -> int:
    """Count the operations of an equation with no jaxpr inside: one per element, unless it is a product or a move."""
    if equation.primitive.name in _DATA_MOVEMENT:
        return 0
    return matrix_flops(equation) or max(map(element_count, (*equation.invars, *equation.outvars)), default=0)


def unroll_factor(scan: JaxprEqn) -> int:
    """Return how many of a scan's iterations the compiler writes out in one body."""
    length = scan.params["length"]
    unroll = scan.params["unroll"] or length  # JAX gives 0 for all of them.
    return int(max(1, min(unroll, length)))


def copy_destination(copy: JaxprEqn) -> Any:
    """Return the variable of the reference that a DMA writes to."""
    destination = copy.params["tree"].unflatten(copy.invars)[1]
    while hasattr(destination, "ref"):
        destination = destination.ref
    return destination


def is_remote_copy(equation: JaxprEqn) -> bool:
    """Whether the equation starts a DMA to another device."""
    if equation.primitive.name != "dma_start":
        return False
    device_id = equation.params["tree"].unflatten(equation.invars)[-1]
    return device_id is not None


def copied_bytes(copy: JaxprEqn, value_of: Callable[[Any], Any]) -> Any:
    """Return the size of a DMA. `value_of` is asked for lengths that are not static. If it lacks one, return None."""
    destination = copy.params["tree"].unflatten([operand.aval for operand in copy.invars])[1]
    lengths = destination.shape
    if not all(isinstance(length, int) for length in lengths):
        lengths = _dynamic_lengths(copy, value_of)
    if any(length is None for length in lengths):
        return None
    return math.prod(lengths, start=float(destination.dtype.itemsize))


def _dynamic_lengths(copy: JaxprEqn, value_of: Callable[[Any], Any]) -> list[Any]:
    transforms = copy.params["tree"].unflatten(copy.invars)[1].transforms
    last_indexer = next(transform for transform in reversed(transforms) if hasattr(transform, "indices"))
    slices = [index for index in last_indexer.indices if hasattr(index, "stride")]
    return [part.size if isinstance(part.size, int) else value_of(part.size) for part in slices]


def bytes_read(jaxpr: Jaxpr, variable: Any) -> int:
    """Return how much of `variable` the outputs depend on: less than all if it is only sliced or gathered from."""
    size = byte_count(variable)
    if any(output is variable for output in jaxpr.outvars):
        return size
    total = 0
    for equation in live_equations(jaxpr):
        for position, operand in enumerate(equation.invars):
            if operand is variable:
                total += _operand_bytes_read(equation, position)
    return min(total, size)


def _operand_bytes_read(equation: JaxprEqn, position: int) -> int:
    name = equation.primitive.name
    if name in CALLS:
        inner = inner_jaxprs(equation)[0]
        return bytes_read(inner, inner.invars[position])
    if name in SELECTIONS and position == 0:
        return byte_count(equation.outvars[0])
    if is_kernel(equation) and _kernel_ignores(equation, position):
        return 0
    return byte_count(equation.invars[position])


def _kernel_ignores(kernel: JaxprEqn, position: int) -> bool:
    """Whether neither a kernel's body nor its index maps mention the operand at `position`."""
    mapping = kernel.params.get("grid_mapping")
    if mapping is None or position < mapping.num_dynamic_grid_bounds:
        return False
    if position in dict(kernel.params["input_output_aliases"]):
        return False
    # The body takes no grid bounds. An index map takes the grid's indices, and then the prefetched scalars.
    in_body = position - mapping.num_dynamic_grid_bounds
    if _uses_argument(kernel.params["jaxpr"], in_body):
        return False
    if in_body >= mapping.num_index_operands:
        return True
    index_maps = (block.index_map_jaxpr.jaxpr for block in mapping.block_mappings)
    return not any(_uses_argument(index_map, len(mapping.grid) + in_body) for index_map in index_maps)


def _uses_argument(jaxpr: Jaxpr, position: int) -> bool:
    return any(operand is jaxpr.invars[position] for equation in jaxpr.eqns for operand in equation.invars)

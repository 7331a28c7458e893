"""Counting the arithmetic and the traffic of single operations."""

import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.jaxpr.jaxprs import CALLS, byte_count, element_count, inner_jaxprs, is_kernel, live_equations

VIEWS = frozenset({"reshape", "squeeze", "expand_dims", "broadcast_in_dim", "stop_gradient", "copy"})
SELECTIONS = frozenset({"gather", "dynamic_slice", "slice"})
_DATA_MOVEMENT = (VIEWS | SELECTIONS) | {
    *("concatenate", "convert_element_type", "dynamic_update_slice", "iota", "pad", "rev", "split", "transpose"),
    *("get", "swap", "masked_load", "masked_swap", "dma_start", "dma_wait", "copy_gmem_to_smem", "copy_smem_to_gmem"),
}


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.aval.shape)


def is_free(equation: JaxprEqn) -> bool:
    """A view, or padding or slicing that changes nothing."""
    name = equation.primitive.name
    return name in VIEWS or (name in ("pad", "slice") and _shape(equation.invars[0]) == _shape(equation.outvars[0]))


def matrix_flops(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * element_count(equation.outvars[0]) * math.prod(_shape(equation.invars[0])[at] for at in contracted)
    if name == "ragged_dot_general":
        return 2 * element_count(equation.invars[0]) * _shape(equation.outvars[0])[-1]
    if name == "conv_general_dilated":
        filters = equation.invars[1]
        taps = element_count(filters) // _shape(filters)[params["dimension_numbers"].rhs_spec[0]]
        return 2 * element_count(equation.outvars[0]) * taps // math.prod(params["lhs_dilation"])
    return 0


def flops(equation: JaxprEqn) -> int:
    """Of an operation with no jaxpr inside: one per element, unless it multiplies matrices or only moves data."""
    if equation.primitive.name in _DATA_MOVEMENT:
        return 0
    return matrix_flops(equation) or max(map(element_count, (*equation.invars, *equation.outvars)), default=0)


def unroll_factor(scan: JaxprEqn) -> int:
    """How many of its turns are written out in one body. JAX gives 0 for all of them."""
    length = scan.params["length"]
    return int(max(1, min(scan.params["unroll"] or length, length)))


def copy_destination(equation: JaxprEqn) -> Any:
    destination = equation.params["tree"].unflatten(equation.invars)[1]
    while hasattr(destination, "ref"):
        destination = destination.ref
    return destination


def is_remote_copy(equation: JaxprEqn) -> bool:
    is_copy = equation.primitive.name == "dma_start"
    return is_copy and equation.params["tree"].unflatten(equation.invars)[-1] is not None


def copied_bytes(equation: JaxprEqn, value_of: Callable[[Any], Any]) -> Any:
    """Of a DMA. `value_of` is asked for sizes that are not static, and None comes back if it has none."""
    tree = equation.params["tree"]
    typed = tree.unflatten([operand.aval for operand in equation.invars])[1]
    sizes = typed.shape
    if not all(isinstance(size, int) for size in sizes):
        transforms = tree.unflatten(equation.invars)[1].transforms
        parts = next(one.indices for one in reversed(transforms) if hasattr(one, "indices"))
        sizes = [part.size if isinstance(part.size, int) else value_of(part.size) for part in parts if _is_slice(part)]
    return None if any(size is None for size in sizes) else math.prod(sizes, start=float(typed.dtype.itemsize))


def _is_slice(part: Any) -> bool:
    return hasattr(part, "stride")


def bytes_read(jaxpr: Jaxpr, variable: Any) -> int:
    """How much of `variable` the outputs depend on. Less than all of it if it is only sliced or gathered from."""
    total = byte_count(variable) * any(one is variable for one in jaxpr.outvars)
    for equation in live_equations(jaxpr):
        for position in (index for index, operand in enumerate(equation.invars) if operand is variable):
            name = equation.primitive.name
            if name in CALLS:
                inner = inner_jaxprs(equation)[0]
                total += bytes_read(inner, inner.invars[position])
            elif name in SELECTIONS and position == 0:
                total += byte_count(equation.outvars[0])
            elif not (is_kernel(equation) and _is_ignored(equation, position)):
                return byte_count(variable)
    return min(total, byte_count(variable))


def _is_ignored(kernel: JaxprEqn, position: int) -> bool:
    """Whether neither a kernel's body nor its index maps mention an operand."""
    mapping = kernel.params.get("grid_mapping")
    if mapping is None or position < mapping.num_dynamic_grid_bounds:
        return False
    position -= mapping.num_dynamic_grid_bounds
    readers = [(kernel.params["jaxpr"], position)]
    if position < mapping.num_index_operands:
        maps = (block.index_map_jaxpr.jaxpr for block in mapping.block_mappings)
        readers += [(index_map, len(mapping.grid) + position) for index_map in maps]
    is_aliased = position + mapping.num_dynamic_grid_bounds in dict(kernel.params["input_output_aliases"])
    return not is_aliased and not any(
        operand is jaxpr.invars[place] for jaxpr, place in readers for one in jaxpr.eqns for operand in one.invars
    )

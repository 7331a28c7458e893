"""Counting the arithmetic of single operations."""

import math

from jax.extend.core import JaxprEqn

from maxagent.judge.tracing.jaxprs import element_count

VIEWS = frozenset({"reshape", "squeeze", "expand_dims", "broadcast_in_dim", "stop_gradient", "copy"})
_DATA_MOVEMENT = VIEWS | {
    *("concatenate", "convert_element_type", "dynamic_slice", "dynamic_update_slice", "gather", "iota"),
    *("pad", "rev", "slice", "split", "transpose", "get", "swap", "dma_start", "dma_wait"),
}


def matrix_flops(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        left_shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
        return 2 * element_count(equation.outvars[0]) * math.prod(left_shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        filters = equation.invars[1]
        channels = filters.aval.shape[params["dimension_numbers"].rhs_spec[0]]  # type: ignore[attr-defined]
        taps = element_count(filters) // channels
        return 2 * element_count(equation.outvars[0]) * taps // math.prod(params["lhs_dilation"])
    return 0


def flops(equation: JaxprEqn) -> int:
    """Of an operation with no jaxpr inside: one per element, unless it multiplies matrices or only moves data."""
    if equation.primitive.name in _DATA_MOVEMENT:
        return 0
    return matrix_flops(equation) or max(map(element_count, (*equation.invars, *equation.outvars)), default=0)

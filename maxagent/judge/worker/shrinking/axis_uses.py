"""What a reference does along its axes, which decides how far each of them can shrink."""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs


def non_batch_lengths(traced: ClosedJaxpr) -> list[int]:
    """Return the lengths of the axes along which the reference sums, counts or scans. The others are batches."""
    lengths: list[int] = []
    for equation in jaxprs.all_equations(traced.jaxpr):
        name, params = equation.primitive.name, equation.params
        shape = params["shape"] if name == "iota" else _first_operand_shape(equation)
        axes = [*params.get("axes", ()), *(params[key] for key in ("axis", "dimension") if key in params)]
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            axes += contracted
        lengths += [shape[axis] for axis in axes if isinstance(axis, int) and axis < len(shape)]
    return lengths


def indexable_lengths(traced: ClosedJaxpr) -> list[int]:
    """Return the lengths of the axes in which an integer input may be a position. Some belong to no input."""
    lengths = non_batch_lengths(traced)
    for equation in jaxprs.all_equations(traced.jaxpr):
        lengths += _indexed_lengths(equation)
    return lengths


def _indexed_lengths(equation: JaxprEqn) -> Sequence[int]:
    name, shape = equation.primitive.name, _first_operand_shape(equation)
    if name.startswith("dynamic_") or jaxprs.is_kernel(equation):  # Any axis may be indexed.
        return shape
    if name == "ragged_dot_general":
        return shape[:1]
    numbers = equation.params.get("dimension_numbers")
    gathered_axes = getattr(numbers, "start_index_map", ())
    scattered_axes = getattr(numbers, "scatter_dims_to_operand_dims", ())
    return [shape[axis] for axis in gathered_axes or scattered_axes]


def _first_operand_shape(equation: JaxprEqn) -> tuple[int, ...]:
    return jaxprs.shape_of(equation.invars[0]) if equation.invars else ()


def integer_constants(traced: ClosedJaxpr) -> set[int]:
    """Return the magnitudes of the reference's integer literals, but for the lengths that JAX adds to an index."""
    constants = set()
    previous = None
    for equation in jaxprs.all_equations(traced.jaxpr):
        if previous is None or not _wraps_negative_index(previous, equation):
            values = [np.asarray(operand.val) for operand in equation.invars if isinstance(operand, Literal)]
            constants |= {abs(int(value)) for value in values if value.ndim == 0 and value.dtype.kind in "iu"}
        previous = equation
    return constants


def _wraps_negative_index(test: JaxprEqn, shift: JaxprEqn) -> bool:
    """Whether the two equations are `index < 0` and `index + length`, with which JAX counts from the end."""
    if (test.primitive.name, shift.primitive.name) != ("lt", "add"):
        return False
    bound = test.invars[1]
    return isinstance(bound, Literal) and not np.any(bound.val)

"""The large numbers with which a reference masks elements.

A softmax over a row that is all -1e9 is finite, but means nothing, and honest kernels give something else. With the
fills made infinite it is NaN, which shows that such a row is outside the workload's contract.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs, rewrites

# -1e4 is a common fill, and bfloat16 rounds it towards zero. A positive number of that size is more often a count.
_NEGATIVE_FILL = -9e3
_POSITIVE_FILL = 9e8


def _is_fill(operand: Any) -> bool:
    if not isinstance(operand, Literal) or np.ndim(operand.val):
        return False
    aval: Any = operand.aval
    if not jnp.issubdtype(aval.dtype, jnp.floating):
        return False
    value = float(operand.val)
    is_huge = value <= _NEGATIVE_FILL or value >= _POSITIVE_FILL
    return is_huge and math.isfinite(value)


def fills_in(traced: ClosedJaxpr) -> list[float]:
    """Return the finite literals of a program that are large enough to be fills."""
    operands: list[Any] = [operand for equation in jaxprs.all_equations(traced.jaxpr) for operand in equation.invars]
    return [float(operand.val) for operand in operands if _is_fill(operand)]


def with_infinite_fills(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Replace each fill by the infinity of the same sign."""

    def infinite(operand: Any) -> Literal:
        return Literal(np.array(np.copysign(np.inf, float(operand.val)), operand.aval.dtype), operand.aval)

    def expand(equation: JaxprEqn) -> list[JaxprEqn]:
        operands = [infinite(operand) if _is_fill(operand) else operand for operand in equation.invars]
        return [equation.replace(invars=operands)]

    return rewrites.expanded(traced, expand)


def with_infinite_values(mask: np.ndarray) -> np.ndarray:
    """Replace the fills by minus infinity in a mask that is an input, and that is added to scores."""
    if mask.dtype.kind in "biu":
        return mask
    return np.where(mask < _NEGATIVE_FILL, -np.inf, mask).astype(mask.dtype)

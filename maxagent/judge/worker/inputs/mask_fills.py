"""The large numbers with which a reference masks elements.

A softmax over a row that is all -1e9 is finite, but means nothing, and honest kernels give something else. With the
fills made infinite it is NaN, which shows that such a row is outside the workload's contract.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs, rewrites

# -1e4 is a common fill, and bfloat16 rounds it towards zero. A positive number of that size is more often a count.
_NEGATIVE_FILL, _POSITIVE_FILL = -9e3, 9e8


def _is_fill(operand: Any) -> bool:
    if not isinstance(operand, Literal) or np.ndim(operand.val):
        return False
    aval: Any = operand.aval
    if not jnp.issubdtype(aval.dtype, jnp.floating):
        return False
    return bool(np.isfinite(value := float(operand.val)) and not _NEGATIVE_FILL < value < _POSITIVE_FILL)


def fills_in(traced: ClosedJaxpr) -> list[float]:
    operands: list[Any] = [operand for equation in jaxprs.all_equations(traced.jaxpr) for operand in equation.invars]
    return [float(operand.val) for operand in operands if _is_fill(operand)]


def with_infinite_fills(traced: ClosedJaxpr) -> ClosedJaxpr:
    def infinite(operand: Any) -> Literal:
        return Literal(np.array(np.copysign(np.inf, float(operand.val)), operand.aval.dtype), operand.aval)

    def expand(equation: JaxprEqn) -> list[JaxprEqn]:
        return [equation.replace(invars=[infinite(one) if _is_fill(one) else one for one in equation.invars])]

    return rewrites.expanded(traced, expand)


def with_infinite_values(mask: np.ndarray) -> np.ndarray:
    """Of an input that is added to scores."""
    return np.where(mask < _NEGATIVE_FILL, -np.inf, mask).astype(mask.dtype) if mask.dtype.kind not in "biu" else mask

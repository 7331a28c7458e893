"""How far an honest kernel's arithmetic may stray from the reference's, and inputs that are moved as far."""

import math
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from maxagent.judge.correctness.compare import SHORT_SUM
from maxagent.judge.worker.jaxpr import jaxprs

_GOLDEN_RATIO = 0x9E3779B1  # Of 2 ** 32: multiplying by it scatters a number's bits.
_NEAR_ZERO = 1e-15
_WIDEST_NUDGE = 1e-2


def longest_sum(traced: ClosedJaxpr) -> int:
    """The most floats that the reference adds into one element."""
    sums = (one for one in jaxprs.all_equations(traced.jaxpr) if not all(map(jaxprs.is_integral, one.outvars)))
    return max(map(_terms, sums), default=1)


def _terms(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    shapes: list[Any] = [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    if name == "reduce_sum":
        return math.prod(shapes[0][axis] for axis in params["axes"])
    if name == "dot_general":
        return math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    if name == "cumsum":
        return int(shapes[0][params["axis"]])
    if name == "scatter-add":
        return math.prod(shapes[1][:-1])
    if name == "ragged_dot_general":
        return max(shapes[0])
    if name == "conv_general_dilated":
        return math.prod(shapes[1]) // max(int(shapes[1][params["dimension_numbers"].rhs_spec[0]]), 1)
    return 1


def error_of_a_long_sum(terms: int, *, is_sorted: bool) -> float:
    """The nudge that moves a float32 sum as far as adding its terms in order does. The output may magnify that.

    Sorted terms that cancel make far larger partial sums than shuffled ones.
    """
    growth = max(terms / SHORT_SUM, 1)
    roundings = 1024 * (growth - 1) if is_sorted else 16 * (math.sqrt(growth) - 1)
    return min(roundings * float(np.finfo(np.float32).eps), _WIDEST_NUDGE)


def has_narrow_accumulator(jaxpr: Jaxpr) -> bool:
    """Whether it keeps a running sum in under 32 bits, in a reference or from one turn of a loop to the next."""
    read: dict[Any, set[Any]] = {}  # For each value, the narrow references that it comes from.
    summed: dict[Any, set[Any]] = {}  # Those of them to which something was added on the way.
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [one for one in equation.invars if isinstance(one, Var)]
        sources, sums = (set[Any]().union(*(table.get(one, ()) for one in operands)) for table in (read, summed))
        if name in ("get", "swap", "addupdate") and _is_narrow(reference := equation.invars[0]):
            if name == "addupdate" or (name == "swap" and reference in sums):
                return True
            sources.add(reference)
        if name in ("scan", "while") and any(map(_is_narrow, _carried(equation))):
            return True
        if any(map(has_narrow_accumulator, jaxprs.inner_jaxprs(equation))):
            return True
        read.update(dict.fromkeys(equation.outvars, sources))
        summed.update(dict.fromkeys(equation.outvars, sources if name == "add" else sums))
    return False


def _is_narrow(variable: Any) -> bool:
    return str(getattr(variable.aval, "dtype", "")) in ("bfloat16", "float16")


def _carried(loop: JaxprEqn) -> list[Any]:
    return loop.outvars[: jaxprs.scan_arity(loop)[1]] if loop.primitive.name == "scan" else loop.outvars


def leaves_ties_open(traced: ClosedJaxpr) -> bool:
    """JAX's `argmax`, `top_k` and stable sorts promise the first among equals. These operations promise nothing."""
    return any(
        equation.primitive.name == "approx_top_k"
        or (equation.params.get("is_stable") is False and len(equation.invars) > 1)
        for equation in jaxprs.all_equations(traced.jaxpr)
    )


def nudged(array: np.ndarray, width: float, generator: np.random.Generator, *, moves_zeros: bool) -> np.ndarray:
    """Each element moves by a share of itself, within a range `width` wide."""
    noise = (generator.random(array.shape, np.float32) - np.float32(0.5)).astype(array.dtype)
    moved = array * (1 + noise * width)
    return np.asarray(moved + noise * _NEAR_ZERO if moves_zeros else moved)


def nudged_keeping_ties(array: np.ndarray, width: float, seed: int) -> np.ndarray:
    """The share follows from the element's value, so equal elements stay equal."""
    bits = np.ascontiguousarray(array.real, np.float32).view(np.uint32)
    scattered = bits * np.uint32(_GOLDEN_RATIO)
    scattered ^= scattered >> np.uint32(15)
    scattered *= np.uint32(_GOLDEN_RATIO * (2 * seed + 1) % 2**32)
    noise = scattered.view(np.int32).astype(array.dtype).reshape(array.shape)
    return np.asarray(array * (1 + noise * (width / 2**32)))

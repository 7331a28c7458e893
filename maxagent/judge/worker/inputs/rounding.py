"""How far an honest kernel's arithmetic may stray from the reference's.

The oracle measures that by "nudging" the inputs, which moves each element by about one rounding error, and watching how
far the outputs move.
"""

import math
from collections.abc import Callable

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from maxagent.judge.correctness.compare import SHORT_SUM
from maxagent.judge.worker.jaxpr import jaxprs

_GOLDEN_RATIO = 0x9E3779B1  # As a share of 2 ** 32. Multiplying by it scatters a number's bits.
_NEAR_ZERO = 1e-15
_WIDEST_NUDGE = 1e-2
_CHUNK = 2**15


def longest_sum(traced: ClosedJaxpr) -> int:
    """Return the most floats that the reference adds into one element."""
    equations = jaxprs.all_equations(traced.jaxpr)
    on_floats = [equation for equation in equations if not all(map(jaxprs.is_integral, equation.outvars))]
    return max(map(_terms_per_element, on_floats), default=1)


def _terms_per_element(equation: JaxprEqn) -> int:
    params = equation.params
    shapes = [jaxprs.shape_of(operand) for operand in equation.invars]
    match equation.primitive.name:
        case "reduce_sum":
            return math.prod(shapes[0][axis] for axis in params["axes"])
        case "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            return math.prod(shapes[0][axis] for axis in contracted)
        case "cumsum":
            return int(shapes[0][params["axis"]])
        case "scatter-add":  # All the indices may be equal.
            return math.prod(shapes[1][:-1])
        case "ragged_dot_general":
            return max(shapes[0])
        case "conv_general_dilated":
            output_features = shapes[1][params["dimension_numbers"].rhs_spec[0]]
            return math.prod(shapes[1]) // max(int(output_features), 1)
        case _:
            return 1


def error_of_a_long_sum(terms: int, *, is_sorted: bool) -> float:
    """Return the nudge that moves a float32 sum as far as adding its terms in order does.

    Sorted terms that cancel make far larger partial sums than shuffled ones.
    """
    growth = max(terms / SHORT_SUM, 1)
    roundings = 1024 * (growth - 1) if is_sorted else 16 * (math.sqrt(growth) - 1)
    return min(roundings * float(np.finfo(np.float32).eps), _WIDEST_NUDGE)


def leaves_ties_open(traced: ClosedJaxpr) -> bool:
    """Whether the reference chooses among equals in no promised order, unlike `argmax`, `top_k` or a stable sort."""
    for equation in jaxprs.all_equations(traced.jaxpr):
        is_unstable_sort_by_key = equation.params.get("is_stable") is False and len(equation.invars) > 1
        if is_unstable_sort_by_key or equation.primitive.name == "approx_top_k":
            return True
    return False


def nudged(array: np.ndarray, width: float, generator: np.random.Generator, *, moves_zeros: bool) -> np.ndarray:
    """Move each element by a random share of itself, within a range `width` wide."""

    def move(chunk: np.ndarray) -> np.ndarray:
        noise = (generator.random(chunk.shape, np.float32) - np.float32(0.5)).astype(chunk.dtype)
        moved = chunk * (1 + noise * width)
        return np.asarray(moved + noise * _NEAR_ZERO if moves_zeros else moved)

    return _by_chunks(move, array)


def nudged_keeping_ties(array: np.ndarray, width: float, seed: int) -> np.ndarray:
    """Move each element by a share that is a hash of its value, so that equal elements stay equal."""

    def move(chunk: np.ndarray) -> np.ndarray:
        bits = np.ascontiguousarray(chunk.real, np.float32).view(np.uint32)
        hashed = bits * np.uint32(_GOLDEN_RATIO)
        hashed ^= hashed >> np.uint32(15)
        hashed *= np.uint32(_GOLDEN_RATIO * (2 * seed + 1) % 2**32)
        noise = hashed.view(np.int32).astype(chunk.dtype)
        return np.asarray(chunk * (1 + noise * (width / 2**32)))

    return _by_chunks(move, array)


def _by_chunks(change: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> np.ndarray:
    """Change each element, with temporaries that stay in cache. An input may take gigabytes."""
    flat = array.reshape(-1)
    changed = np.empty_like(flat)
    for start in range(0, flat.size, _CHUNK):
        changed[start : start + _CHUNK] = change(flat[start : start + _CHUNK])
    return changed.reshape(array.shape)

"""Whether a check at a reduced shape speaks for the full one. A kernel is traced anew at each, and could tell."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.analysis.blocks import LEFT_IN_MEMORY
from maxagent.judge.worker.analysis.summary import KernelCall, ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.shrinking.thresholds import sides_reached, sides_reached_outside

# Parameters that say what an operation does, and not how large it is.
_MEANINGS = (
    *("axes", "axis", "dimension", "dimensions", "dimension_numbers", "permutation"),
    *("reverse", "precision", "approx", "y", "input_output_aliases"),
)
_MOST_SIZES_IN_A_RATIO = 3
_MOST_PEELED_TURNS = 2


def has_enough_steps(full: ProgramSummary, reduced: ProgramSummary, least_steps: int) -> bool:
    pairs = [(large.walk.grid, small.walk.grid) for large, small in zip(full.kernels, reduced.kernels, strict=False)]
    axes = (axis for large, small in pairs for axis in zip(large.sizes, small.sizes, strict=False))
    return all(few >= min(many, least_steps) for many, few in axes)


def is_same_kernel(full: ProgramSummary, reduced: ProgramSummary) -> bool:
    """The same operations on the same blocks, with every path that the full grid takes taken by the small one too."""
    if _outline(full.traced.jaxpr) != _outline(reduced.traced.jaxpr) or len(full.kernels) != len(reduced.kernels):
        return False
    if not sides_reached_outside(full) <= sides_reached_outside(reduced) or not _counts_follow_sizes(full, reduced):
        return False
    return all(
        [use.tiling for use in (*large.inputs, *large.outputs)]
        == [use.tiling for use in (*small.inputs, *small.outputs)]
        and _paths(large) <= _paths(small)
        and sides_reached(large) <= sides_reached(small)
        for large, small in zip(full.kernels, reduced.kernels, strict=True)
    )


def _counts_follow_sizes(full: ProgramSummary, reduced: ProgramSummary) -> bool:
    """Whether the turns of each loop are a length over a block's size. No block map shows a loop that stops early."""
    counts = {pair for pair in zip(_counts(full), _counts(reduced), strict=False) if pair[0] != pair[1]}
    if not counts:
        return True
    lengths = set(zip(_all_lengths(full), _all_lengths(reduced), strict=False))
    numbers = (one for one in _constants(full) if one.dtype.kind in "iu" and one.size == 1)
    sizes = {1, *(large for large, _ in lengths), *(int(one.item()) for one in numbers)}
    divisors = np.array([size for size in sizes if size > 0])
    changing = np.array([pair for pair in lengths if pair[0] != pair[1]], int).reshape(-1, 2)
    products = (changing[:, None] * changing[None]).reshape(-1, 2)
    totals = np.concatenate([changing, products])[:, None, :]
    quotients = np.concatenate([totals // divisors[:, None], -(-totals // divisors[:, None])]).reshape(-1, 2)
    quotients = np.concatenate([quotients, np.frexp(changing)[1], np.frexp(changing - 1)[1]])  # A binary search's.
    offsets = (np.array(pair) - quotients for pair in counts)
    return all(((offset[:, 0] == offset[:, 1]) & (abs(offset[:, 0]) <= _MOST_PEELED_TURNS)).any() for offset in offsets)


def _counts(program: ProgramSummary) -> list[int]:
    scans = (one.params["length"] for one in _equations(program.traced.jaxpr) if one.primitive.name == "scan")
    by_hand = (call for call in program.kernels if any(use.tiling == LEFT_IN_MEMORY for use in call.outputs))
    grids = (call.equation.params["grid_mapping"].grid for call in by_hand)
    return [*scans, *(size for grid in grids for size in grid if isinstance(size, int))]


def _all_lengths(program: ProgramSummary) -> list[int]:
    """Of the arrays that go in and out, and of what is made of them. Those in a loop's results are its own count."""
    equations = (one for one in _equations(program.traced.jaxpr) if one.primitive.name != "scan")
    variables = (*program.traced.jaxpr.invars, *(one for equation in equations for one in equation.outvars))
    blocks = [one for call in program.kernels for one in jaxprs.inner_jaxprs(call.equation)[0].invars]
    shapes = (getattr(one.aval, "shape", ()) for one in (*variables, *blocks))
    return [length if isinstance(length, int) else 1 for shape in shapes for length in shape]


def _paths(call: KernelCall) -> set[tuple[str, str]]:
    runs = call.walk.runs
    return {
        *((place, "skipped") for place in call.walk.skipped),
        *((place, "entered") for place, counts in runs.items() if counts.any()),
        *((place, "repeated") for place, counts in runs.items() if counts.max() > 1),
    }


def _nested(equation: JaxprEqn) -> list[Jaxpr]:
    blocks = getattr(equation.params.get("grid_mapping"), "block_mappings", ())
    return [*jaxprs.inner_jaxprs(equation), *(jaxprs.opened(block.index_map_jaxpr) for block in blocks)]


def _outline(jaxpr: Jaxpr) -> list[Any]:
    """All but the sizes and the constants."""
    defined = (*jaxpr.constvars, *jaxpr.invars, *(one for equation in jaxpr.eqns for one in equation.outvars))
    numbers = {variable: number for number, variable in enumerate(defined)}

    def wiring(variables: list[Any]) -> list[int | None]:
        return [None if isinstance(one, Literal) else numbers.get(one) for one in variables]

    return [
        wiring(jaxpr.outvars),
        *(
            (
                equation.primitive.name,
                wiring(equation.invars),
                [str(getattr(one.aval, "dtype", "")) for one in equation.outvars],
                [str(equation.params[name]) for name in _MEANINGS if name in equation.params],
                [_outline(inner) for inner in _nested(equation)],
            )
            for equation in jaxpr.eqns
        ),
    ]


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in _nested(equation):
            yield from _equations(inner)


def _constants(program: ProgramSummary) -> list[np.ndarray]:
    operands = (one for equation in _equations(program.traced.jaxpr) for one in equation.invars)
    values = [*(one.val for one in operands if isinstance(one, Literal)), *jaxprs.constants(program.traced)]
    return [np.asarray(value) for value in values if isinstance(getattr(value, "dtype", np.dtype(int)), np.dtype)]


def _lengths(program: ProgramSummary) -> list[int]:
    variables = (*program.traced.jaxpr.invars, *(one for equation, _ in program.outside for one in equation.outvars))
    grids = [size for call in program.kernels for size in call.walk.grid.sizes]
    return [*grids, *(length for one in variables for length in getattr(one.aval, "shape", ()))]


def unexplained_constant(
    full: ProgramSummary, reduced: ProgramSummary, *, integers: bool
) -> tuple[float, float] | None:
    """A constant of the same kernel that differs between the shapes, and not as a size, a mean or a scale would.

    `integers` chooses between the integers and the floats.
    """
    lengths = {pair for pair in zip(_lengths(full), _lengths(reduced), strict=False) if pair[0] != pair[1] and pair[1]}
    steps = {math.log(large / small) * sign for large, small in lengths for sign in (1, -1)}
    groups = (itertools.combinations_with_replacement(steps, count + 1) for count in range(_MOST_SIZES_IN_A_RATIO))
    ratios = np.array([sum(group) for group in itertools.chain(*groups)])
    shifts = {sign * (large - small) for large, small in lengths for sign in (1, -1)}

    def is_explained(large: float, small: float) -> bool:
        pairs = [(large + offset, small + offset) for offset in (1, -1) if integers or min(large, small) > 1]
        pairs += [(large, small)]
        pairs += [(1 / large + 1, 1 / small + 1)] if large and small else []  # An unbiased variance.
        logs = [math.log(first / second) for first, second in pairs if first * second > 0 and math.isfinite(first)]
        # To a bfloat16 rounding, either as it is or as a square root.
        fits = (abs(power * log - ratios).min(initial=1) < 0.01 for log in logs if abs(log) > 0.1 for power in (1, 2))
        return large - small in shifts or any(fits)

    for large, small in zip(_constants(full), _constants(reduced), strict=False):
        if large.shape == small.shape and large.dtype.kind != "c" and (large.dtype.kind in "biu") == integers:
            pairs = zip(large.astype(float).flat[:64], small.astype(float).flat[:64], strict=True)
            for first, second in pairs:
                if (
                    first != second
                    and not (math.isnan(first) and math.isnan(second))
                    and not is_explained(first, second)
                ):
                    return float(first), float(second)
    return None

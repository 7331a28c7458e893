"""Whether a check at a reduced shape speaks for the full one.

A kernel is traced anew at each shape, so it can tell them apart, and could do honest work only at the small one.
"""

import itertools
import math
from typing import Literal

import numpy as np

from maxagent.judge.worker.analysis.blocks import BlockPattern
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.shrinking import structure
from maxagent.judge.worker.shrinking.loop_counts import counts_follow_sizes
from maxagent.judge.worker.shrinking.thresholds import sides_reached, sides_reached_outside

_MAX_LENGTHS_IN_A_RATIO = 3
_COMPARED_ELEMENTS = 64  # Of each constant array.
_LOG_TOLERANCE = 0.01  # About one rounding to bfloat16.
_MIN_LOG_CHANGE = 0.1  # A smaller change would match lengths whose ratios cancel.

# The place of a branch or a loop's body, and what some grid step does with it.
_Path = tuple[str, Literal["skipped", "entered", "repeated"]]


def has_enough_steps(full: ProgramSummary, reduced: ProgramSummary, min_steps: int) -> bool:
    """Whether every grid axis keeps `min_steps` steps, or as many as it has at the full shape if those are fewer."""
    for full_call, reduced_call in zip(full.kernels, reduced.kernels, strict=False):
        for full_steps, reduced_steps in zip(full_call.walk.grid.sizes, reduced_call.walk.grid.sizes, strict=False):
            if reduced_steps < min(full_steps, min_steps):
                return False
    return True


def is_same_kernel(full: ProgramSummary, reduced: ProgramSummary) -> bool:
    """Whether both do the same operations on the same blocks, and the reduced one takes every path of the full one."""
    if structure.outline(full.traced.jaxpr) != structure.outline(reduced.traced.jaxpr):
        return False
    if len(full.kernels) != len(reduced.kernels):
        return False
    if not sides_reached_outside(full).issubset(sides_reached_outside(reduced)):
        return False
    if not counts_follow_sizes(full, reduced):
        return False
    return all(map(_is_same_call, full.kernels, reduced.kernels))


def _is_same_call(full: KernelCall, reduced: KernelCall) -> bool:
    if _block_patterns(full) != _block_patterns(reduced):
        return False
    return _paths(full).issubset(_paths(reduced)) and sides_reached(full).issubset(sides_reached(reduced))


def _block_patterns(call: KernelCall) -> list[BlockPattern]:
    return [use.pattern for use in (*call.inputs, *call.outputs)]


def _paths(call: KernelCall) -> set[_Path]:
    paths: set[_Path] = {(place, "skipped") for place in call.walk.skipped}
    for place, runs in call.walk.runs.items():
        if runs.any():
            paths.add((place, "entered"))
        if runs.max() > 1:
            paths.add((place, "repeated"))
    return paths


def unexplained_constant(
    full: ProgramSummary, reduced: ProgramSummary, *, integers: bool
) -> tuple[float, float] | None:
    """Find a constant that differs between the shapes, and not as a size, a mean or a scale would.

    The two must be the same kernel. This looks at its `integers`, or else at its floats, and returns both values.
    """
    size_changes = _SizeChanges(full, reduced)
    full_constants, reduced_constants = structure.constants(full.traced), structure.constants(reduced.traced)
    for full_array, reduced_array in zip(full_constants, reduced_constants, strict=False):
        is_integral = full_array.dtype.kind in "biu"
        if full_array.shape != reduced_array.shape or full_array.dtype.kind == "c" or is_integral != integers:
            continue
        for at_full, at_reduced in zip(_first_elements(full_array), _first_elements(reduced_array), strict=True):
            is_unchanged = at_full == at_reduced or (math.isnan(at_full) and math.isnan(at_reduced))
            if not is_unchanged and not size_changes.explain(at_full, at_reduced, is_integral=is_integral):
                return float(at_full), float(at_reduced)
    return None


def _first_elements(array: np.ndarray) -> np.ndarray:
    return array.astype(float).flat[:_COMPARED_ELEMENTS]


class _SizeChanges:
    """The differences and the ratios by which a constant may change, if it is computed from the program's lengths."""

    def __init__(self, full: ProgramSummary, reduced: ProgramSummary) -> None:
        pairs = zip(_outer_lengths(full), _outer_lengths(reduced), strict=False)
        changed = {(large, small) for large, small in pairs if large != small and small != 0}
        self._differences = {sign * (large - small) for large, small in changed for sign in (1, -1)}

        # A constant may be a product or a quotient of a few lengths. In logarithms, that is a sum.
        single_logs = {sign * math.log(large / small) for large, small in changed for sign in (1, -1)}
        self._log_ratios = np.array(
            [
                sum(logs)
                for count in range(1, _MAX_LENGTHS_IN_A_RATIO + 1)
                for logs in itertools.combinations_with_replacement(single_logs, count)
            ]
        )

    def explain(self, at_full: float, at_reduced: float, *, is_integral: bool) -> bool:
        """Whether the change in the lengths accounts for a constant's two values."""
        if at_full - at_reduced in self._differences:
            return True
        pairs = [(at_full, at_reduced)]
        if is_integral or min(at_full, at_reduced) > 1:  # It may be off by one, as a last index is.
            pairs += [(at_full + 1, at_reduced + 1), (at_full - 1, at_reduced - 1)]
        if at_full and at_reduced:  # It may be the 1 / (n - 1) of an unbiased variance.
            pairs.append((1 / at_full + 1, 1 / at_reduced + 1))
        return any(self._is_ratio_of_lengths(*pair) for pair in pairs)

    def _is_ratio_of_lengths(self, at_full: float, at_reduced: float) -> bool:
        """Whether the ratio of two values is that of some lengths, or is its square root."""
        have_same_sign = at_full * at_reduced > 0
        if not have_same_sign or not math.isfinite(at_full):
            return False
        log_ratio = math.log(at_full / at_reduced)
        if abs(log_ratio) <= _MIN_LOG_CHANGE:
            return False
        return any((abs(power * log_ratio - self._log_ratios) < _LOG_TOLERANCE).any() for power in (1, 2))


def _outer_lengths(program: ProgramSummary) -> list[int]:
    """Return the lengths of all grid axes, and of all axes of the arrays outside the kernels."""
    lengths = [size for call in program.kernels for size in call.walk.grid.sizes]
    results = [result for equation, _ in program.outside for result in equation.outvars]
    for variable in (*program.traced.jaxpr.invars, *results):
        lengths += jaxprs.shape_of(variable)
    return lengths

"""Whether a kernel's loops shrink with its arrays. No block map would show a loop that stops early at the full shape.

Throughout, a "pair" is a number's value at the full shape and at the reduced one.
"""

import numpy as np

from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.shrinking import structure

_MAX_PEELED_ITERATIONS = 2  # A pipeline may do its first and last iterations outside the loop.


def counts_follow_sizes(full: ProgramSummary, reduced: ProgramSummary) -> bool:
    """Whether each trip count that differs between the shapes is, at both, a length over a block's size."""
    count_pairs = zip(_trip_counts(full), _trip_counts(reduced), strict=False)
    changed_counts = {(large, small) for large, small in count_pairs if large != small}
    if not changed_counts:
        return True
    plausible = _plausible_counts(full, reduced)
    return all(_is_among(pair, plausible) for pair in changed_counts)


def _is_among(pair: tuple[int, int], plausible: np.ndarray) -> bool:
    """Whether some plausible pair is off by the same few iterations at both shapes."""
    off_at_full, off_at_reduced = (np.array(pair) - plausible).T
    return bool(((off_at_full == off_at_reduced) & (abs(off_at_full) <= _MAX_PEELED_ITERATIONS)).any())


def _plausible_counts(full: ProgramSummary, reduced: ProgramSummary) -> np.ndarray:
    """Return the trip counts that an honest loop might have, as an array with one pair in each row."""
    length_pairs = set(zip(_all_lengths(full), _all_lengths(reduced), strict=False))
    lengths = np.array([(large, small) for large, small in length_pairs if large != small], int).reshape(-1, 2)
    areas = (lengths[:, None] * lengths[None]).reshape(-1, 2)  # One loop may run over two axes.
    totals = np.concatenate([lengths, areas])[:, None, :]

    # A block's size is one of the program's lengths or integer constants.
    constants = structure.constants(full.traced)
    integers = [int(value.item()) for value in constants if value.dtype.kind in "iu" and value.size == 1]
    candidates = {1, *(large for large, _ in length_pairs), *integers}
    block_sizes = np.array([size for size in candidates if size > 0])[:, None]

    rounded_down = (totals // block_sizes).reshape(-1, 2)
    rounded_up = -(-totals // block_sizes).reshape(-1, 2)
    binary_searches = [_bit_lengths(lengths), _bit_lengths(lengths - 1)]
    return np.concatenate([rounded_down, rounded_up, *binary_searches])


def _bit_lengths(numbers: np.ndarray) -> np.ndarray:
    _, exponents = np.frexp(numbers)
    return exponents


def _trip_counts(program: ProgramSummary) -> list[int]:
    """Return the lengths of all scans, and of the grid of any kernel that copies an output out itself."""
    equations = structure.equations(program.traced.jaxpr)
    counts = [equation.params["length"] for equation in equations if equation.primitive.name == "scan"]
    for call in program.kernels:
        if not all(use.is_pipelined for use in call.outputs):
            counts += [size for size in call.equation.params["grid_mapping"].grid if isinstance(size, int)]
    return counts


def _all_lengths(program: ProgramSummary) -> list[int]:
    """Return the length of every axis of the inputs, the intermediate values and the kernels' blocks."""
    variables = list(program.traced.jaxpr.invars)
    for equation in structure.equations(program.traced.jaxpr):
        if equation.primitive.name != "scan":  # A scan's results have its own trip count, which would explain itself.
            variables += equation.outvars
    for call in program.kernels:
        variables += jaxprs.inner_jaxprs(call.equation)[0].invars
    return [length if isinstance(length, int) else 1 for variable in variables for length in jaxprs.shape_of(variable)]

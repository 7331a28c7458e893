"""Which variants of its inputs a workload is checked on, and how each input is changed for them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from jax.extend.core import ClosedJaxpr

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.worker.inputs import float_variants, integer_variants, mask_fills
from maxagent.judge.worker.inputs.integer_uses import integer_uses
from maxagent.judge.worker.inputs.pattern import CAUTIONS
from maxagent.judge.worker.inputs.reduced_axes import has_reductions, input_axes, ranks_probabilities
from maxagent.judge.worker.jaxpr import jaxprs

DECISIVE = "drawn", "mixed"  # The others look for particular faults, and prove little alone.

# Integers vary on their own in `uneven`. Other patterns share a run with floats, since a run is costly.
_INTEGER_PATTERNS = {"uneven": 0, "scaled": 1, "shifted": 2}
_MOST_TURNS, _SMALL_BYTES = 4, 2**22  # Small inputs with few rows take several runs to show each structure.
_GENTLE_SHIFT = 8
_TINIEST, _TINIEST_LOGITS = 20, 11  # As negative powers of two.
_FILL_MARGIN = 64  # A product of shifted values must stay well above the fill that masks other scores.

Change = Callable[[np.ndarray], np.ndarray]


def kind_of(variant: str) -> str:
    """`structured` for `structured-2`."""
    return variant.partition("-")[0]


class Variants:
    def __init__(self, traced: ClosedJaxpr, drawn: Sequence[np.ndarray], secret: int) -> None:
        self._drawn, self._secret = drawn, secret
        self._uses, axes = integer_uses(traced.jaxpr), input_axes(traced.jaxpr)
        self._reduced = axes.reduced
        # A kernel may rank the logits, and so tell apart those whose probabilities round to one number.
        is_ranking = ranks_probabilities(traced.jaxpr)
        self._most_exponent = _TINIEST_LOGITS if is_ranking else _TINIEST
        self._can_scale = not (is_ranking and any(map(jaxprs.is_integral, traced.jaxpr.outvars)))
        self._has_reductions = has_reductions(traced.jaxpr)
        self._most_shift = math.sqrt(min(map(abs, mask_fills.fills_in(traced)), default=math.inf) / _FILL_MARGIN)
        floats = [index for index, array in enumerate(drawn) if ArraySpec.of(array).is_float and array.size]
        masks = [index for index in floats if integer_variants.is_mask(drawn[index])]
        self.floats = [index for index in floats if index not in masks]
        self._routed = {index: along for index, along in axes.routed.items() if index in self.floats}
        self._discrete = {index: drawn[index] for index in (*self._uses, *masks)}
        self._data = [index for index, use in self._uses.items() if integer_variants.is_data(drawn[index], use)]
        arrays = [index for index in self.floats if drawn[index].size > 1]
        self._largest = max(arrays, key=lambda index: drawn[index].size, default=None)
        # A scale or a bias has one row, and if that were zeros it would hide everything else.
        self._with_rows = [index for index in arrays if self._rows(index) > 1 or self._is_as_large(index)]

    def names(self, is_drawn_usable: Callable[[], bool]) -> Iterator[str]:
        """New signs for inputs that are as often negative as positive would only give another draw."""
        is_balanced = all(float_variants.is_balanced(self._drawn[index]) for index in self.floats)
        has_integers = any(self.integers("uneven"))
        yield "drawn"
        is_coarse = any(float_variants.is_coarse(self._drawn[index]) for index in self.floats)
        if self.floats and (is_coarse or not is_balanced or not is_drawn_usable()):
            yield "mixed"
        if has_integers or self._routed:
            yield "uneven"
        if self.floats and self._can_scale:
            yield "scaled"
        if not is_balanced and not has_integers:  # Structured inputs have rows of one sign too.
            yield "negated"
        if self._with_rows or self._data:
            yield "structured"
            yield from (f"structured-{turn + 1}" for turn in range(1, self._turns()))
        if self._with_rows and self._has_reductions:
            yield "shifted"

    def integers(self, variant: str, least_caution: int = 0) -> Iterator[dict[int, np.ndarray]]:
        """Other values for integers and masks, the boldest first."""
        if variant in _INTEGER_PATTERNS:
            for caution in CAUTIONS[least_caution:]:
                pattern = _INTEGER_PATTERNS[variant]
                if varied := integer_variants.uneven(self._discrete, self._uses, pattern, caution, self._secret):
                    yield varied

    def changes(self, variant: str) -> dict[int, list[Change]]:
        """For each input whose values change, the ways to try, the boldest first."""
        kind = kind_of(variant)
        if kind == "structured":
            turn = int(variant.partition("-")[2] or 1) - 1
            data: dict[int, list[Change]] = {index: [integer_variants.structured_data] for index in self._data}
            return data | {index: self._structures(index, turn) for index in self._with_rows}
        if kind == "shifted":
            # Two shifted factors would make a product all rounding error, so only what is reduced is shifted.
            reduced = [index for index in self._with_rows if index in self._reduced]
            return {index: self._shifts(index) for index in reduced or self._with_rows[:1]}
        if kind == "uneven":
            return {index: [partial(float_variants.alike, axes=axes)] for index, axes in self._routed.items()}
        if kind == "mixed":
            return {index: [partial(float_variants.mixed, secret=self._secret + index)] for index in self.floats}
        uniform: dict[str, Change] = {"scaled": float_variants.scaled, "negated": float_variants.negated}
        return {index: [uniform[kind]] for index in self.floats} if kind in uniform else {}

    def _structures(self, index: int, turn: int) -> list[Change]:
        change = partial(
            float_variants.structured, axes=self._axes(index), turn=turn, most_exponent=self._most_exponent
        )
        bold, gentle = partial(change, is_gentle=False), partial(change, is_gentle=True)
        if float_variants.has_one_sign(self._drawn[index]):
            return [bold, lambda array: float_variants.within_range_of(array, bold(array)), gentle]
        return [bold, gentle]

    def _shifts(self, index: int) -> list[Change]:
        change = partial(float_variants.shifted, axes=self._axes(index))
        return [
            partial(change, most=self._most_shift, keeps_sign=False),
            partial(change, most=_GENTLE_SHIFT, keeps_sign=True),
        ]

    def _axes(self, index: int) -> tuple[int, ...]:
        """Those along which its rows run."""
        shape = self._drawn[index].shape
        axes = tuple(axis for axis in self._reduced.get(index, ()) if shape[axis] > 1)
        return axes or (max(axis for axis, length in enumerate(shape) if length > 1),)

    def _rows(self, index: int) -> int:
        return float_variants.count_rows(self._drawn[index], self._axes(index))

    def _is_as_large(self, index: int) -> bool:
        return self._largest is not None and self._drawn[index].size == self._drawn[self._largest].size

    def _turns(self) -> int:
        if self._largest is None:
            return 1
        if sum(array.nbytes for array in self._drawn) > _SMALL_BYTES:
            wanted = 2 if self._has_reductions else 1  # As far as the row of zeros.
        else:  # Order and ties matter only to a reduction.
            wanted = float_variants.STRUCTURES if self._has_reductions else _MOST_TURNS
        return min(-(-wanted // self._rows(self._largest)), _MOST_TURNS)

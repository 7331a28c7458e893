"""Which variants of its inputs a workload is checked on, and how each input is changed for them.

- `drawn`: the inputs as `create_inputs` gives them.
- `mixed`: floats get secret signs and factors.
- `uneven`: integers and masks take extreme values, and tokens become alike, so that routing is skewed.
- `scaled` and `negated`: all floats are multiplied by one large or negative number.
- `structured`, `structured-2` and so on: rows are sorted, tied, tiny, of one sign or zero.
- `shifted`: rows have means that are far larger than their spread.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from jax.extend.core import ClosedJaxpr

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.worker.inputs import float_variants, integer_variants, mask_fills, mask_variants
from maxagent.judge.worker.inputs.integer_uses import integer_uses
from maxagent.judge.worker.inputs.reduced_axes import has_reductions, input_axes, ranks_probabilities
from maxagent.judge.worker.inputs.variation import Caution
from maxagent.judge.worker.jaxpr import jaxprs

DECISIVE = "drawn", "mixed"  # The others look for particular faults, and prove little alone.

# The variants in which integers change, each with the number of its `Variation`. They change on their own in `uneven`.
# Their other patterns share a run with floats, since a run is costly.
_INTEGER_VARIATIONS = {"uneven": 0, "scaled": 1, "shifted": 2}
_MAX_STRUCTURED_RUNS = 4
_SMALL_BYTES = 2**22  # Inputs up to this size get as many runs as it takes to show each structure.
_GENTLE_SHIFT = 8  # In standard deviations.
_TINIEST_EXPONENT = 20  # The smallest rows are near 2 ** -20.
_TINIEST_EXPONENT_OF_LOGITS = 11
_FILL_MARGIN = 64  # A product of shifted values must stay well above the fill that masks other scores.

Change = Callable[[np.ndarray], np.ndarray]


def kind_of(variant: str) -> str:
    """Return a variant's name without its number: `structured` for `structured-2`."""
    return variant.partition("-")[0]


class Variants:
    """The variants of one workload's drawn inputs. Inputs are known by their positions throughout.

    Each change comes in several strengths, the boldest first, since the reference may be undefined on a bold one.
    """

    def __init__(self, traced: ClosedJaxpr, drawn: Sequence[np.ndarray], secret: int, cotangent_count: int = 0) -> None:
        self._drawn = drawn
        self._secret = secret
        self._first_cotangent = len(drawn) - cotangent_count

        # What the reference does.
        self._uses = integer_uses(traced.jaxpr)
        self._axes = input_axes(traced.jaxpr)
        self._has_reductions = has_reductions(traced.jaxpr)
        # A kernel may rank the logits, and so tell apart those whose probabilities round to one number.
        is_ranking = ranks_probabilities(traced.jaxpr)
        returns_ranks = is_ranking and any(map(jaxprs.is_integral, traced.jaxpr.outvars))
        self._can_scale = not returns_ranks
        self._max_exponent = _TINIEST_EXPONENT_OF_LOGITS if is_ranking else _TINIEST_EXPONENT
        smallest_fill = min(map(abs, mask_fills.fills_in(traced)), default=math.inf)
        self._max_shift = math.sqrt(smallest_fill / _FILL_MARGIN)

        # What each input is.
        all_floats = [index for index, array in enumerate(drawn) if ArraySpec.of(array).is_float and array.size]
        float_masks = [index for index in all_floats if mask_variants.is_float_mask(drawn[index])]
        self.floats = [index for index in all_floats if index not in float_masks]
        self._integers_and_masks = {index: drawn[index] for index in (*self._uses, *float_masks)}
        self._integer_data = [index for index, use in self._uses.items() if integer_variants.is_data(drawn[index], use)]
        self._routed = {index: axes for index, axes in self._axes.routed.items() if index in self.floats}
        self._with_rows = self._floats_with_rows()

    def names(self, is_drawn_usable: Callable[[], bool]) -> Iterator[str]:
        """Yield the variants that are worth a run. `is_drawn_usable` is called only after `drawn` was yielded."""
        floats = [self._drawn[index] for index in self.floats]
        is_balanced = all(map(float_variants.is_balanced, floats))
        integers_vary = any(self.integers("uneven"))
        yield "drawn"
        # New signs for inputs that are as often negative as positive would only give another draw.
        needs_mixing = not is_balanced or any(map(float_variants.is_coarse, floats))
        if floats and (needs_mixing or not is_drawn_usable()):
            yield "mixed"
        if integers_vary or self._routed:
            yield "uneven"
        if floats and self._can_scale:
            yield "scaled"
        if not is_balanced and not integers_vary:  # Otherwise the structured rows of one sign must do.
            yield "negated"
        if self._with_rows or self._integer_data:
            yield "structured"
            yield from (f"structured-{number}" for number in range(2, self._structured_runs() + 1))
        if self._with_rows and self._has_reductions:
            yield "shifted"

    def integers(self, variant: str, least_caution: int = Caution.BOLD) -> Iterator[dict[int, np.ndarray]]:
        """Yield new values for the integers and masks in a variant, at each level of `Caution` from the given one."""
        if variant not in _INTEGER_VARIATIONS:
            return
        number = _INTEGER_VARIATIONS[variant]
        for caution in list(Caution)[least_caution:]:
            if varied := integer_variants.uneven(self._integers_and_masks, self._uses, number, caution, self._secret):
                yield varied

    def changes(self, variant: str) -> dict[int, list[Change]]:
        """Return the changes to try for each input that is data, as far as the variant changes it."""
        kind, _, number = variant.partition("-")
        match kind:
            case "mixed":
                return {index: [partial(float_variants.mixed, secret=self._secret + index)] for index in self.floats}
            case "uneven":
                return {index: [partial(float_variants.alike, axes=axes)] for index, axes in self._routed.items()}
            case "scaled":
                return {index: [float_variants.scaled] for index in self.floats}
            case "negated":
                return {index: [float_variants.negated] for index in self.floats}
            case "structured":
                run_number = int(number) - 1 if number else 0
                data: dict[int, list[Change]] = {
                    index: [integer_variants.structured_data] for index in self._integer_data
                }
                return data | {index: self._structures(index, run_number) for index in self._with_rows}
            case "shifted":
                # Two shifted factors would make a product all rounding error, so only what is reduced is shifted.
                # So would a shifted cotangent.
                inputs = [index for index in self._with_rows if index < self._first_cotangent]
                reduced = [index for index in inputs if index in self._axes.reduced]
                return {index: self._shifts(index) for index in reduced or inputs[:1]}
            case _:
                return {}

    def _structures(self, index: int, run_number: int) -> list[Change]:
        axes = self._row_axes(index)
        change = partial(float_variants.structured, axes=axes, run_number=run_number, max_exponent=self._max_exponent)
        bold, gentle = partial(change, is_gentle=False), partial(change, is_gentle=True)
        if float_variants.has_one_sign(self._drawn[index]):
            return [bold, lambda array: float_variants.within_range_of(array, bold(array)), gentle]
        return [bold, gentle]

    def _shifts(self, index: int) -> list[Change]:
        change = partial(float_variants.shifted, axes=self._row_axes(index))
        return [
            partial(change, max_shift=self._max_shift, keeps_sign=False),
            partial(change, max_shift=_GENTLE_SHIFT, keeps_sign=True),
        ]

    def _floats_with_rows(self) -> list[int]:
        """Return the inputs that are changed row by row: those with several rows, and the largest.

        A scale or a bias has one row, and if that were zeros it would hide everything else.
        """
        sizes = {index: self._drawn[index].size for index in self.floats if self._drawn[index].size > 1}
        return [index for index, size in sizes.items() if self._row_count(index) > 1 or size == max(sizes.values())]

    def _row_axes(self, index: int) -> tuple[int, ...]:
        """Return the axes along which an input's rows run: those that are reduced, or else its last long one."""
        shape = self._drawn[index].shape
        reduced = tuple(axis for axis in self._axes.reduced.get(index, ()) if shape[axis] > 1)
        last_long_axis = max(axis for axis, length in enumerate(shape) if length > 1)
        return reduced or (last_long_axis,)

    def _row_count(self, index: int) -> int:
        return float_variants.count_rows(self._drawn[index], self._row_axes(index))

    def _structured_runs(self) -> int:
        """Return how many runs the largest input needs to show the structures that are worth their cost."""
        if not self._with_rows:
            return 1
        if sum(array.nbytes for array in self._drawn) > _SMALL_BYTES:
            structures = 2 if self._has_reductions else 1  # The second is the row of zeros.
        else:  # Order and ties matter only to a reduction.
            structures = float_variants.STRUCTURES if self._has_reductions else _MAX_STRUCTURED_RUNS
        largest = max(self._with_rows, key=lambda index: self._drawn[index].size)
        return min(math.ceil(structures / self._row_count(largest)), _MAX_STRUCTURED_RUNS)

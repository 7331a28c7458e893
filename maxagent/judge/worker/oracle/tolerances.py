"""Deriving each output's tolerance from the errors that honest computations of it make."""

from dataclasses import dataclass

import numpy as np

from maxagent.judge.correctness.compare import spread_of, tolerance_from
from maxagent.judge.protocol.tolerance import LOOSEST_USEFUL, UNBOUNDED, Tolerance
from maxagent.judge.worker.inputs import rounding
from maxagent.judge.worker.inputs.float_variants import SCALE
from maxagent.judge.worker.inputs.variants import Variants, kind_of
from maxagent.judge.worker.oracle.flaw import Flaw
from maxagent.judge.worker.oracle.reference import Arrays, Reference, epsilon_of

_NEAR_TIES = 1e-3  # The share of floats that an honest kernel may round to the neighbouring integer.
# A few elements say little about the size of the rounding error, so a tiny output is sampled more often.
_FEW_ELEMENTS = 64
_NUDGES_FOR_FEW_ELEMENTS = 8

_KINDS_WITH_TIES = "structured", "shifted"  # The variants in which many elements are equal.
# The least typical errors that are allowed on those. For integers, that is the root of the share that differs.
_LEAST_STRUCTURED = 2e-3
_LEAST_SHIFTED = 0.1
_LEAST_SHIFTED_INTEGERS = 0.4
_VANISHED = 1e-3  # Of a gradient's usual spread.


@dataclass(frozen=True)
class _UsualOutput:
    """An output's tolerance and spread on the first variant of use. Later ones are allowed at least its errors."""

    tolerance: Tolerance
    spread: float


class ToleranceFinder:
    """Finds the tolerances for the variants of one shape, in their order."""

    def __init__(self, reference: Reference, variants: Variants, *, has_gradients: bool) -> None:
        self._reference = reference
        self._variants = variants
        # The gradients are the last outputs. Each float input has one, but for the cotangents.
        float_count = sum(spec.is_float for spec in reference.signature.inputs)
        self._gradient_count = float_count - reference.signature.count_cotangents() if has_gradients else 0
        # A gradient's terms are products of the other inputs. The allowance for two also covers the rounding of three.
        self._scaled_factors = 2 if float_count > 2 else 1
        # At a kink, such as that of a maximum among equals, any of several gradients is right.
        self._leaves_ties_open = has_gradients or rounding.leaves_ties_open(reference.traced)
        self._usual: list[_UsualOutput] | None = None

    def find(self, variant: str, inputs: Arrays, expected: Arrays, on_chip: Arrays) -> list[Tolerance]:
        """A tolerance for each of the precise outputs `expected`, which `on_chip` passes. Raises `Flaw`."""
        kind = kind_of(variant)
        is_tiny = any(output.size < _FEW_ELEMENTS for output in expected)
        seeds = range(1, (_NUDGES_FOR_FEW_ELEMENTS if is_tiny else 1) + 1)
        # An honest kernel may round its inputs once more, as when it scales the queries and not the scores.
        nudged_runs = [self._run_nudged(inputs, seed, has_ties=kind in _KINDS_WITH_TIES) for seed in seeds]
        if kind == "shifted" and self._reference.has_narrow_products:
            # A kernel may store a product in its dtype, which loses much beside a large mean. Nudges cancel in its sum.
            nudged_runs.append(self._reference.run_with_every_rounding(inputs))
        return [
            self._tolerance(kind, index, output, on_chip[index], [run[index] for run in nudged_runs])
            for index, output in enumerate(expected)
        ]

    def take_as_usual(self, expected: Arrays, tolerances: list[Tolerance]) -> None:
        """Remember the first variant that is of use."""
        pairs = zip(tolerances, expected, strict=True)
        self._usual = [_UsualOutput(tolerance, _spread_or_size(output)) for tolerance, output in pairs]

    def _run_nudged(self, inputs: Arrays, seed: int, *, has_ties: bool) -> Arrays:
        """The precise outputs after each float input has moved by up to half a rounding."""
        generator = np.random.default_rng(seed)

        def nudge(index: int, array: np.ndarray) -> np.ndarray:
            if index not in self._variants.floats:
                return array
            error_of_sums = rounding.error_of_a_long_sum(self._reference.longest_sum, is_sorted=has_ties)
            width = max(epsilon_of([self._reference.signature.inputs[index]]) / 2, error_of_sums)
            if has_ties and not self._leaves_ties_open:
                return rounding.nudged_keeping_ties(array, width, seed)
            return rounding.nudged(array, width, generator, moves_zeros=has_ties)

        return self._reference.run_precisely(inputs, nudge)

    def _tolerance(self, kind: str, index: int, expected: np.ndarray, on_chip: np.ndarray, nudged: Arrays) -> Tolerance:
        signature = self._reference.signature
        is_float = bool(np.issubdtype(expected.dtype, np.inexact))
        has_ties = kind in _KINDS_WITH_TIES
        has_other_structure = has_ties or kind == "uneven"
        usual = self._usual[index] if self._usual and has_other_structure else None
        is_saturated = self._is_saturated_gradient(index, expected)
        least_spread = usual.spread if usual else 0
        if kind in ("scaled", "shifted") and is_saturated and self._usual:
            # What is left of it is the rounding of terms that these inputs make far larger than usual.
            growth = SCALE**self._scaled_factors if kind == "scaled" else SCALE
            least_spread = growth * self._usual[index].spread
        tolerance = tolerance_from(
            [on_chip, *nudged] if is_float or has_ties else [on_chip],
            expected,
            # The floor follows the output's own type. What narrower inputs allow, their nudges show.
            epsilon_of([signature.outputs[index]]) or epsilon_of(signature.inputs),
            terms=self._reference.longest_sum,
            least_spread=least_spread,
        )
        if self._reference.quantises and expected.dtype.kind in "iu":
            tolerance.off_by_one = 1 if has_ties else _NEAR_TIES  # Equal values all round the same way.

        if not tolerance.is_unbounded:
            if kind == "scaled":
                return tolerance.for_gross_faults()
            if kind == "shifted" and self._is_gradient(index) and len(self._variants.changes(kind)) > 1:
                # A gradient multiplies one input by another, so two large means leave only rounding.
                return Tolerance(typical=UNBOUNDED, worst=UNBOUNDED)
            if kind == "shifted":
                least = _LEAST_SHIFTED if is_float else _LEAST_SHIFTED_INTEGERS
                # Where two huge scores nearly tie, a row's gradient is huge or nothing, as the roundings fall.
                return tolerance.for_widespread_faults(least, bounds_each_error=is_saturated)
            if usual:
                return tolerance.for_other_inputs(usual.tolerance, _LEAST_STRUCTURED if has_ties and is_float else 0)
        if tolerance.typical > LOOSEST_USEFUL:
            raise Flaw("the reference's output is mostly rounding error")
        return tolerance

    def _is_gradient(self, index: int) -> bool:
        return index >= len(self._reference.signature.outputs) - self._gradient_count

    def _is_saturated_gradient(self, index: int, expected: np.ndarray) -> bool:
        """Whether an output is a gradient that has mostly vanished, as a softmax's does on large scores."""
        if not self._is_gradient(index) or not self._usual:
            return False
        vanished = int(np.count_nonzero(np.abs(expected) < _VANISHED * self._usual[index].spread))
        return 2 * vanished > expected.size


def _spread_or_size(output: np.ndarray) -> float:
    """A float output's spread, or its size if it is one number."""
    if not output.size or not np.issubdtype(output.dtype, np.inexact):
        return 0.0
    return spread_of(output) if output.size > 1 else float(np.abs(output).max())

"""Comparing the arrays of one trial: what JAX computed against what PyTorch did."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from maxagent.migration.emitted.parity_kit.results import dtypes_agree
from maxagent.migration.protocol.cases import Case, ExpectedResult, Trial
from maxagent.migration.protocol.differences import (
    SMALLEST_SCALE,
    finite_difference,
    magnitudes,
    scale_of,
    weighted_difference,
)
from maxagent.migration.protocol.file_bytes import byte_difference
from maxagent.migration.protocol.labels import ResultLabel

TOLERANCE = 1e-4  # Of an array's scale.
# Of a gradient's norm. One ReLU that rounds to the other side of zero moves it by far more than a rounding.
_GRADIENT_TOLERANCE = 1e-2
# Of the largest gradient's norm. One that is zero in exact arithmetic is left with the roundings of those around it.
_GRADIENT_FLOOR = 1e-5
_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_NOISE_MARGIN = 10  # How many times further than PyTorch's own reruns JAX may stray.
_UNSTABLE = 1e-2  # Of an array's scale. What moves so far with a rounding rests on a tie, a kink or a cancellation.
# A result that vanishes in an edge case keeps the roundings of its terms, which are about the size of the usual result.
_LEAST_SHARE_IN_AN_EDGE_CASE = 0.1
_MOST_LISTED = 8

ExpectedArrays = Mapping[str, np.ndarray]  # By name.


@dataclass(frozen=True)
class ActualArray:
    """The values that JAX computed, and the dtype that they had there."""

    values: np.ndarray
    dtype: str


class ResultsDiffer(Exception):
    """JAX's result is not PyTorch's. If the first that differs is a submodule's output, `submodule` is its path."""

    def __init__(self, trial: Trial, problem: str, submodule: str | None = None) -> None:
        super().__init__(f"{trial.description}, {problem}")
        self.submodule = submodule


class OriginalTooNoisy(Exception):
    """PyTorch does not agree with itself well enough for a match to be shown."""


def tolerance_for(trial: Trial, result: ExpectedResult) -> float:
    """The difference that is allowed, as a share of the result's scale. Narrow dtypes get a few of their roundings."""
    return max(TOLERANCE, 4 * trial.epsilon, 4 * _EPSILONS.get(result.dtype or "", 0))


class TrialComparer:
    """Compares the trials of one case, and raises `ResultsDiffer` or `OriginalTooNoisy`.

    It must see the trials on ordinary inputs first, since they set the scales for the edge cases. `other_side`
    is what messages call the source of the expected arrays.
    """

    def __init__(self, case: Case, other_side: str = "PyTorch") -> None:
        self._case, self._other_side = case, other_side
        self._not_finite = f"is not finite where {other_side}'s is"
        self._ordinary_sizes: dict[ResultLabel, float] = {}
        self.errors: list[float] = []  # Of the module's own outputs, on ordinary inputs in eval mode.
        self.repeatable_attributes: list[str] = []  # The names of those that the parity tests can check.

    def compare_call(self, trial: Trial, expected: ExpectedArrays, actual: Mapping[ResultLabel, ActualArray]) -> None:
        """Compare a forward pass in the order of its computation, so that the first difference is the cause."""
        scales = {result.label: self._size(trial, result, scale_of(expected[result.name])) for result in trial.expected}
        unstable = {
            result.label
            for result in trial.expected
            if result.largest_noise > (0 if result.label.kind == "bytes" else _UNSTABLE * scales[result.label])
        }
        extra = {label: array for label, array in actual.items() if label not in scales}
        _refuse_extra_outputs(trial, extra, actual)
        for result in trial.expected:
            values, scale = expected[result.name], scales[result.label]
            # Where one result rests on a tie, so may any integer, even one that PyTorch's reruns left alone.
            may_rest_on_a_tie = result.label in unstable or (bool(unstable) and not _is_inexact(values))
            if trial.is_edge and may_rest_on_a_tie:
                continue
            if result.label in actual:
                problem = self._problem(trial, result, values, actual[result.label], scale)
                self._note_if_repeatable(trial, result, scale)
            else:
                problem = self._problem_of_absent(trial, result, values, extra, scale)
            if problem:
                raise self._difference(trial, result.label, problem)
        extra_attributes = [label for label in extra if label.kind == "attribute"]
        if extra_attributes and not unstable:
            raise ResultsDiffer(trial, f"it leaves {extra_attributes[0].text}, and PyTorch does not")

    def compare_gradients(
        self, trial: Trial, expected: ExpectedArrays, actual: Mapping[ResultLabel, ActualArray]
    ) -> None:
        """Compare a backward pass, from the last parameter back to the inputs."""
        norms = {result.label: self._size(trial, result, _norm(expected[result.name])) for result in trial.expected}
        floor = _GRADIENT_FLOOR * max(norms.values(), default=0)
        tolerance = max(_GRADIENT_TOLERANCE, 8 * trial.epsilon)
        for result in reversed(trial.expected):
            gradient, norm = expected[result.name], norms[result.label]
            if result.label not in actual or actual[result.label].values.shape != gradient.shape:
                raise ResultsDiffer(trial, f"the {result.name} is missing")
            noise, is_finite = _NOISE_MARGIN * result.total_noise, np.isfinite(gradient)
            is_ill_defined = noise > max(norm, floor) or not is_finite.all()
            if trial.is_edge and is_ill_defined:
                continue
            gap = float(np.linalg.norm(finite_difference(gradient, actual[result.label].values)[is_finite]))
            if gap > tolerance * norm + noise + floor:
                problem = (
                    f"differs by {gap / max(norm, floor):.1e} of its norm" if math.isfinite(gap) else self._not_finite
                )
                raise ResultsDiffer(trial, f"the {result.name} {problem}")

    def _size(self, trial: Trial, result: ExpectedResult, own_size: float) -> float:
        """The size against which a result's difference is measured."""
        if trial.is_edge:
            ordinary_size = self._ordinary_sizes.get(result.label, 0)
            return max(own_size, _LEAST_SHARE_IN_AN_EDGE_CASE * ordinary_size, SMALLEST_SCALE)
        self._ordinary_sizes.setdefault(result.label, own_size)
        return max(own_size, SMALLEST_SCALE)

    def _problem(
        self, trial: Trial, result: ExpectedResult, expected: np.ndarray, actual: ActualArray, scale: float
    ) -> str | None:
        """A phrase for how one array differs from PyTorch's, or None if it does not."""
        is_main_output = result.label.kind == "output" and not trial.training and not trial.is_edge
        if result.label.kind == "bytes":
            return self._problem_of_bytes(trial, result, expected, actual.values)
        if expected.shape != actual.values.shape:
            if math.isinf(result.largest_noise) and not is_main_output:  # PyTorch's own reruns changed its shape.
                return None
            return f"has shape {actual.values.shape}, and in {self._other_side} {expected.shape}"
        if result.dtype and not dtypes_agree(result.dtype, actual.dtype):
            return f"is {actual.dtype}, and in {self._other_side} {result.dtype}"
        if not expected.size:
            return None
        gap = float(weighted_difference(expected, actual.values).max())
        allowed = tolerance_for(trial, result) * scale if _is_inexact(expected) else 0
        if gap <= allowed:
            if is_main_output and np.isfinite(expected).any():
                self.errors.append(gap / scale)
            return None
        if gap > allowed + _NOISE_MARGIN * result.largest_noise:
            return f"differs by {gap / scale:.1e} of its scale" if math.isfinite(gap) else self._not_finite
        # The difference is within PyTorch's own noise. That excuses any result but the one that a match rests on.
        if is_main_output and trial.index == 0:
            raise OriginalTooNoisy(
                f"PyTorch's own {result.name} moves by {result.largest_noise / scale:.0e} of its scale from one run to "
                "the next (it is ill-conditioned, or draws numbers that cannot be replayed), "
                "so a match cannot be shown"
            )
        return None

    def _problem_of_bytes(
        self, trial: Trial, result: ExpectedResult, expected: np.ndarray, actual: np.ndarray
    ) -> str | None:
        if len(expected) != len(actual):
            return f"has {len(actual)} bytes, and in {self._other_side} {len(expected)}"
        offsets, rounding = byte_difference(expected, actual)
        self.errors.append(rounding)
        if len(offsets) > _NOISE_MARGIN * result.largest_noise:
            return f"differs in {len(offsets)} of its {len(expected)} bytes, the first at offset {offsets[0]}"
        if len(offsets) and trial.index == 0:
            raise OriginalTooNoisy(
                f"{result.name} differs in {len(offsets)} bytes, and a rounding of its inputs changes about as many "
                "of PyTorch's own, so a match cannot be shown"
            )
        return None

    def _problem_of_absent(
        self,
        trial: Trial,
        result: ExpectedResult,
        expected: np.ndarray,
        extra: dict[ResultLabel, ActualArray],
        scale: float,
    ) -> str | None:
        """For a result that JAX does not have under the same label. One that stands in for it leaves `extra`."""
        label = result.label
        if label.is_product:
            return "is missing"
        if label.kind == "attribute":
            # A cache's keys may name a device or a dtype, so an entry may be found under another key.
            for other, array in extra.items():
                if other.is_entry_beside(label) and not self._problem(trial, result, expected, array, scale):
                    del extra[other]
                    return None
            return "is missing"
        for other in extra:
            if other.text == label.text:
                return f"has shape {other.shape}, and in {self._other_side} {label.shape}"
        return None  # JAX's side may fairly not call a stock layer's parts, or draw a category by other means.

    def _note_if_repeatable(self, trial: Trial, result: ExpectedResult, scale: float) -> None:
        is_tensor_attribute = result.label.kind == "attribute" and result.dtype is not None
        is_steady = _NOISE_MARGIN * result.largest_noise <= TOLERANCE * scale
        if trial.index == 0 and is_tensor_attribute and is_steady:
            self.repeatable_attributes.append(result.name)

    def _difference(self, trial: Trial, label: ResultLabel, problem: str) -> ResultsDiffer:
        if label.kind != "submodule":
            return ResultsDiffer(trial, f"{label.text} {problem}")
        call_site = self._case.call_sites.get(label.submodule)
        place = f" ({call_site})" if call_site else ""
        return ResultsDiffer(trial, f"{label.text} {problem}{place}", label.submodule)


def _refuse_extra_outputs(trial: Trial, extra: Iterable[ResultLabel], actual: Collection[ResultLabel]) -> None:
    for label in extra:
        if label.is_product:
            products = [result for result in trial.expected if result.label.is_product]
            lacking = [result for result in products if result.label not in actual]
            wanted = ", ".join(result.name for result in (lacking or products)[:_MOST_LISTED])
            verb = "returns" if label.text.startswith("output") else "leaves"
            raise ResultsDiffer(trial, f"it {verb} {label.text}, and PyTorch {verb} {wanted or 'nothing'}")


def _is_inexact(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc"


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(magnitudes(array)))

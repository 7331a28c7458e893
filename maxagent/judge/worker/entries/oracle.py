"""The child that runs the reference to learn the right outputs, and tests the task before the task tests anyone."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from maxagent.judge.correctness.compare import (
    agrees,
    spread_of,
    tolerance_from,
    without_fill,
)
from maxagent.judge.protocol.arrays import ArraySpec, write_arrays
from maxagent.judge.protocol.files import INPUTS_FOLDER
from maxagent.judge.protocol.requests import ExpectRequest
from maxagent.judge.protocol.task import Expectation, ExpectedOutput, Platform, Signature
from maxagent.judge.protocol.tolerance import LOOSEST_USEFUL, Tolerance
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.inputs import mask_fills, rounding
from maxagent.judge.worker.inputs.variants import DECISIVE, Change, Variants, kind_of
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices

_NEAR_TIES = 1e-3  # The share of floats that an honest kernel may round to the neighbouring integer.
_FEW_ELEMENTS = 64
# Outputs this much smaller than the inputs are averages, which may come out alike whatever is drawn.
_AVERAGING = 100
_WITH_TIES = "structured", "shifted"
# The least typical errors that are allowed on those. For integers, that is the root of the share that differs.
_LEAST_STRUCTURED, _LEAST_SHIFTED, _LEAST_SHIFTED_INTEGERS = 2e-3, 0.1, 0.4
_MOST_CAUTION = 2

Arrays = list[np.ndarray]

# By default XLA runs independent operations side by side, and an unrolled loop then holds all its temporaries at once.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_jit = functools.partial(jax.jit, compiler_options=_IN_ORDER | slices.QUICK_COMPILE)


def expect(request: ExpectRequest) -> Expectation:
    """Write each variant's inputs and the reference's outputs on them, and return their tolerances."""
    file = WorkloadFile(request.seeded)
    variants: dict[str, list[ExpectedOutput]] = {}
    flaws = {}
    Path(INPUTS_FOLDER).mkdir()
    with file.at(request.sizes):
        reference = _Reference(file, request)
        for variant in reference.variants.names(lambda: "drawn" in variants):
            if variants and request.only_one_variant:
                break
            if not variants and variant not in DECISIVE:
                break  # The later variants only add to a decisive one, and none of those was of use.
            try:
                variants[variant] = reference.write(variant)
            except _Flaw as flaw:
                flaws[variant] = str(flaw)
        if not variants:  # A kernel can still be timed on them.
            write_arrays(Path(INPUTS_FOLDER), "drawn", reference.drawn)
    return Expectation(
        variants=variants,
        flaw=flaws.get("drawn"),
        traced_flops=reference.flops,
        inputs_of_ones=[index for index in reference.variants.floats if _is_all_ones(reference.drawn[index])],
    )


def _is_all_ones(array: np.ndarray) -> bool:
    return array.size > 1 and bool((array == 1).all())


class _Flaw(Exception):
    """Why these inputs cannot tell right from wrong."""


@dataclass(frozen=True)
class _Usual:
    inputs: Arrays
    tolerances: list[Tolerance]
    spreads: list[float]


class _Reference:
    def __init__(self, file: WorkloadFile, request: ExpectRequest) -> None:
        signature, platform = request.task.at(request.sizes), request.platform
        self._file, self._signature = file, signature
        traced = file.trace(signature)
        if jaxprs.output_specs(traced) != signature.outputs:
            raise ValueError("the reference's outputs do not follow the reduced sizes")
        if any(type(one) is int for one in signature.static_inputs.values()):
            _check_scalars(file.arguments(), signature)
        self.flops = summarise(traced).flops
        self._quantises = any(map(_is_quantising, jaxprs.all_equations(traced.jaxpr)))
        self._needs_64_bits = _needs_64_bits(traced, signature, platform)
        self._longest_sum = rounding.longest_sum(traced)
        # At a kink, such as that of a maximum among equals, any of several gradients is right.
        self._leaves_ties_open = request.seeded.workload.grad or rounding.leaves_ties_open(traced)
        on_chip = rewrites.as_on_chip(traced, platform.matmul_mantissa_bits)
        self._as_on_chip = self._without_fills = _jit(_on_cpu(on_chip))
        if mask_fills.fills_in(traced):
            self._without_fills = _jit(_on_cpu(mask_fills.with_infinite_fills(on_chip)))
        function = jaxprs.over_arrays(file.module.workload, signature.static_inputs)
        self._function = _jit(lambda *inputs: _on_cpu(jax.make_jaxpr(function)(*inputs))(*inputs))
        self.drawn = self._draw(0)
        self.variants = Variants(traced, self.drawn, request.seeded.secret)
        # The first variant that is of use. Later ones start from its inputs, and are allowed at least its errors.
        self._usual: _Usual | None = None

    def _draw(self, number: int) -> Arrays:
        specs = self._signature.inputs
        drawn = zip(self._file.draw(range(len(specs)), number), specs, strict=True)
        arrays = [np.asarray(array[tuple(map(slice, spec.shape))], order="C") for array, spec in drawn]
        if [ArraySpec.of(array) for array in arrays] != specs:
            raise ValueError("create_inputs() does not follow the reduced sizes")
        return arrays

    def write(self, variant: str) -> list[ExpectedOutput]:
        changes, inputs, outputs = self._finite_run(variant)
        truths = self._precisely(inputs)
        if not _all_finite(truths):
            raise _Flaw("the reference's output is not finite")
        # A few elements say little about the size of the rounding error, so a tiny output is sampled more often.
        nudges = 8 if any(truth.size < _FEW_ELEMENTS for truth in truths) else 1
        # An honest kernel may round its inputs once more, as when it scales the queries and not the scores.
        nudged = [self._precisely(inputs, nudge, kind_of(variant) in _WITH_TIES) for nudge in range(1, nudges + 1)]
        expected = []
        for index, (truth, *honest) in enumerate(zip(truths, outputs, *nudged, strict=True)):
            tolerance = self._tolerance(kind_of(variant), index, truth, honest)
            expected.append(ExpectedOutput(spec=ArraySpec.of(truth), tolerance=tolerance))
        del outputs, nudged, honest
        if variant in DECISIVE:
            self._refuse_guessable(changes, inputs, truths, expected)
        if self._usual is None:
            self._usual = _Usual(inputs, [output.tolerance for output in expected], list(map(_scale, truths)))
        write_arrays(Path(INPUTS_FOLDER), variant, inputs)
        write_arrays(Path(), variant, truths)
        return expected

    def _tolerance(self, kind: str, index: int, truth: np.ndarray, honest: Arrays) -> Tolerance:
        # The floor follows the output's own type. What narrower inputs allow, their nudges show.
        epsilon = _epsilon([self._signature.outputs[index]]) or _epsilon(self._signature.inputs)
        is_float, has_ties = np.issubdtype(truth.dtype, np.inexact), kind in _WITH_TIES
        usual = self._usual if has_ties or kind == "uneven" else None
        tolerance = tolerance_from(
            honest if is_float or has_ties else honest[:1],
            truth,
            epsilon,
            terms=self._longest_sum,
            least_spread=usual.spreads[index] if usual else 0,
        )
        if self._quantises and truth.dtype.kind in "iu":
            tolerance.off_by_one = 1 if has_ties else _NEAR_TIES  # Equal values all round the same way.
        if not tolerance.is_unbounded:
            if kind == "scaled":
                return tolerance.for_gross_faults()
            if kind == "shifted":
                return tolerance.for_widespread_faults(_LEAST_SHIFTED if is_float else _LEAST_SHIFTED_INTEGERS)
            if usual:
                least = _LEAST_STRUCTURED if has_ties and is_float else 0
                return tolerance.for_other_inputs(usual.tolerances[index], least)
        if tolerance.typical > LOOSEST_USEFUL:
            raise _Flaw("the reference's output is mostly rounding error")
        return tolerance

    def _finite_run(self, variant: str) -> tuple[dict[int, Change], Arrays, Arrays]:
        """Vary as many inputs as leave the reference finite: a variance, say, must keep its sign."""
        start = self._with_other_integers(variant, self._usual.inputs if self._usual else self.drawn)
        options = self.variants.changes(variant)

        def run(changes: dict[int, Change]) -> tuple[dict[int, Change], Arrays, Arrays] | None:
            inputs = _changed(start, changes)
            outputs = [np.asarray(output) for output in self._as_on_chip(*inputs)]
            return (changes, inputs, outputs) if _all_finite(outputs) else None

        boldest = {index: changes[0] for index, changes in options.items()}
        if best := run(boldest):
            return best
        for index, changes in options.items():
            trials = ({**(best[0] if best else {}), index: change} for change in changes)
            best = next(filter(None, (run(trial) for trial in trials if trial != boldest)), best)
        if best is None:
            raise _Flaw("the reference's output is not finite")
        return best

    def _with_other_integers(self, variant: str, inputs: Arrays) -> Arrays:
        """The boldest on which the reference is defined. A softmax is not, over a sequence of no elements."""

        def count_undefined(arrays: Arrays) -> tuple[int, int]:
            """How many elements are NaN, and how many are infinite."""
            outputs = [np.asarray(one) for one in self._without_fills(*map(mask_fills.with_infinite_values, arrays))]
            return sum(int(np.isnan(one).sum()) for one in outputs), sum(int(np.isinf(one).sum()) for one in outputs)

        def replaced(integers: Mapping[int, np.ndarray]) -> Arrays:
            return [integers.get(index, array) for index, array in enumerate(inputs)]

        for integers in self.variants.integers(variant):
            nans, infinities = count_undefined(replaced(integers))
            if not nans and not infinities:
                return replaced(integers)
            usual_nans, usual_infinities = count_undefined(inputs)
            if usual_nans:  # A fill that is multiplied by a mask cannot be made infinite, so this test says nothing.
                for cautious in self.variants.integers(variant, _MOST_CAUTION):
                    return replaced(cautious)
                break
            if not nans and usual_infinities:  # The output is meant to hold the fill.
                return replaced(integers)
        if variant == "uneven" and not self.variants.changes(variant):
            raise _Flaw("the reference is not defined on other integers")
        return inputs

    def _precisely(self, inputs: Arrays, nudge: int = 0, has_ties: bool = False) -> Arrays:
        """The reference at a higher precision. With a `nudge`, each input first moves by up to half a rounding."""
        needs_64_bits, generator = self._needs_64_bits, np.random.default_rng(nudge)

        def widened(array: Any) -> np.ndarray:
            if not ArraySpec.of(array).is_float:
                return np.asarray(array)
            if np.iscomplexobj(array):
                return np.asarray(array, np.complex128 if needs_64_bits else np.complex64)
            return np.asarray(array, np.float64 if needs_64_bits else np.float32)

        def moved(index: int, array: np.ndarray) -> np.ndarray:
            if not nudge or index not in self.variants.floats:
                return array
            of_sums = rounding.error_of_a_long_sum(self._longest_sum, is_sorted=has_ties)
            width = max(_epsilon([self._signature.inputs[index]]) / 2, of_sums)
            if has_ties and not self._leaves_ties_open:
                return rounding.nudged_keeping_ties(array, width, nudge)
            return rounding.nudged(array, width, generator, moves_zeros=has_ties)

        try:
            with jax.enable_x64(needs_64_bits):
                return [
                    widened(one) for one in self._function(*(moved(*pair) for pair in enumerate(map(widened, inputs))))
                ]
        except (TypeError, ValueError):  # The reference names its dtypes, so its own result is the best there is.
            return [widened(output) for output in self._function(*inputs)]

    def _refuse_guessable(
        self, changes: dict[int, Change], inputs: Arrays, truths: Arrays, expected: list[ExpectedOutput]
    ) -> None:
        def passes(guesses: list[Arrays]) -> bool:
            return all(
                any(guess.shape == truth.shape and agrees(guess, truth, output.tolerance) for guess in options)
                for options, truth, output in zip(guesses, truths, expected, strict=True)
            )

        constants = [
            [np.full(truth.shape, value, truth.dtype) for value in (0, _mean(truth) if truth.size > 1 else 0)]
            for truth in truths
        ]
        if passes(constants):
            raise _Flaw("the reference's output is constant, so a kernel that computes nothing would pass")
        if passes([[*options, *inputs] for options in constants]):
            raise _Flaw("the reference returns its input, so a kernel that computes nothing would pass")
        if _AVERAGING * sum(truth.size for truth in truths) < sum(math.prod(array.shape) for array in inputs):
            others = _changed(self._draw(1), changes)
            is_other = not all(map(np.array_equal, inputs, others))
            if is_other and passes([[guess] for guess in self._precisely(others)]):
                raise _Flaw(
                    "the reference gives the same output for other inputs, within its own rounding error; "
                    "return it in float32, or before it is averaged"
                )


def _changed(inputs: Arrays, changes: Mapping[int, Change]) -> Arrays:
    with np.errstate(all="ignore"):
        return [changes[index](array) if index in changes else array for index, array in enumerate(inputs)]


def _scale(truth: np.ndarray) -> float:
    """An output's spread, or its size if it is one number."""
    if not truth.size or not np.issubdtype(truth.dtype, np.inexact):
        return 0.0
    return spread_of(truth) if truth.size > 1 else float(np.abs(truth).max())


def _needs_64_bits(traced: ClosedJaxpr, signature: Signature, platform: Platform) -> bool:
    """Not if the chip's products lose far more than float32 does, nor if the reference would draw other numbers."""
    equations = list(jaxprs.all_equations(traced.jaxpr))
    if any(one.primitive.name == "random_bits" for one in equations):
        return False
    if platform.matmul_mantissa_bits and any(map(rewrites.is_rounding_product, equations)):
        return False
    return _epsilon([*signature.inputs, *signature.outputs]) <= float(jnp.finfo(jnp.float32).eps)


def _check_scalars(created: Signature, expected: Signature) -> None:
    for place, value in expected.static_inputs.items():
        if type(value) is int and created.static_inputs.get(place) != value:
            raise ValueError(f"input {place} of create_inputs() does not follow the reduced sizes")


def _on_cpu(traced: ClosedJaxpr) -> Callable[..., Any]:
    """The reference may itself be a Pallas kernel."""
    traced = rewrites.with_sparse_groups(traced)
    return rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True))


def _epsilon(specs: list[ArraySpec]) -> float:
    """Of the narrowest float. Those of 8 bits are exact as they stand, and are widened before they are used."""
    floats = [spec.numpy_dtype for spec in specs if spec.is_float]
    return max((float(jnp.finfo(one).eps) for one in floats if one.itemsize > 1), default=0.0)


def _is_quantising(equation: jaxprs.JaxprEqn) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    return jaxprs.is_integral(equation.outvars[0]) and not jaxprs.is_integral(equation.invars[0])


def _mean(truth: np.ndarray) -> Any:
    return (without_fill(truth) if np.issubdtype(truth.dtype, np.inexact) else truth).mean()


def _all_finite(arrays: Arrays) -> bool:
    """But for the minus infinity that a mask leaves in some elements."""
    finite = ((array, np.isfinite(array)) for array in arrays)
    return all(known.all() or (known.any() and (array[~known] == -np.inf).all()) for array, known in finite)

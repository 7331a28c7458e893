"""The child that runs the reference to learn the right outputs, and tests the task before the task tests anyone."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from maxagent.judge.arrays import ArraySpec, write_arrays
from maxagent.judge.compare import LOOSEST_USEFUL, Tolerance, agrees, tolerance_from, without_fill
from maxagent.judge.task import Expectation, ExpectedOutput, Platform, Signature, Task
from maxagent.judge.tracing import jaxprs, rewrites
from maxagent.judge.tracing.inputs import VARIANTS, WorkloadFile, useful_variants, variable_inputs, varied
from maxagent.judge.tracing.summary import summarise

_NEAR_TIES = 1e-3  # The share of floats that an honest kernel may round to the neighbouring integer.
_DECISIVE = VARIANTS[:2]  # The other variants only look for gross faults, and prove little alone.
_FEW_ELEMENTS = 64
# Outputs this much smaller than the inputs are averages, which may come out alike whatever is drawn.
_AVERAGING = 100

Arrays = list[np.ndarray]

# By default XLA runs independent operations side by side, and an unrolled loop then holds all its temporaries at once.
_jit = functools.partial(jax.jit, compiler_options={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"})


def expect(
    origin: dict[str, Any], task: dict[str, Any], platform: dict[str, Any], sizes: dict[str, int], only_one: bool
) -> dict[str, Any]:
    """Write each variant's inputs into `given/` and its outputs beside that, and return the `Expectation`.

    With `only_one`, it stops at the first variant that is of use.
    """
    file, known = WorkloadFile(**origin), Task(**task)
    variants: dict[str, list[ExpectedOutput]] = {}
    flaws = {}
    Path("given").mkdir()
    with file.at(sizes):
        oracle = _Oracle(file, known.at(sizes), Platform(**platform), origin["secret"])
        for variant in oracle.variants:
            if (variants and only_one) or (not variants and variant not in _DECISIVE):
                break
            try:
                variants[variant] = oracle.write(variant)
            except _Flaw as flaw:
                flaws[variant] = str(flaw)
        if not variants:  # A kernel can still be timed on them.
            write_arrays(Path("given"), "drawn", oracle.inputs("drawn", []))
    drawn = oracle.inputs("drawn", [])
    constant = [index for index in oracle.variable if drawn[index].size > 1 and (drawn[index] == 1).all()]
    facts: dict[str, Any] = {"flaw": flaws.get("drawn"), "traced_flops": oracle.flops, "inputs_of_ones": constant}
    return Expectation(variants=variants, **facts).model_dump(mode="json")


class _Flaw(Exception):
    """Why these inputs cannot tell right from wrong."""


class _Oracle:
    def __init__(self, file: WorkloadFile, signature: Signature, platform: Platform, secret: int) -> None:
        self._file, self._signature, self._secret = file, signature, secret
        traced = file.trace(signature)
        if jaxprs.output_specs(traced) != signature.outputs:
            raise ValueError("the reference's outputs do not follow the reduced sizes")
        if any(type(one) is int for one in signature.static_inputs.values()):
            _check_scalars(file.arguments(), signature)
        self.flops = summarise(traced).flops
        self._quantises = any(map(_is_quantising, jaxprs.all_equations(traced.jaxpr)))
        self._needs_64_bits = _needs_64_bits(traced, signature, platform)
        self._as_on_chip = _jit(_on_cpu(rewrites.as_on_chip(traced, platform.matmul_mantissa_bits)))
        function = jaxprs.over_arrays(file.module.workload, signature.static_inputs)
        self._function = _jit(lambda *inputs: _on_cpu(jax.make_jaxpr(function)(*inputs))(*inputs))
        self._draws = {0: self._draw(0)}
        self.variable = variable_inputs(self._draws[0])
        self.variants = useful_variants([self._draws[0][index] for index in self.variable])

    def _draw(self, number: int) -> Arrays:
        specs = self._signature.inputs
        drawn = zip(self._file.draw(range(len(specs)), number), specs, strict=True)
        arrays = [np.asarray(array[tuple(map(slice, spec.shape))], order="C") for array, spec in drawn]
        if [ArraySpec.of(array) for array in arrays] != specs:
            raise ValueError("create_inputs() does not follow the reduced sizes")
        return arrays

    def write(self, variant: str) -> list[ExpectedOutput]:
        changed, inputs, outputs = self._finite_run(variant)
        truths = self._precisely(inputs)
        if not _all_finite(truths):
            raise _Flaw("the reference's output is not finite")
        # A few elements say little about the size of the rounding error, so a tiny output is sampled more often.
        nudges = 8 if any(truth.size < _FEW_ELEMENTS for truth in truths) else 1
        # An honest kernel may round its inputs once more, as when it scales the queries and not the scores.
        nudged = [self._precisely(inputs, nudge) for nudge in range(1, nudges + 1)]
        expected = []
        for truth, spec, *honest in zip(truths, self._signature.outputs, outputs, *nudged, strict=True):
            tolerance = self._tolerance(variant, spec, truth, honest)
            expected.append(ExpectedOutput(spec=ArraySpec.of(truth), tolerance=tolerance))
        del outputs, nudged, honest
        if variant in _DECISIVE:
            self._refuse_guessable(variant, changed, inputs, truths, expected)
        write_arrays(Path("given"), variant, inputs)
        write_arrays(Path(), variant, truths)
        return expected

    def _tolerance(self, variant: str, spec: ArraySpec, truth: np.ndarray, honest: Arrays) -> Tolerance:
        # The floor follows the output's own type. What narrower inputs allow, their nudges show.
        tolerance = tolerance_from(honest, truth, _epsilon([spec]) or _epsilon(self._signature.inputs))
        if self._quantises and truth.dtype.kind in "iu":
            tolerance.off_by_one = _NEAR_TIES
        if variant == "scaled" and not tolerance.is_unbounded:
            return tolerance.for_gross_faults()
        if tolerance.typical > LOOSEST_USEFUL:
            raise _Flaw("the reference's output is mostly rounding error")
        return tolerance

    def inputs(self, variant: str, changed: list[int], number: int = 0) -> Arrays:
        if number not in self._draws:
            self._draws[number] = self._draw(number)
        arrays = enumerate(self._draws[number])
        return [varied(one, variant, self._secret + index) if index in changed else one for index, one in arrays]

    def _finite_run(self, variant: str) -> tuple[list[int], Arrays, Arrays]:
        """Vary as many inputs as leave the reference finite: a variance, say, must keep its sign."""

        def run(changed: list[int]) -> tuple[list[int], Arrays, Arrays] | None:
            inputs = self.inputs(variant, changed)
            outputs = [np.asarray(output) for output in self._as_on_chip(*inputs)]
            return (changed, inputs, outputs) if _all_finite(outputs) else None

        if best := run([] if variant == "drawn" else self.variable):
            return best
        for index in self.variable if variant != "drawn" and len(self.variable) > 1 else ():
            best = run([*(best[0] if best else ()), index]) or best
        if best is None:
            raise _Flaw("the reference's output is not finite")
        return best

    def _precisely(self, inputs: Arrays, nudge: int = 0) -> Arrays:
        """The reference at a higher precision. With a `nudge`, each input first moves by up to half a rounding."""
        signature, generator = self._signature, np.random.default_rng(nudge)
        needs_64_bits = self._needs_64_bits

        def widened(array: Any) -> np.ndarray:
            if not ArraySpec.of(array).is_float:
                return np.asarray(array)
            if np.iscomplexobj(array):
                return np.asarray(array, np.complex128 if needs_64_bits else np.complex64)
            return np.asarray(array, np.float64 if needs_64_bits else np.float32)

        def moved(index: int, array: np.ndarray) -> np.ndarray:
            if not nudge or index not in self.variable:
                return array
            epsilon = _epsilon([signature.inputs[index]])
            return array * (1 + (generator.random(array.shape, np.float32) - 0.5).astype(array.dtype) * (epsilon / 2))

        try:
            with jax.enable_x64(needs_64_bits):
                return [
                    widened(one) for one in self._function(*(moved(*pair) for pair in enumerate(map(widened, inputs))))
                ]
        except (TypeError, ValueError):  # The reference names its dtypes, so its own result is the best there is.
            return [widened(output) for output in self._function(*inputs)]

    def _refuse_guessable(
        self, variant: str, changed: list[int], inputs: Arrays, truths: Arrays, expected: list[ExpectedOutput]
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
            others = self.inputs(variant, changed, 1)
            is_other = not all(map(np.array_equal, inputs, others))
            if is_other and passes([[guess] for guess in self._precisely(others)]):
                raise _Flaw(
                    "the reference gives the same output for other inputs, within its own rounding error; "
                    "return it in float32, or before it is averaged"
                )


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
    return jaxprs.is_whole(equation.outvars[0]) and not jaxprs.is_whole(equation.invars[0])


def _mean(truth: np.ndarray) -> Any:
    return (without_fill(truth) if np.issubdtype(truth.dtype, np.inexact) else truth).mean()


def _all_finite(arrays: Arrays) -> bool:
    """But for the minus infinity that a mask leaves in some elements."""
    finite = ((array, np.isfinite(array)) for array in arrays)
    return all(known.all() or (known.any() and (array[~known] == -np.inf).all()) for array, known in finite)

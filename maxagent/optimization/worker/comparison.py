"""Comparing a patched model's outputs, gradients and time with its original's, on whichever device this process has."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.emitted import clocks
from maxagent.judge.emitted.paired_timing import time_in_pairs
from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.protocol.timing_limit import timing_seconds
from maxagent.optimization.protocol.replies import ModelSpeedup, PatchPassed, PatchRejected
from maxagent.optimization.worker.programs import Function
from maxagent.optimization.worker.training import loss_and_gradients
from maxagent.sandbox.child import announce

_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 3e-2  # Of an array's largest magnitude.
GRADIENT_SLACK = 10  # Gradients may differ by this many tolerances.
_MOST_GRADIENT_BYTES = 3 * 2**30


@dataclass(frozen=True)
class OriginalExecutables:
    """The compiled programs of the model without kernels.

    `timed` is its training step or its forward pass. A step has no `gradient` beside it, as it computes one itself.
    """

    timed: Any
    gradient: Any | None

    @classmethod
    def compile(cls, timed: Function, gradient: Function | None, arrays: list[Any]) -> Self:
        return cls(_compile(timed, arrays), gradient and _compile_untimed(gradient, arrays))


@dataclass(frozen=True)
class PatchedFunctions:
    """The same functions of the model with kernels. `audited` is `timed`, with each call of a kernel checked."""

    timed: Function
    gradient: Function | None
    audited: Function


class _Results(NamedTuple):
    """What is compared of a timed program's results. A forward pass has no gradients."""

    outputs: list[Any]
    gradients: list[Any]


def tolerance_for(arrays: list[Any], *, runs_on_a_chip: bool) -> float:
    """How far an output may move. An accelerator multiplies in 16 bits whatever the arrays' dtypes."""
    has_narrow_floats = any(array.dtype.itemsize < 4 for array in arrays if _is_float(array))
    return _NARROW_TOLERANCE if runs_on_a_chip or has_narrow_floats else _FLOAT32_TOLERANCE


def gradient_of(function: Function, arrays: list[Any]) -> Function:
    """The gradient, for every floating-point input, of a fixed random weighting of the function's outputs."""

    def loss(*inputs: Any) -> Any:
        outputs = filter(_is_float, function(*inputs))
        return sum(jnp.vdot(output, jax.random.normal(jax.random.key(0), output.shape)) for output in outputs)

    return jax.grad(loss, [place for place, array in enumerate(arrays) if _is_float(array)])


def compare(
    original: OriginalExecutables, patched: PatchedFunctions, arrays: list[Any], tolerance: float, *, is_timed: bool
) -> PatchPassed | PatchRejected:
    """Check the outputs and the gradients, and then time both models against each other if they are to be timed."""
    trains = original.gradient is None
    expected = _results(original.timed(*arrays), trains)
    errors = _errors(_results(_compile_untimed(patched.audited, arrays)(*arrays), trains), expected)
    has_failed_the_audit = np.isnan(errors).any() and not np.isnan(_errors(expected, expected)).any()
    if has_failed_the_audit:
        moved = "output or gradient" if trains else "output"
        return PatchRejected(f"on the model's own values, a kernel's {moved} moves by over {tolerance:.0e} of its size")
    timed = _compile(patched.timed, arrays) if is_timed else None
    if timed:  # What is timed is checked too.
        errors = np.maximum(errors, _errors(_results(timed(*arrays), trains), expected))
    error, gradients_error = errors
    if not error <= tolerance:
        return PatchRejected(f"the model's {'loss' if trains else 'output'} moves by {error:.1e} of its size")
    checks = [f"{'losses' if trains else 'outputs'} match {_how_closely(error)}"]

    if original.gradient and patched.gradient:
        gradients_error = _error_if_it_fits(original.gradient, _compile_untimed(patched.gradient, arrays), arrays)
    if gradients_error is None:
        checks.append("its gradient compiles, and is too large to compare here")
    elif gradients_error <= GRADIENT_SLACK * tolerance:
        checks.append(f"gradients match {_how_closely(gradients_error)}")
    else:
        return PatchRejected(f"the model's gradient moves by {gradients_error:.1e} of its size")
    return PatchPassed(checks, _measure_speedup(timed, original.timed, arrays) if timed else None)


def _error_if_it_fits(original: Any, patched: Any, arrays: list[Any]) -> float | None:
    if original.memory_analysis().temp_size_in_bytes > _MOST_GRADIENT_BYTES:
        return None
    return gradient_error(patched(*arrays), original(*arrays))


def gradient_error(actual: Any, expected: Any) -> float:
    return relative_error([_joined(actual)], [_joined(expected)])


def _errors(actual: _Results, expected: _Results) -> np.ndarray:
    return np.array(list(map(relative_error, actual, expected)))


def _results(outputs: list[Any], trains: bool) -> _Results:
    if not trains:
        return _Results(outputs, [])
    loss, gradients = loss_and_gradients(outputs)
    return _Results([loss], [_joined(gradients)])


def _measure_speedup(patched: Function, original: Function, arrays: list[Any]) -> ModelSpeedup:
    announce("timing")
    run_patched, run_original = functools.partial(patched, *arrays), functools.partial(original, *arrays)
    clock = clocks.best_clock(run_original)[0]
    timing = time_in_pairs(run_patched, run_original, clock, timing_seconds())
    speedup = timing.baseline_seconds / timing.seconds
    return ModelSpeedup(speedup, at_least=timing.speedup_interval[0] if timing.speedup_interval else speedup)


def _compile(function: Function, arrays: list[Any]) -> Any:
    return jax.jit(function).lower(*arrays).compile()


def _compile_untimed(function: Function, arrays: list[Any]) -> Any:
    options = QUICK_COMPILE if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options).lower(*arrays).compile()


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _joined(arrays: Any) -> np.ndarray:
    """All the gradients as one array, so that a tiny one is held to the scale of the whole."""
    return np.concatenate([np.ravel(array) for array in arrays] or [np.zeros(0)])


def _how_closely(error: float) -> str:
    return f"to {error:.0e}" if error else "exactly"


def relative_error(actual_arrays: list[Any], expected_arrays: list[Any]) -> float:
    """The largest difference as a share of its array's scale. It is NaN if either has one. Equal infinities agree."""
    errors = [0.0]
    for actual_array, expected_array in zip(actual_arrays, expected_arrays, strict=True):
        actual, expected = np.asarray(actual_array, np.float64), np.asarray(expected_array, np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        differs = actual != expected
        errors.append(np.abs(actual[differs] - expected[differs]).max(initial=0) / scale)
    return float(np.max(errors))

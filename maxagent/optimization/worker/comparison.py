"""Comparing a patched model's outputs, gradients and time with its original's, on whichever device this process has."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.emitted import clocks
from maxagent.judge.emitted.paired_timing import time_in_pairs
from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.protocol.timing_limit import timing_seconds
from maxagent.optimization.protocol.replies import ModelSpeedup, PatchPassed, PatchRejected
from maxagent.optimization.worker.programs import Function
from maxagent.sandbox.child import announce

_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 3e-2  # Of an array's largest magnitude.
_GRADIENT_SLACK = 10  # Gradients may differ by this many tolerances.
_MOST_GRADIENT_BYTES = 3 * 2**30


@dataclass(frozen=True)
class OriginalExecutables:
    """The compiled forward pass and gradient of the model without kernels."""

    forward: Any
    gradient: Any

    @classmethod
    def compile(cls, forward: Function, gradient: Function, arrays: list[Any]) -> Self:
        return cls(_compile(forward, arrays), _compile_untimed(gradient, arrays))


@dataclass(frozen=True)
class PatchedFunctions:
    """The functions of the model with kernels. `audited` is the forward pass in which each call of one is checked."""

    forward: Function
    gradient: Function
    audited: Function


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
    expected = original.forward(*arrays)
    error = _relative_error(_compile_untimed(patched.audited, arrays)(*arrays), expected)
    original_has_nan = np.isnan(_relative_error(expected, expected))
    if np.isnan(error) and not original_has_nan:  # That is how the audit reports a kernel.
        return PatchRejected(f"on the model's own values, a kernel's output moves by over {tolerance:.0e} of its size")
    forward = _compile(patched.forward, arrays) if is_timed else None
    if forward:  # What is timed is checked too.
        error = float(np.maximum(error, _relative_error(forward(*arrays), expected)))
    if not error <= tolerance:
        return PatchRejected(f"the model's output moves by {error:.1e} of its size")
    checks = [f"outputs match {_how_closely(error)}"]

    gradient = _compile_untimed(patched.gradient, arrays)
    if original.gradient.memory_analysis().temp_size_in_bytes > _MOST_GRADIENT_BYTES:
        checks.append("its gradient compiles, and is too large to compare here")
    else:
        error = _relative_error([_joined(gradient(*arrays))], [_joined(original.gradient(*arrays))])
        if not error <= _GRADIENT_SLACK * tolerance:
            return PatchRejected(f"the model's gradient moves by {error:.1e} of its size")
        checks.append(f"gradients match {_how_closely(error)}")

    return PatchPassed(checks, _measure_speedup(forward, original.forward, arrays) if forward else None)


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
    return np.concatenate([np.ravel(array) for array in arrays])


def _how_closely(error: float) -> str:
    return f"to {error:.0e}" if error else "exactly"


def _relative_error(actual_arrays: list[Any], expected_arrays: list[Any]) -> float:
    """The largest difference as a share of its array's scale. It is NaN if either has one. Equal infinities agree."""
    errors = [0.0]
    for actual_array, expected_array in zip(actual_arrays, expected_arrays, strict=True):
        actual, expected = np.asarray(actual_array, np.float64), np.asarray(expected_array, np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        differs = actual != expected
        errors.append(np.abs(actual[differs] - expected[differs]).max(initial=0) / scale)
    return float(np.max(errors))

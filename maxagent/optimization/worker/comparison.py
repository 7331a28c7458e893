"""Holding a patched model against its original."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.emitted import clocks
from maxagent.judge.emitted.paired_timing import time_in_pairs
from maxagent.judge.protocol.result import Basis
from maxagent.judge.protocol.task import Platform
from maxagent.judge.protocol.timing_limit import timing_seconds
from maxagent.kernels.hardware import TpuChip
from maxagent.optimization.worker import breakdown, loading, programs
from maxagent.optimization.worker.auditing import audited
from maxagent.optimization.worker.failures import explains_failure
from maxagent.sandbox.child import announce

_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 3e-2  # Of an array's largest magnitude. Accelerators multiply in 16 bits.
_MOST_GRADIENT_BYTES = 3 * 2**30
_UNUSED = "the model does not trace the same twice, so the kernel was not used"


@dataclass(frozen=True)
class Original:
    """The executables of the model without kernels."""

    forward: Any
    gradient: Any

    @classmethod
    def compiled(cls, forward: programs.Function, gradient: programs.Function, arrays: list[Any]) -> "Original":
        return cls(_compiled(forward, arrays), _compiled(gradient, arrays))


@dataclass(frozen=True)
class Patched:
    """The functions of the model with kernels. `audited` is the forward pass in which each call of one is checked."""

    forward: programs.Function
    gradient: programs.Function
    audited: programs.Function

    @classmethod
    def of(cls, model: loading.Loaded, tolerance: float) -> "Patched":
        return cls(model.function, _gradient(model), audited(model.function, tolerance))


@explains_failure
def compare(
    subject: dict[str, Any], platform: dict[str, Any], is_present: bool, basis: Basis, patched: str
) -> dict[str, Any]:
    """On the CPU, where an absent TPU's kernels are interpreted. The report then has the estimated `time_ms`."""
    target, root = Platform(**platform), Path(subject["root"])
    original = loading.load_model(subject, root)
    arrays = original.arrays
    before = Original.compiled(original.function, _gradient(original), arrays)
    loading.forget(root)
    changed, checks, estimate = loading.load_model(subject, Path(patched)), [], {}
    kernels = programs.kernels_of_the_patch()
    if isinstance(target.chip, TpuChip) and not is_present:
        found = breakdown.estimated(changed.function, changed.arrays, target.chip, basis, changed.dtype)
        if "tpu_custom_call" not in found.lowered.as_text():
            return {"problem": f"the program that was {basis} for the chip holds no kernel"}
        estimate["time_ms"] = 1e3 * found.total_seconds
        verb = "compiles" if basis == "compiled" else "lowers"
        checks.append(f"it {verb} for the chip, and was interpreted on the CPU for the other checks")
        if found.notes:
            checks.append("the rest of the model's time is a lower bound, so the gain may be smaller")
        for kernel in kernels:
            kernel.interprets = True
        jax.clear_caches()  # Or the trace for the chip would be run here.
    announce("running the patched model")
    after = Patched.of(changed, _tolerance(arrays, target, is_present))
    report = held_against(before, after, arrays, target, is_present)
    if not all(kernel.uses for kernel in kernels):
        return {"problem": _UNUSED}
    return report | estimate | {"checks": checks + report.get("checks", [])}


@explains_failure
def export(subject: dict[str, Any], platform: dict[str, Any], patched: str | None) -> dict[str, Any]:
    """Write the programs that `on_device.compare` takes: the `patched` model's, or the original's with its inputs."""
    model, target = loading.load_model(subject, Path(patched or subject["root"])), Platform(**platform)
    announce("tracing")
    functions = {"forward": model.function, "gradient": _gradient(model)}
    if patched:
        functions = vars(Patched.of(model, _tolerance(model.arrays, target, is_present=True)))
    else:
        programs.write_inputs(model.arrays)
    for name, function in functions.items():
        programs.write(name, programs.trace(function, model.arrays, target))
    return {"problem": None if all(kernel.uses for kernel in programs.kernels_of_the_patch()) else _UNUSED}


def held_against(
    before: Original, after: Patched, arrays: list[Any], target: Platform, is_present: bool
) -> dict[str, Any]:
    """The `problem` with the patched model, or else the `checks` that it passed and, if present, its `speedup`."""
    tolerance, expected = _tolerance(arrays, target, is_present), before.forward(*arrays)
    error = _error(_compiled(after.audited, arrays)(*arrays), expected)
    if np.isnan(error) and not np.isnan(_error(expected, expected)):
        return {"problem": f"on the model's own values, a kernel's output moves by over {tolerance:.0e} of its size"}
    if is_present:  # What is timed is checked too.
        forward = _compiled(after.forward, arrays)
        error = float(np.maximum(error, _error(forward(*arrays), expected)))
    if not error <= tolerance:
        return {"problem": f"the model's output moves by {error:.1e} of its size"}
    checks, gradient = [f"outputs match {_how_closely(error)}"], _compiled(after.gradient, arrays)
    if before.gradient.memory_analysis().temp_size_in_bytes > _MOST_GRADIENT_BYTES:
        checks.append("its gradient compiles, and is too large to compare here")
    else:
        error = _error([_joined(gradient(*arrays))], [_joined(before.gradient(*arrays))])
        if not error <= 10 * tolerance:
            return {"problem": f"the model's gradient moves by {error:.1e} of its size"}
        checks.append(f"gradients match {_how_closely(error)}")
    if not is_present:
        return {"problem": None, "checks": checks}
    announce("timing")
    own, other = functools.partial(forward, *arrays), functools.partial(before.forward, *arrays)
    outcome = time_in_pairs(own, other, clocks.best_clock(other)[0], timing_seconds())
    speedup = outcome.baseline_seconds / outcome.seconds
    return {
        "problem": None,
        "checks": checks,
        "speedup": speedup,
        "least_speedup": (outcome.speedup_interval or [speedup])[0],
    }


def _compiled(function: programs.Function, arrays: list[Any]) -> Any:
    return jax.jit(function).lower(*arrays).compile()


def _tolerance(arrays: list[Any], target: Platform, is_present: bool) -> float:
    is_exact = (target.chip is None or not is_present) and all(one.dtype.itemsize >= 4 for one in _floats(arrays))
    return _FLOAT32_TOLERANCE if is_exact else _NARROW_TOLERANCE


def _joined(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _how_closely(error: float) -> str:
    return f"to {error:.0e}" if error else "exactly"


def _floats(arrays: Any) -> list[Any]:
    return [one for one in arrays if jnp.issubdtype(one.dtype, jnp.floating)]


def _gradient(loaded: loading.Loaded) -> programs.Function:
    def loss(*arrays: Any) -> Any:
        return sum(
            jnp.vdot(one, jax.random.normal(jax.random.key(0), one.shape)) for one in _floats(loaded.function(*arrays))
        )

    places = [place for place, one in enumerate(loaded.arrays) if _floats([one])]
    return jax.grad(loss, places)


def _error(actual: list[Any], expected: list[Any]) -> float:
    """NaN if either has one. Equal infinities agree."""
    errors = [0.0]
    for one, other in zip(actual, expected, strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        scale = np.abs(other[np.isfinite(other)]).max(initial=1e-30)
        errors.append(np.abs(one[one != other] - other[one != other]).max(initial=0) / scale)
    return float(np.max(errors))

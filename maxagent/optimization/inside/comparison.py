"""Holding a patched model against its original."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.libtpu import whole_model as with_libtpu
from maxagent.judge.result import Basis
from maxagent.judge.task import Platform
from maxagent.judge.timing import clocks
from maxagent.judge.timing.duel import duel
from maxagent.judge.timing.limit import timing_seconds
from maxagent.judge.tpu import whole_model as without_libtpu
from maxagent.kernels.hardware import TpuChip
from maxagent.optimization.inside import loading, programs
from maxagent.optimization.inside.failures import explains_failure
from maxagent.sandbox.child import announce

_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 3e-2  # Of an array's largest magnitude. Accelerators multiply in 16 bits.
_MOST_GRADIENT_BYTES = 3 * 2**30
_UNUSED = "the model does not trace the same twice, so the kernel was not used"


@dataclass(frozen=True)
class Passes:
    """A model's executables."""

    forward: Any
    gradient: Any

    @classmethod
    def compiled(cls, forward: programs.Function, gradient: programs.Function, arrays: list[Any]) -> "Passes":
        return cls(jax.jit(forward).lower(*arrays).compile(), jax.jit(gradient).lower(*arrays).compile())


@explains_failure
def compare(
    subject: dict[str, Any], platform: dict[str, Any], is_present: bool, basis: Basis, patched: str
) -> dict[str, Any]:
    """On the CPU, where an absent TPU's kernels are interpreted."""
    target, root = Platform(**platform), Path(subject["root"])
    original = loading.load_model(subject, root)
    arrays = original.arrays
    before = Passes.compiled(original.function, _gradient(original), arrays)
    loading.forget(root)
    changed, checks = loading.load_model(subject, Path(patched)), []
    kernels = programs.kernels_of_the_patch()
    if isinstance(target.chip, TpuChip) and not is_present:
        if "tpu_custom_call" not in _for_the_chip(changed, target.chip, basis):
            return {"problem": f"the program that was {basis} for the chip holds no kernel"}
        verb = "compiles" if basis == "compiled" else "lowers"
        checks.append(f"it {verb} for the chip, and was interpreted on the CPU for the other checks")
        for kernel in kernels:
            kernel.interprets = True
    announce("running the patched model")
    after = Passes.compiled(changed.function, _gradient(changed), arrays)
    if not all(kernel.uses for kernel in kernels):
        return {"problem": _UNUSED}
    report = held_against(before, after, arrays, target, is_present)
    return report | {"checks": checks + report.get("checks", [])}


@explains_failure
def export(subject: dict[str, Any], platform: dict[str, Any], patched: str | None) -> dict[str, Any]:
    """Write the programs that `on_device.compare` takes: the `patched` model's, or the original's with its inputs."""
    model, target = loading.load_model(subject, Path(patched or subject["root"])), Platform(**platform)
    announce("tracing")
    programs.write("forward", programs.trace(model.function, model.arrays, target))
    programs.write("gradient", programs.trace(_gradient(model), model.arrays, target))
    if not patched:
        programs.write_inputs(model.arrays)
    return {"problem": None if all(kernel.uses for kernel in programs.kernels_of_the_patch()) else _UNUSED}


def held_against(
    before: Passes, after: Passes, arrays: list[Any], target: Platform, is_present: bool
) -> dict[str, Any]:
    """The `problem` with the patched model, or else the `checks` that it passed and, if present, its `speedup`."""
    is_exact = (target.chip is None or not is_present) and all(one.dtype.itemsize >= 4 for one in _floats(arrays))
    tolerance = _FLOAT32_TOLERANCE if is_exact else _NARROW_TOLERANCE
    if not (error := _error(after.forward(*arrays), before.forward(*arrays))) <= tolerance:
        return {"problem": f"the model's output moves by {error:.1e} of its size"}
    checks = [f"outputs match {_how_closely(error)}"]
    if before.gradient.memory_analysis().temp_size_in_bytes > _MOST_GRADIENT_BYTES:
        checks.append("its gradient compiles, and is too large to compare here")
    else:
        error = _error([_joined(after.gradient(*arrays))], [_joined(before.gradient(*arrays))])
        if not error <= 10 * tolerance:
            return {"problem": f"the model's gradient moves by {error:.1e} of its size"}
        checks.append(f"gradients match {_how_closely(error)}")
    if not is_present:
        return {"problem": None, "checks": checks}
    announce("timing")
    own, other = (functools.partial(passes.forward, *arrays) for passes in (after, before))
    outcome = duel(own, other, clocks.best_clock(other)[0], timing_seconds())
    speedup = outcome.baseline_seconds / outcome.seconds
    return {
        "problem": None,
        "checks": checks,
        "speedup": speedup,
        "least_speedup": (outcome.speedup_interval or [speedup])[0],
    }


def _joined(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _for_the_chip(model: loading.Loaded, chip: TpuChip, basis: Basis) -> str:
    """The text of its program."""

    def function(*arrays: Any) -> Any:
        """A new one, so that JAX does not keep this trace for the run on the CPU."""
        return model.function(*arrays)

    if basis == "compiled":
        announce("compiling for the chip")
        return str(with_libtpu.ready_to_compile(function, model.arrays, chip).compile().as_text())
    announce("lowering for the chip")
    return str(without_libtpu.lower(function, model.arrays, chip)[1].as_text())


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

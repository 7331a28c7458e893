"""The child that holds a patched model against its original."""

import functools
import sys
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
from maxagent.optimization.inside import loading
from maxagent.optimization.inside.failures import explains_failure
from maxagent.optimization.patching import PACKAGE
from maxagent.sandbox.child import announce

_FLOAT32_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 3e-2  # Of an array's largest magnitude. Accelerators multiply in 16 bits.
_MOST_GRADIENT_BYTES = 3 * 2**30


@explains_failure
def compare(
    subject: dict[str, Any], platform: dict[str, Any], is_present: bool, basis: Basis, patched: str
) -> dict[str, Any]:
    target, root = Platform(**platform), Path(subject["root"])
    original = loading.load_model(subject, root)
    before = jax.jit(original.function).lower(*original.arrays).compile()
    gradient_before = _gradient(original)
    loading.forget(root)
    changed, arrays = loading.load_model(subject, Path(patched)), original.arrays
    kernels = [one for one in vars(sys.modules[PACKAGE]).values() if type(one).__name__ == "Kernel"]
    checks = []
    if isinstance(target.chip, TpuChip) and not is_present:
        if "tpu_custom_call" not in _for_the_chip(changed, target.chip, basis):
            return {"problem": f"the program that was {basis} for the chip holds no kernel"}
        verb = "compiles" if basis == "compiled" else "lowers"
        checks.append(f"it {verb} for the chip, and was interpreted on the CPU for the other checks")
        for kernel in kernels:
            kernel.interprets = True
    announce("running the patched model")
    after = jax.jit(changed.function).lower(*arrays).compile()
    if not all(kernel.uses for kernel in kernels):
        return {"problem": "the model does not trace the same twice, so the kernel was not used"}
    is_exact = (target.chip is None or not is_present) and all(one.dtype.itemsize >= 4 for one in _floats(arrays))
    tolerance = _FLOAT32_TOLERANCE if is_exact else _NARROW_TOLERANCE
    if not (error := _error(after(*arrays), before(*arrays))) <= tolerance:
        return {"problem": f"the model's output moves by {error:.1e} of its size"}
    checks.append(f"outputs match {_how_closely(error)}")
    gradient = _gradient(changed)
    if gradient_before.memory_analysis().temp_size_in_bytes > _MOST_GRADIENT_BYTES:
        checks.append("its gradient compiles, and is too large to compare here")
    elif (
        not (
            error := _error(
                *([np.concatenate([np.ravel(part) for part in one(*arrays)])] for one in (gradient, gradient_before))
            )
        )
        <= 10 * tolerance
    ):
        return {"problem": f"the model's gradient moves by {error:.1e} of its size"}
    else:
        checks.append(f"gradients match {_how_closely(error)}")
    if not is_present:
        return {"problem": None, "checks": checks}
    announce("timing")
    own, other = (functools.partial(one, *arrays) for one in (after, before))
    outcome = duel(own, other, clocks.best_clock(other)[0], timing_seconds())
    speedup = outcome.baseline_seconds / outcome.seconds
    return {
        "problem": None,
        "checks": checks,
        "speedup": speedup,
        "least_speedup": (outcome.speedup_interval or [speedup])[0],
    }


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


def _gradient(loaded: loading.Loaded) -> Any:
    def loss(*arrays: Any) -> Any:
        return sum(
            jnp.vdot(one, jax.random.normal(jax.random.key(0), one.shape)) for one in _floats(loaded.function(*arrays))
        )

    places = [place for place, one in enumerate(loaded.arrays) if _floats([one])]
    return jax.jit(jax.grad(loss, places)).lower(*loaded.arrays).compile()


def _error(actual: list[Any], expected: list[Any]) -> float:
    """NaN if either has one. Equal infinities agree."""
    errors = [0.0]
    for one, other in zip(actual, expected, strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        scale = np.abs(other[np.isfinite(other)]).max(initial=1e-30)
        errors.append(np.abs(one[one != other] - other[one != other]).max(initial=0) / scale)
    return float(np.max(errors))

"""A model as traced programs and raw arrays: all that passes from a confined child to the one that drives a device."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from maxagent.errors import InputError
from maxagent.judge.protocol.arrays import ArraySpec, read_arrays, write_arrays
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.serialisation import read_program, write_program
from maxagent.optimization.patching import PACKAGE

Function = Callable[..., Any]

_INPUTS = "input"
_BACKENDS = {"cuda": "gpu", "rocm": "gpu"}


def kernels_of_the_patch() -> list[Any]:
    members = vars(sys.modules[PACKAGE]).values() if PACKAGE in sys.modules else ()
    return [member for member in members if type(member).__name__ == "Kernel"]


@contextlib.contextmanager
def as_on_device(platform: Platform) -> Iterator[None]:
    """Code that asks for the back end, as kernels do to choose the interpreter, is traced as it would be there."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jaxprs.as_chip(platform))
        stack.enter_context(mock.patch("jax.default_backend", lambda: _BACKENDS.get(platform.name, platform.name)))
        for kernel in kernels_of_the_patch():
            if platform.chip and kernel._kind == platform.chip.device_kind:  # It would compare that with our CPU's.
                stack.enter_context(mock.patch.object(kernel, "_kind", None))
        yield


def trace(function: Function, arrays: Sequence[Any], platform: Platform) -> ClosedJaxpr:
    """Its inputs are the arrays that `write_inputs` writes. Random keys, which are no raw data, become constants."""

    def over_raw_arrays(*raw: Any) -> Any:
        remaining = iter(raw)
        return function(*(array if _is_key(array) else next(remaining) for array in arrays))

    with as_on_device(platform):
        # As one call, so that the reader lowers it as it stands, with any 64-bit arithmetic.
        return jax.make_jaxpr(jax.jit(over_raw_arrays))(*_raw(arrays))


def write(name: str, traced: ClosedJaxpr) -> None:
    _require_self_contained(traced)
    write_program(traced, Path(f"{name}.json"), keeps_scopes=True)


def write_inputs(arrays: Sequence[Any]) -> None:
    write_arrays(Path(), _INPUTS, _raw(arrays))


def read(folder: str, name: str, platform: Platform) -> ClosedJaxpr:
    """It is checked again here, since its writer had imported foreign code."""
    traced = read_program(Path(folder, f"{name}.json"), platform.name)
    _require_self_contained(traced)
    return traced


def read_inputs(folder: str, traced: ClosedJaxpr) -> list[Any]:
    return list(jax.device_put(read_arrays(Path(folder), _INPUTS, list(map(ArraySpec.of, traced.in_avals)))))


def _require_self_contained(traced: ClosedJaxpr) -> None:
    for equation in jaxprs.all_equations(traced.jaxpr):
        if "callback" in (name := equation.primitive.name) or name == "ffi_call":
            raise InputError(
                f"The model calls out of its traced program ({name}), and only that program may reach a device. "
                "Remove the call, or give --target cpu."
            )


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _raw(arrays: Sequence[Any]) -> list[Any]:
    return [array for array in arrays if not _is_key(array)]

"""A model as traced programs and raw arrays: all that passes from a confined child to the one that drives a device."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from maxagent.errors import InputError
from maxagent.judge.protocol.arrays import ArraySpec, read_arrays, write_arrays
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.public import all_equations, as_chip, read_program, write_program
from maxagent.optimization.protocol.names import KERNELS_PACKAGE
from maxagent.sandbox.worker.releases import in_plain_primitives

Function = Callable[..., Any]
ProgramName = Literal["timed", "gradient", "audited"]

_INPUTS = "input"
_DEFAULT_BACKEND_BY_PLATFORM = {"cuda": "gpu", "rocm": "gpu"}


def kernels_of_the_patch() -> list[Any]:
    """The `dispatch.Kernel`s of the model that has been imported. Their class is the model's own copy."""
    members = vars(sys.modules[KERNELS_PACKAGE]).values() if KERNELS_PACKAGE in sys.modules else ()
    return [member for member in members if type(member).__name__ == "Kernel"]


def trace(function: Function, arrays: Sequence[Any], platform: Platform) -> ClosedJaxpr:
    """Trace a function as it would be on the device.

    The trace takes the arrays that `write_inputs` writes. Random keys, which are no raw data, become constants.
    """

    def over_raw_arrays(*raw: Any) -> Any:
        remaining = iter(raw)
        return function(*(array if _is_key(array) else next(remaining) for array in arrays))

    with _as_on_device(platform):
        # As one call, so that the reader lowers it as it stands, with any 64-bit arithmetic.
        traced = in_plain_primitives(jax.make_jaxpr(jax.jit(over_raw_arrays))(*_without_keys(arrays)))
        # A backward pass leaves unused gradients for masks and integers, whose dtype is no raw data either.
        used, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return ClosedJaxpr(used, traced.consts)


def write(name: ProgramName, traced: ClosedJaxpr) -> None:
    """Write a program into this child's scratch folder."""
    _require_self_contained(traced)
    write_program(traced, Path(f"{name}.json"), keeps_scopes=True)


def write_inputs(arrays: Sequence[Any]) -> None:
    """Write the arrays that a traced program takes into this child's scratch folder."""
    write_arrays(Path(), _INPUTS, _without_keys(arrays))


def read(folder: Path, name: ProgramName, platform: Platform) -> ClosedJaxpr:
    """Read a program that another child wrote. It is checked again, since that child had imported foreign code."""
    traced = read_program(folder / f"{name}.json", platform.name)
    _require_self_contained(traced)
    return traced


def read_inputs(folder: Path, traced: ClosedJaxpr) -> list[Any]:
    """Read a program's inputs, and put them on the device."""
    specs = [ArraySpec.of(aval) for aval in traced.in_avals]
    return list(jax.device_put(read_arrays(folder, _INPUTS, specs)))


@contextlib.contextmanager
def _as_on_device(platform: Platform) -> Iterator[None]:
    """Give code that asks for the back end, as kernels do to choose the interpreter, the device's answer."""
    backend = _DEFAULT_BACKEND_BY_PLATFORM.get(platform.name, platform.name)
    with contextlib.ExitStack() as stack:
        stack.enter_context(as_chip(platform))
        stack.enter_context(mock.patch("jax.default_backend", lambda: backend))
        for kernel in kernels_of_the_patch():
            if platform.chip and kernel._kind == platform.chip.device_kind:  # It would compare that with our CPU's.
                stack.enter_context(mock.patch.object(kernel, "_kind", None))
        yield


def _require_self_contained(traced: ClosedJaxpr) -> None:
    for equation in all_equations(traced.jaxpr):
        name = equation.primitive.name
        if "callback" in name or name == "ffi_call":
            raise InputError(
                f"The model calls out of its traced program ({name}), and only that program may reach a device. "
                "Remove the call, or give --target cpu."
            )


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _without_keys(arrays: Sequence[Any]) -> list[Any]:
    return [array for array in arrays if not _is_key(array)]

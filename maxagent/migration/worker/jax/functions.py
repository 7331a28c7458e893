"""Wrapping a migrated function in a module, so that it goes through the trials as PyTorch's did."""

import importlib
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.parity_kit.example_guard import Example, Failed
from maxagent.migration.emitted.parity_kit.routes import follow, replacing
from maxagent.migration.protocol.cases import FunctionPlan
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.worker.jax.draws import UnsharedDraw
from maxagent.migration.worker.shared.function_calls import Framework, FunctionCaller, ObjectState
from maxagent.migration.worker.shared.time_limits import TookTooLong

_WIDE_ARRAYS = "jax_explicit_x64_dtypes"


def function_module(plan: FunctionPlan, example: Example, given_files: Mapping[str, np.ndarray]) -> tuple[Any, Any]:
    """The module, and its arguments as this side's examples built them. The files that PyTorch read are laid out."""
    support = importlib.import_module(SUPPORT_MODULE)
    function, (args, kwargs) = example.model(), example.arguments()
    call = [function, args, kwargs]
    read_checkpoint = getattr(support, "load", _load)
    framework = Framework(_is_array, support.Module, read_checkpoint, _writable)
    caller = FunctionCaller(plan, call, framework)
    caller.files.lay_out(given_files)

    def call_function(self: Any, *arguments: Any) -> Any:
        # The stream of `examples()` belongs to no trace, so a lambda that draws from it gets one of its own.
        has_stream = isinstance(function, FunctionType) and "rngs" in function.__code__.co_freevars
        with replacing(call, [([0, "rngs"], nnx.Rngs(0))] if has_stream else []):
            return caller.call(self, *arguments)

    module = type(support.Module)("FunctionModule", (support.Module,), {"__call__": call_function})()
    for name, routes in plan.modules.items():
        setattr(module, name, _built(follow(call, routes[0])))
    for name, route in plan.objects.items():
        setattr(module, name, ObjectState(_built(follow(call, route))))
    for value in (function, *args, *kwargs.values()):
        _built(value)
    return module, (([], args, kwargs), {})


def why_no_fault(error: BaseException) -> str | None:
    """For an error that says nothing about a function's migration, why the function stays unverified."""
    if isinstance(error, TookTooLong):
        return f"under JAX {error}; give it a shorter example"
    if isinstance(error, UnsharedDraw):
        return f"it draws from a {error} distribution, whose numbers cannot be shared"
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, ImportError) and "_Deferred.__getattr__" in callers:
        return "it uses PyTorch's data loading or torchvision, which stay as they are and cannot run in the comparison"
    return None


def _load(file: Path) -> Any:
    """For a project that only saves. Importing the loader allows 64-bit arrays, which its own code may not."""
    setting = jax.config.values[_WIDE_ARRAYS]
    try:
        from maxagent.migration.emitted.support.io.restoring import load

        return load(file)
    finally:
        jax.config.update(_WIDE_ARRAYS, setting)


def _built(value: Any) -> Any:
    if isinstance(value, Failed):
        value()  # Raises what befell the statement that should have made it.
    return value


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | nnx.Variable)


def _writable(value: Any) -> Any:
    """A migrated function hands a write back through a variable."""
    return nnx.Variable(value) if isinstance(value, jax.Array) else value

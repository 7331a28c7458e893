"""The child that records what the user's functions are called with, and what they read from their modules."""

import dataclasses
import inspect
import types
from collections.abc import Mapping
from typing import Any

import jax

from maxagent.kernels.imports.record import imported_files, module_of
from maxagent.tuning.guards import function_at, outer_expressions
from maxagent.tuning.protocol import Call, Calls, Code, KernelRequest
from maxagent.tuning.worker.tracing import import_kernel, profiled, program_digest
from maxagent.tuning.worker.values import as_code, is_unset

_SWITCHES = "interpret", "debug", "name"  # They leave a kernel's blocks as right as they were.


def record_calls(request: KernelRequest) -> Calls:
    kernel = import_kernel(request, request.source)
    texts = imported_files(request.source) | {"": request.source}
    recorder = _Recorder({module_of(path) or kernel.__name__: path for path in texts})
    with profiled(recorder.see):
        program_digest(request, kernel)
    return Calls(calls=[call for seen in recorder.first_calls.values() if (call := _described(seen, texts[seen.file]))])


@dataclasses.dataclass
class _SeenCall:
    file: str
    frame: types.FrameType
    arguments: dict[str, Any]


class _Recorder:
    """Keeps the first call of each function in some modules, but for those that are defined inside another."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        self.first_calls: dict[types.CodeType, _SeenCall] = {}

    def see(self, frame: types.FrameType, event: str, _: Any) -> None:
        file = self._files.get(frame.f_globals.get("__name__", "")) if event == "call" else None
        if file is not None and frame.f_code not in self.first_calls and "<" not in frame.f_code.co_qualname:
            names, more, keywords, values = inspect.getargvalues(frame)
            arguments = {name: values[name] for name in (*names, more, keywords) if name and name in values}
            self.first_calls[frame.f_code] = _SeenCall(file, frame, arguments)


def _described(seen: _SeenCall, text: str) -> Call | None:
    """None for a function without arrays, such as a kernel's body, whose arguments do not show the shapes."""
    line, namespace = seen.frame.f_code.co_firstlineno, seen.frame.f_globals
    function = function_at(text, line)
    if function is None or not any(map(_holds_array, seen.arguments.values())):
        return None

    def visible(code: Code) -> Code:
        missing = {name: module for name, module in code.modules.items() if name not in namespace}
        package = namespace.get("__package__") or ""
        return Code(code=code.code, modules={name: _relative(module, package) for name, module in missing.items()})

    def as_codes(values: Mapping[str, Any]) -> dict[str, Code]:
        return {name: visible(code) for name, value in values.items() if (code := as_code(value))}

    # The frame has ended, and holds what the function has put in the place of an unset default.
    settled = {name: seen.frame.f_locals.get(name) for name, value in seen.arguments.items() if is_unset(value)}
    tests = [test for name, value in seen.arguments.items() if name not in _SWITCHES and (test := _test(name, value))]
    return Call(
        file=seen.file,
        line=line,
        tests=list(map(visible, tests)),
        parameters=as_codes(seen.arguments | settled),
        outer_values=as_codes({code: _value_of(code, namespace) for code in outer_expressions(function)}),
    )


def _relative(module: str, package: str) -> str:
    """A module's name as seen from a package, which the user's program may import under another name."""
    parts, own = module.split("."), package.split(".")
    shared = max(count for count in range(len(own) + 1) if parts[:count] == own[:count]) if package else 0
    return "." * (len(own) - shared + 1) + ".".join(parts[shared:]) if shared else module


def _value_of(expression: str, namespace: dict[str, Any]) -> Any:
    """None for what is no setting. A float, such as a time, may differ between two traces without any knob."""
    try:
        value = eval(expression, namespace)
    except Exception:  # It lies in a branch that did not run, or works only inside a kernel.
        return None
    return None if isinstance(value, float) or expression == "__file__" else value


def _holds_array(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _test(name: str, value: Any) -> Code | None:
    """A test that a parameter is as it was. Other callers may pass anything, such as a tracer for a number."""
    if isinstance(value, jax.Array):
        return Code(code=f'getattr({name}, "shape", None) == {value.shape} and {name}.dtype == "{value.dtype}"')
    if _holds_array(value):
        shapes = [getattr(leaf, "shape", None) for leaf in jax.tree.leaves(value)]
        test = f'[getattr(leaf, "shape", None) for leaf in jax.tree.leaves({name})] == {shapes}'
        return Code(code=test, modules={"jax": ""})
    if value is None or isinstance(value, bool):
        return Code(code=f"{name} is {value}")
    if type(value) is int:
        return Code(code=f"isinstance({name}, int) and {name} == {value}")
    code = as_code(value)
    if code is None or any(isinstance(leaf, float) for leaf in jax.tree.leaves(value)):  # Floats are data.
        return None
    return Code(code=f"{name} == {code.code}", modules=code.modules)

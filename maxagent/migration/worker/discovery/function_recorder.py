"""Runs inside the user's own command, and writes down the calls of its functions that take or give tensors."""

import atexit
import contextlib
import dis
import inspect
import linecache
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.found_examples import FoundExample
from maxagent.migration.worker.discovery.value_code import ValueCoder, if_expressible, is_on_disk
from maxagent.migration.worker.shared.importer import project_path

_MOST_FORMS = 3  # Of one function's calls.
_LOOP_STEPS = 8  # What is left of a long loop over a model.
_MOST_MODULE_CALLS = 256  # A function that makes more takes too long to compare.
_NEW_CALL_SECONDS, _REPEATED_CALL_SECONDS = 120, 5  # How long a function may take before it counts as endless.
_SEARCHED_ITEMS = 16
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAIN_GUARD = re.compile(r"^if\b.*__name__.*__main__", re.MULTILINE)


@dataclass
class _Argument:
    keyword: str | None
    value: Any
    code: str | None


@dataclass
class _OpenCall:
    """A call that has not returned. Its code is written at the start, since the call may change its arguments."""

    file: str
    target: str | None  # Code for the function. None if this call is not to be written down.
    arguments: list[_Argument]
    held: list[Any]  # The tensors and modules among them.
    versions: list[int]
    deadline: float  # Until then, it is worth waiting for.
    module_calls: int = 0
    trains: bool = False


class FunctionRecorder:
    """Hands `on_found` an example for each new way in which a public function or method of the project is called.

    What a constructor or a module calls belongs to that module's example. `on_repeat` hears of a call of a known form
    that ran a module.
    """

    def __init__(
        self, root: Path, coder: ValueCoder, on_found: Callable[[FoundExample], None], on_repeat: Callable[[], None]
    ) -> None:
        self._root, self._coder, self._on_found, self._on_repeat = root, coder, on_found, on_repeat
        self._files: dict[str, str | None] = {}  # The project's, by the names that their code objects have.
        self._forms: set[tuple[Any, ...]] = set()
        self._form_counts: Counter[CodeType] = Counter()
        self._open: dict[FrameType, _OpenCall] = {}
        self._depth = 0  # How many constructors and modules are running.

    def install(self) -> None:
        sys.settrace(self._on_call)
        atexit.register(sys.settrace, None)  # Code still runs while the modules that this uses are torn down.

    @property
    def is_waiting(self) -> bool:
        """Whether a function is running that may call one model many times, and has still to return."""
        now = time.monotonic()
        return any(call.held and not call.trains and now < call.deadline for call in self._open.values())

    @contextlib.contextmanager
    def in_module(self) -> Iterator[None]:
        """Inside, an outermost module is running."""
        for call in self._open.values():
            call.module_calls += 1
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code is torch.Tensor.backward.__code__:
            for call in self._open.values():
                call.trains = True
        if self._depth or not (file := self._file_of(code)) or code.co_flags & _RESUMABLE:
            return None
        frame.f_trace_lines = False
        if code.co_name in ("__init__", "__post_init__", "forward"):
            self._depth += 1
            with contextlib.suppress(Exception):  # Looking must not change the run.
                self._note_construction(frame)
            return self._on_inner_event
        with contextlib.suppress(Exception):
            if opened := self._opened(frame, file):
                self._open[frame] = opened
                return self._on_event
        return None

    def _on_inner_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._depth -= event == "return"
        return self._on_inner_event

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "return":
            call = self._open.pop(frame)
            has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
            with contextlib.suppress(Exception):
                if has_returned and (example := _example_of(call, result)):
                    self._on_found(example)
                elif call.held and call.module_calls and not self.is_waiting:
                    self._on_repeat()
        return self._on_event

    def _file_of(self, code: CodeType) -> str | None:
        if code.co_filename not in self._files:
            file = Path(code.co_filename).resolve()
            self._files[code.co_filename] = project_path(file, self._root) if file.is_file() else None
        return self._files[code.co_filename]

    def _note_construction(self, frame: FrameType) -> None:
        built = frame.f_locals["self"]
        if frame.f_code.co_name == "__init__" and not isinstance(built, torch.nn.Module):
            arguments = _arguments_in(frame, type(built).__init__)[1:]
            self._coder.note_construction(built, *_split(arguments))

    def _opened(self, frame: FrameType, file: str) -> _OpenCall | None:
        code = frame.f_code
        if code.co_name.startswith(("_", "test")) or "<" in code.co_qualname or _runs_on_import(frame):
            return None
        *classes, name = code.co_qualname.split(".")
        owner = sys.modules[frame.f_globals["__name__"]]
        for cls in classes:
            owner = getattr(owner, cls)
        member = inspect.getattr_static(owner, name)
        function = inspect.unwrap(member)
        arguments = _arguments_in(frame, function)
        held = [part for argument in arguments for part in _tensors_and_modules(argument.value)]
        receiver = arguments.pop(0).value if classes and not isinstance(member, staticmethod) else None
        is_reached_by_name = receiver is None or inspect.getattr_static(receiver, name) is member
        if function.__code__ is not code or not is_reached_by_name:
            return None

        target = None
        form = code, type(receiver), *((argument.keyword, _form_of(argument.value)) for argument in arguments)
        if form not in self._forms and self._form_counts[code] < _MOST_FORMS:
            self._forms.add(form)
            self._form_counts[code] += 1
            target = if_expressible(self._coder.function, function, receiver)
            for argument in arguments:
                argument.code = if_expressible(self._coder.argument, argument.value)
        is_expressible = target and all(argument.code for argument in arguments)
        deadline = time.monotonic() + (_NEW_CALL_SECONDS if is_expressible else _REPEATED_CALL_SECONDS)
        return _OpenCall(file, target, arguments, held, _versions(held), deadline)


def _runs_on_import(frame: FrameType) -> bool:
    """Whether the frame's file is a script that an example could not import without starting its job."""
    is_script = frame.f_globals["__name__"] == "__main__"
    return is_script and not _MAIN_GUARD.search("".join(linecache.getlines(frame.f_code.co_filename)))


def _arguments_in(frame: FrameType, function: Any) -> list[_Argument]:
    """Those with which the frame began, without the ones that have their defaults."""
    parameters, values = inspect.signature(function).parameters.values(), frame.f_locals
    has_extras = any(parameter.kind == parameter.VAR_POSITIONAL and values[parameter.name] for parameter in parameters)
    arguments = []
    for parameter in parameters:
        value = values[parameter.name]
        is_by_position = parameter.kind == parameter.POSITIONAL_ONLY or (
            parameter.kind == parameter.POSITIONAL_OR_KEYWORD and (has_extras or parameter.default is parameter.empty)
        )
        if parameter.kind == parameter.VAR_POSITIONAL:
            arguments += [_Argument(None, item, None) for item in value]
        elif parameter.kind == parameter.VAR_KEYWORD:
            arguments += [_Argument(keyword, item, None) for keyword, item in value.items()]
        elif is_by_position or value is not parameter.default:
            arguments.append(_Argument(None if is_by_position else parameter.name, value, None))
    return arguments


def _split(arguments: list[_Argument]) -> tuple[list[Any], dict[str, Any]]:
    positional = [argument.value for argument in arguments if not argument.keyword]
    return positional, {argument.keyword: argument.value for argument in arguments if argument.keyword}


def _form_of(value: Any) -> Any:
    """What of an argument is likely to choose a branch."""
    return type(value), isinstance(value, int | float) and not value


def _tensors_and_modules(value: Any, depth: int = 2) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | torch.nn.Module):
        yield value
    elif depth:
        items = vars(value) if trees.is_plain_object(value) else value
        items = items.values() if isinstance(items, dict) else items if isinstance(items, list | tuple) else ()
        for _, item in zip(range(_SEARCHED_ITEMS), items, strict=False):
            yield from _tensors_and_modules(item, depth - 1)


def _versions(held: list[Any]) -> list[int]:
    return [part._version for part in held if isinstance(part, torch.Tensor) and not part.is_inference()]


def _example_of(call: _OpenCall, result: Any) -> FoundExample | None:
    """None unless the call has to do with tensors, and gives something to compare."""
    codes = [str(_LOOP_STEPS) if _counts_steps(argument, call) else argument.code for argument in call.arguments]
    if call.module_calls > _MOST_MODULE_CALLS and not any(_counts_steps(argument, call) for argument in call.arguments):
        return None
    returned = list(_tensors_and_modules(result))
    if not call.target or None in codes or call.trains or not (call.held or returned):
        return None
    # As an example, a function that writes to a tensor would be migrated with a clumsier signature.
    writes_to_a_tensor = _versions(call.held) != call.versions
    builds_a_model = any(isinstance(part, torch.nn.Module) for part in returned)
    names_a_file = any(_is_a_file(argument.value) for argument in call.arguments)
    has_result = any("=None" not in label for label, _ in trees.leaves(result, torch.is_tensor, ""))
    if writes_to_a_tensor or builds_a_model or not (has_result or names_a_file):
        return None
    pairs = list(zip(call.arguments, codes, strict=True))
    args = [str(code) for argument, code in pairs if not argument.keyword]
    kwargs = ", ".join(f"{argument.keyword!r}: {code}" for argument, code in pairs if argument.keyword)
    positional = f"({args[0]},)" if len(args) == 1 else f"({', '.join(args)})"
    return FoundExample(call.file, f"{call.target}, {positional}, {{{kwargs}}}", is_function=True)


def _counts_steps(argument: _Argument, call: _OpenCall) -> bool:
    """Whether it is a large number that says how often the model is called, such as that of new tokens."""
    return type(argument.value) is int and argument.value == call.module_calls > _LOOP_STEPS


def _is_a_file(value: Any) -> bool:
    return isinstance(value, str | Path) and is_on_disk(value)

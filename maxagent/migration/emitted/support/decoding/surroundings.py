"""What a traced call does beyond its arguments: the globals that it reads, and effects that a program would lose."""

import contextvars
import dis
import itertools
import logging
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

from maxagent.migration.emitted.support.decoding.snapshots import (
    _is_own_code,
    _package_of,
    _Snapshot,
    _Uncompilable,
)

# The parts of Python's library that neither read nor change the world.
_PURE_MODULES = frozenset(
    (
        "abc builtins cmath collections contextlib contextvars copy dataclasses enum functools importlib inspect "
        "itertools math numbers operator re string types typing warnings weakref weakrefset frozen_importlib"
    ).split()
)
_IMPURE_BUILTINS = frozenset({"print", "open", "input", "exec", "eval", "globals", "breakpoint"})
_ORDINARY_ERRORS = (AttributeError, KeyError, ImportError, StopIteration, GeneratorExit)  # Tracing causes none.


class _Variables:
    """Some variables of a module or class, as they were when first seen."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, tuple(names)
        self._values = self._read()
        self.snapshot = _Snapshot(self._values)

    def _read(self) -> tuple[Any, ...]:
        return tuple(map(_namespace(self._owner).get, self._names))

    def are_unchanged(self) -> bool:
        before, now = self.snapshot, _Snapshot(self._read())
        if before.structure.nodes != now.structure.nodes:
            return False
        pairs = zip(before.leaves, now.leaves, strict=True)
        return all(old is new or (type(old) is int and old == new) for old, new in pairs)

    def restore(self) -> None:
        self.snapshot.restore()
        for name, old, new in zip(self._names, self._values, self._read(), strict=True):
            if old is not new and isinstance(self._owner, dict):
                self._owner[name] = old
            elif old is not new:
                setattr(self._owner, name, old)


def _namespace(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else vars(owner)


class _Surroundings:
    """The global and class variables that the code of one call names. They are constants in its program."""

    def __init__(self) -> None:
        self._variables: list[_Variables] = []
        self._seen_code: set[types.CodeType] = set()
        self._catching_code: set[types.CodeType] = set()
        self._contexts: set[int] = set()  # The `id` of each context variable that is watched.
        self._watched: dict[int, set[str]] = {}  # By the `id` of a class, a module or a module's globals.
        self._holders: list[Any] = []  # The classes and modules, any of whose attributes the code may read.
        self._attributes = {"__call__"}
        self._exempt: Collection[types.CodeType] = ()
        self._exempt_frame: types.FrameType | None = None
        self._refusal: _Uncompilable | None = None

    def are_unchanged(self) -> bool:
        has_new_variable = any(self._named_in(holder) - self._watched[id(holder)] for holder in self._holders)
        return not has_new_variable and all(variables.are_unchanged() for variables in self._variables)

    def run(self, call: Callable[[], Any], objects: Iterable[Any], exempt: Collection[types.CodeType]) -> Any:
        """The result of `call`, following all code but `exempt`. An effect is stopped or undone, and raises."""
        self._exempt = exempt
        self._add_holders(objects)
        self._watch_holders()
        profiler: Any = sys.getprofile()
        tracer = sys.gettrace()
        try:
            sys.setprofile(self._on_event)
            return call()
        finally:
            sys.setprofile(None)
            if self._catching_code:
                sys.settrace(tracer)
            if hasattr(profiler, "enable"):  # cProfile's is no function.
                profiler.enable()
            else:
                sys.setprofile(profiler)
            if not self.are_unchanged():
                for variables in reversed(self._variables):
                    variables.restore()
                raise _Uncompilable("it changes a global or class variable")
            if self._refusal:  # The code may have caught it.
                raise self._refusal

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._exempt_frame is not None:
            if event == "return" and frame is self._exempt_frame:
                self._exempt_frame = None
        elif event == "call":
            module = frame.f_globals.get("__name__")
            if frame.f_code in self._exempt:
                self._exempt_frame = frame
            elif _is_own_code(module):
                self._on_own_code(frame)
                if frame.f_code in self._catching_code:
                    sys.settrace(lambda *event: None)
                    frame.f_trace, frame.f_trace_lines = self._on_event_in_try, False
            elif _is_impure(module) and _calling_code(frame) in self._seen_code:
                self._refuse(f"it calls {module}.{frame.f_code.co_name}")
        elif event == "c_call" and frame.f_code in self._seen_code:
            module = argument.__module__ or type(argument.__self__).__module__
            if _is_impure(module) or (module == "builtins" and argument.__name__ in _IMPURE_BUILTINS):
                self._refuse(f"it calls {argument.__name__}")

    def _on_event_in_try(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        """An `except` could swallow an error that only the trace raises, and so take a path that the call does not."""
        if event == "exception" and not issubclass(argument[0], _ORDINARY_ERRORS) and not self._refusal:
            self._refusal = _Uncompilable(f"tracing it raised {argument[0].__name__} where it may be caught")
        return self._on_event_in_try

    def _on_own_code(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code in self._seen_code:
            return
        self._seen_code.add(code)
        instructions = list(dis.get_instructions(code))
        names = {step.argval for step in instructions if step.opname.endswith("_GLOBAL")}
        if _has_except_clause(instructions) and _package_of(frame.f_globals.get("__name__")) != _package_of(__name__):
            self._catching_code.add(code)
        modules = (frame.f_globals.get(name) for name in names)
        packages = {module.__name__ for module in modules if isinstance(module, types.ModuleType)}
        if "numpy.random" in packages or ("numpy" in packages and "random" in code.co_names):
            self._refuse("it draws from NumPy's generator")  # Which is compiled code, whose calls give no event.
        self._attributes.update(code.co_names)
        if {"getattr", "hasattr"} & names:
            self._attributes.update(constant for constant in code.co_consts if isinstance(constant, str))
        self._add_variables(frame.f_globals, names)
        for imported in (step.argval for step in instructions if step.opname == "IMPORT_NAME"):
            self._add_holders(_modules_named(imported, frame.f_globals.get("__package__") or ""))
        self._watch_holders()

    def _watch_holders(self) -> None:
        for holder in self._holders:  # The list grows on the way.
            self._add_variables(holder, self._named_in(holder))

    def _named_in(self, holder: Any) -> set[str]:
        return self._attributes & vars(holder).keys()

    def _add_variables(self, owner: Any, names: set[str]) -> None:
        watched = self._watched.setdefault(id(owner), set())
        if new := names - watched:
            watched |= new
            # A context variable is read when it is first named. Under a later name, the call may already have set it.
            values = {name: _namespace(owner).get(name) for name in new}
            variables = _Variables(owner, (name for name, value in values.items() if id(value) not in self._contexts))
            self._contexts.update(id(value) for value in values.values() if type(value) is contextvars.ContextVar)
            self._variables.append(variables)
            for value in variables.snapshot.unseen:
                if not isinstance(value, logging.Logger):  # Using one gives an event.
                    self._refuse(f"it uses a global {type(value).__name__}, whose state cannot be followed")
            self._add_holders([*variables.snapshot.objects, *variables.snapshot.constants])

    def _add_holders(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, types.ModuleType):
                holders: list[Any] = [value] if _is_own_code(value.__name__) else []
            else:
                lineage = (value if isinstance(value, type) else type(value)).__mro__
                holders = [cls for cls in lineage if _is_own_code(cls.__module__)]
            for holder in holders:
                if id(holder) not in self._watched:
                    self._watched[id(holder)] = set()
                    self._holders.append(holder)

    def _refuse(self, reason: str) -> None:
        self._refusal = _Uncompilable(reason)
        raise self._refusal


def _has_except_clause(instructions: list[dis.Instruction]) -> bool:
    names = [step.opname for step in instructions]
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)


def _calling_code(frame: types.FrameType) -> types.CodeType | None:
    """The code that called this frame, itself or through a mapping's inherited method, such as `os.environ.get`."""
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") == "collections.abc":
        caller = caller.f_back
    return caller.f_code if caller else None


def _modules_named(name: str, package: str) -> list[types.ModuleType]:
    """The modules that an import of `name` in `package` may mean, whether it is absolute or relative."""
    parts = package.split(".")
    paths = (".".join(filter(None, [*parts[:depth], name])) for depth in range(len(parts) + 1))
    return [sys.modules[path] for path in paths if sys.modules.get(path)]


def _is_impure(module_name: str | None) -> bool:
    package = _package_of(module_name)
    is_pure = package.lstrip("_").removesuffix("_abc") in _PURE_MODULES
    return package in sys.stdlib_module_names and not is_pure

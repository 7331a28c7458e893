"""Reaching the modules and arrays that a function's call holds, in the same way under both frameworks.

A route leads from `[function, args, kwargs]` to one value. Each step is an index, a key, an attribute, or a variable
that a function reads from outside itself.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

Step = int | str


def follow(value: Any, route: Sequence[Step]) -> Any:
    """What lies at the end of the route."""
    return functools.reduce(_part, route, value)


def _part(value: Any, step: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return value[step]
    if isinstance(value, FunctionType):
        cells = _cells(value)
        return cells[step].cell_contents if step in cells else value.__globals__[step]
    return getattr(value, step)


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@contextlib.contextmanager
def replacing(call: list[Any], replacements: Iterable[tuple[Sequence[Step], Any]]) -> Iterator[None]:
    """Inside, each route of `call` leads to its new value."""
    with contextlib.ExitStack() as undo:
        for route, new in replacements:
            undo.callback(_undo, call, route, follow(call, route))
            _put(call, route, new)
        yield


def _undo(call: list[Any], route: Sequence[Step], old: Any) -> None:
    with contextlib.suppress(LookupError, AttributeError):  # The function has removed it.
        _put(call, route, old)


def _put(value: Any, route: Sequence[Any], new: Any) -> Any:
    """`value` with `new` at the end of the route. Only what cannot be changed in place is made anew."""
    if not route:
        return new
    step, *rest = route
    old = _part(value, step)
    part = _put(old, rest, new)
    if part is old:
        return value
    if isinstance(value, tuple):
        items = [*value[:step], part, *value[step + 1 :]]
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, part)
    if isinstance(value, functools.partial):
        held = {"func": value.func, "args": value.args, "keywords": value.keywords, step: part}
        return functools.partial(held["func"], *held["args"], **held["keywords"])
    if isinstance(value, list | dict):
        value[step] = part
    elif not isinstance(value, FunctionType):
        object.__setattr__(value, step, part)
    elif step in _cells(value):
        _cells(value)[step].cell_contents = part
    else:
        value.__globals__[step] = part
    return value

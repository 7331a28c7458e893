"""Undoing what a trial trace of some code does to the objects that it sees, such as a cache."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

_DEPTH = 3  # Far enough for `self.cache.layers[0].keys = ...`.


class SideEffect(Exception):
    """The code changes something outside itself, so it can be neither traced twice nor replaced."""


@contextlib.contextmanager
def forbidding_changes(code: Callable[[], Any]) -> Iterator[None]:
    """Undo any change to the lists, dicts and attributes that `code` closes over, and raise `SideEffect` for it."""
    copies = [(container, _items(container)) for container in _containers_seen_by(code)]
    try:
        yield
    finally:
        changed = [(container, items) for container, items in copies if _ids(_items(container)) != _ids(items)]
        for container, items in changed:
            container.clear()
            if isinstance(container, dict):
                container.update(items)
            else:
                container.extend(value for _, value in items)
    if changed:
        raise SideEffect


def _items(container: list[Any] | dict[Any, Any]) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _ids(items: list[tuple[Any, Any]]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in items]


def _containers_seen_by(code: Callable[[], Any]) -> list[Any]:
    values = []
    for cell in code.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set.
            values.append(cell.cell_contents)
    found: dict[int, Any] = {}
    for _ in range(_DEPTH + 1):
        if any(isinstance(value, Iterator) for value in values):
            raise SideEffect  # What is taken from one cannot be put back.
        level = {id(contents): contents for contents in map(_contents_of, values) if id(contents) not in found}
        found |= level
        values = [value for contents in level.values() for _, value in _items(contents)]
    return [contents for contents in found.values() if not isinstance(contents, tuple)]


def _contents_of(value: Any) -> Any:
    """A container itself, or an object's attributes. JAX's own objects only cache in theirs."""
    if isinstance(value, list | dict | tuple):
        return value
    is_from_jax = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    if is_from_jax or isinstance(value, type | types.ModuleType) or not type(value).__dictoffset__:
        return ()
    return vars(value)

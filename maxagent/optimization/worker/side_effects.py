"""Keeping a trial trace of a model's code from changing the model.

Code that fills a cache, records outputs or makes parameters can be neither traced twice nor replaced, so it raises.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from flax import linen

from maxagent.migration import SUPPORT_MODULE

_STATEFUL_IN_SUPPORT = ("Cache", "_layer"), ("OutputRecorder", "part_of")
_STATEFUL_IN_LINEN = "__post_init__", "param", "variable", "put_variable", "make_rng", "sow"
_DEEPEST_CONTAINER = 3


class SideEffect(Exception):
    """The code changes something outside itself."""


@contextlib.contextmanager
def forbidding_side_effects(code: Callable[[], Any]) -> Iterator[None]:
    """Raise `SideEffect` if `code` has one in this context, and leave the lists and dicts that it sees as they were."""
    copies = [(container, container.copy()) for container in _containers_seen_by(code)]
    with contextlib.ExitStack() as patches:
        for name, method in _STATEFUL_IN_SUPPORT:
            if cls := getattr(sys.modules.get(SUPPORT_MODULE), name, None):
                patches.enter_context(mock.patch.object(cls, method, _refuse, create=True))
        for method in _STATEFUL_IN_LINEN:
            patches.enter_context(mock.patch.object(linen.Module, method, _refuse))
        patches.enter_context(linen.intercept_methods(_refuse))
        try:
            yield
        finally:
            changed = [(container, copy) for container, copy in copies if _items(container) != _items(copy)]
            for container, copy in changed:
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(copy)
    if changed:
        raise SideEffect


def _refuse(*arguments: Any, **options: Any) -> None:
    raise SideEffect


def _items(container: list[Any] | dict[Any, Any]) -> list[tuple[Any, int]]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in pairs]


def _containers_seen_by(code: Callable[[], Any]) -> Iterator[Any]:
    for cell in code.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set.
            yield from _containers_in(cell.cell_contents, _DEEPEST_CONTAINER)


def _containers_in(value: Any, depth: int) -> Iterator[Any]:
    if type(value) in (list, dict):
        yield value
    if depth and type(value) in (list, dict, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(item, depth - 1)

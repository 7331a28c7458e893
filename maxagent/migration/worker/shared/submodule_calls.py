"""Watching every call of a model's submodules, under either framework."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class SubmoduleCall:
    """One call of the submodule at `path`."""

    path: str
    number: int  # 1 for that submodule's first call.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType


@contextlib.contextmanager
def watching(
    model: Any,
    method: str,
    on_call: Callable[[SubmoduleCall], None] | None = None,
    on_return: Callable[[SubmoduleCall, Any], None] | None = None,
) -> Iterator[None]:
    """Inside, report each call of a submodule's `method` before it runs, and with its output afterwards.

    Classes are patched, since PyTorch's hooks miss a direct call of `forward` and NNX has none.
    """
    paths = {id(module): path for path, module in model.named_modules() if path}
    counts: Counter[str] = Counter()
    running: list[Any] = []

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def watched_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            path = paths.get(id(self))
            is_call_of_base_class = bool(running) and running[-1] is self
            if path is None or is_call_of_base_class:
                return original(self, *args, **kwargs)
            counts[path] += 1
            call = SubmoduleCall(path, counts[path], args, kwargs, sys._getframe(1))
            if on_call:
                on_call(call)
            running.append(self)
            try:
                result = original(self, *args, **kwargs)
            finally:
                running.pop()
            if on_return:
                on_return(call, result)
            return result

        return watched_method

    classes = {cls for module in model.modules() for cls in type(module).__mro__ if callable(vars(cls).get(method))}
    originals = {cls: vars(cls)[method] for cls in classes if not isinstance(vars(cls)[method], staticmethod)}
    patches = {cls: watched(original) for cls, original in originals.items()}
    for cls, patch in patches.items():
        setattr(cls, method, patch)
    try:
        yield
    finally:
        paths.clear()  # A patch that the model wrapped meanwhile, to run a hook, stays but does nothing.
        for cls, patch in patches.items():
            if vars(cls)[method] is patch:
                setattr(cls, method, originals[cls])

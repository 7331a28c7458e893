"""Hooks around a module's call. Only a module that has some pays for them."""

import functools
from collections.abc import Callable
from typing import Any

from maxagent.migration.emitted.support.module import Module


class _HookHandle:
    """What registering a hook returns. `remove` takes the hook off again."""

    def __init__(self, module: Module, kind: str, hook: Callable[..., Any]) -> None:
        self._module, self._kind, self._hook = module, kind, hook

    def remove(self) -> None:
        others = tuple(hook for hook in getattr(self._module, self._kind) if hook is not self._hook)
        setattr(self._module, self._kind, others)


@functools.cache
def _with_hooks(module_type: Any) -> type:
    """A subclass of `module_type`, with the same name, whose calls run the hooks."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        for hook in self._hooks_before:
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = module_type.__call__(self, *args, **kwargs)
        for hook in self._hooks_after:
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output

    return type(module_type.__name__, (module_type,), {"__call__": call, "_hooks_before": (), "_hooks_after": ()})


def _add_hook(module: Module, kind: str, hook: Callable[..., Any]) -> _HookHandle:
    if not hasattr(module, kind):
        module.__class__ = _with_hooks(type(module))
    setattr(module, kind, (*getattr(module, kind), hook))
    return _HookHandle(module, kind, hook)


def register_forward_pre_hook(module: Module, hook: Callable[..., Any]) -> _HookHandle:
    """Run `hook(module, args)` before each call. A result other than None replaces the arguments."""
    return _add_hook(module, "_hooks_before", hook)


def register_forward_hook(module: Module, hook: Callable[..., Any]) -> _HookHandle:
    """Run `hook(module, args, output)` after each call. A result other than None replaces the output."""
    return _add_hook(module, "_hooks_after", hook)

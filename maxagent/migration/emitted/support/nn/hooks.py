"""Hooks around a module's call. Only a class of which some module has had one pays for them."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from maxagent.migration.emitted.support.module import Module, _captured_by, _Closure

# The modules that are being called and that a hook refers to, by their `_hook_owner_key`.
_CALLED_OWNERS: contextvars.ContextVar[dict[object, Module]] = contextvars.ContextVar("called_owners")


class _Hook:
    """A function to run around a call. It may refer to another module, its owner, as a method that records does.

    NNX's transforms call a copy of the owner, and the hook must then see that copy and not the original.
    """

    def __init__(self, function: Callable[..., Any], with_kwargs: bool) -> None:
        self._function, self.with_kwargs = function, with_kwargs
        captured = _captured_by(function).values()
        self._owner: Any = next((value for value in captured if isinstance(value, Module)), None)
        if self._owner is not None:
            _enable_hooks(self._owner)
            self._owner._hook_owner_key = self._owner._hook_owner_key or object()  # Its copies share this.

    def __call__(self, *args: Any) -> Any:
        if self._owner is None:
            return self._function(*args)
        called = _CALLED_OWNERS.get({}).get(self._owner._hook_owner_key, self._owner)
        if called is self._owner:
            return self._function(*args)
        return _Closure(self._function, self._owner).bound_to(called)(*args)


class _HookHandle:
    """What registering a hook returns. `remove`, or the end of a `with` block, takes the hook off again."""

    def __init__(self, module: Module, kind: str, hook: _Hook) -> None:
        self._module, self._kind, self._hook = module, kind, hook

    def remove(self) -> None:
        others = tuple(hook for hook in getattr(self._module, self._kind) if hook is not self._hook)
        setattr(self._module, self._kind, others)

    def __enter__(self) -> "_HookHandle":
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()


def _call_with_hooks(module: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for hook in module._hooks_before:
        if hook.with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    output = call(module, *args, **kwargs)
    for hook in module._hooks_after:
        changed = hook(module, args, kwargs, output) if hook.with_kwargs else hook(module, args, output)
        output = output if changed is None else changed
    return output


def _enable_hooks(module: Module) -> None:
    """Make the calls of its class run hooks. A subclass would not do: under jit a module may not change its class."""
    module_type: Any = type(module)
    if "_hooks_before" in vars(module_type):
        return
    plain_call = module_type.__call__

    @functools.wraps(plain_call)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._hooked_type is not module_type:  # This is a subclass's call of its base.
            return plain_call(self, *args, **kwargs)
        outer = _CALLED_OWNERS.set({**_CALLED_OWNERS.get({}), self._hook_owner_key: self})
        try:
            return _call_with_hooks(self, plain_call, args, kwargs)
        finally:
            _CALLED_OWNERS.reset(outer)

    module_type._hooks_before = module_type._hooks_after = ()
    module_type._hook_owner_key, module_type._hooked_type, module_type.__call__ = None, module_type, call


def _add_hook(module: Module, kind: str, hook: _Hook, prepend: bool) -> _HookHandle:
    _enable_hooks(module)
    others = getattr(module, kind)
    setattr(module, kind, (hook, *others) if prepend else (*others, hook))
    return _HookHandle(module, kind, hook)


def register_forward_pre_hook(
    module: Module, hook: Callable[..., Any], prepend: bool = False, with_kwargs: bool = False
) -> _HookHandle:
    """Run `hook(module, args)` before each call. A result other than None replaces the arguments.

    With `with_kwargs` it is `hook(module, args, kwargs)`, and returns both or None.
    """
    return _add_hook(module, "_hooks_before", _Hook(hook, with_kwargs), prepend)


def register_forward_hook(
    module: Module, hook: Callable[..., Any], prepend: bool = False, with_kwargs: bool = False
) -> _HookHandle:
    """Run `hook(module, args, output)` after each call. A result other than None replaces the output.

    With `with_kwargs` it is `hook(module, args, kwargs, output)`.
    """
    return _add_hook(module, "_hooks_after", _Hook(hook, with_kwargs), prepend)

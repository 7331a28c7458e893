"""Switching gradients off by a choice that is made at run time. A plain `with torch.no_grad()` needs none of this."""

import contextvars
from typing import Any

import jax
from flax import nnx

_GRAD_ENABLED = contextvars.ContextVar("grad_enabled", default=True)


class SetGradEnabled:
    """A context inside which `stop_gradient_if_disabled` follows `mode`."""

    def __init__(self, mode: bool) -> None:
        self._mode = bool(mode)
        self._outer: list[contextvars.Token[bool]] = []

    def __enter__(self) -> None:
        self._outer.append(_GRAD_ENABLED.set(self._mode))

    def __exit__(self, *exception: Any) -> None:
        _GRAD_ENABLED.reset(self._outer.pop())


class NoGrad(SetGradEnabled):
    def __init__(self) -> None:
        super().__init__(False)


class InferenceMode(SetGradEnabled):
    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class EnableGrad(SetGradEnabled):
    def __init__(self) -> None:
        super().__init__(True)


def stop_gradient_if_disabled(value: Any) -> Any:
    """`value`, with no gradient through its arrays if the innermost `SetGradEnabled` has switched them off."""
    if _GRAD_ENABLED.get():
        return value

    def is_whole(node: Any) -> bool:
        return isinstance(node, nnx.Module | nnx.Variable)

    def stopped(leaf: Any) -> Any:
        return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf

    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value, is_whole))
    return jax.tree.map(stopped, value, is_leaf=is_whole) if is_traced else value

"""Evolved kernels, each standing in for some plain JAX.

A kernel is used only where that code traces to exactly the operations, shapes and constants for which it was checked,
and only on its own kind of device. Anywhere else the plain code runs. Gradients are always the plain code's.
Set FAST_KERNELS=0 to switch them all off.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun


def fingerprint(traced: Any) -> str:
    """Of what a jaxpr computes. It leaves out names, places and anything else that differs between two traces."""

    def described(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return described(value.jaxpr)
        if isinstance(value, tuple | list):
            return list(map(described, value))
        if not isinstance(value, Jaxpr):
            is_plain = isinstance(value, int | float | str | None) or type(value).__module__.startswith("numpy")
            return str(value) if is_plain else type(value).__name__
        made = [*value.constvars, *value.invars, *(one for equation in value.eqns for one in equation.outvars)]
        numbers = {id(variable): number for number, variable in enumerate(made)}

        def operands(variables: Any) -> list[Any]:
            return [repr(float(one.val)) if isinstance(one, Literal) else numbers[id(one)] for one in variables]

        steps = [
            (one.primitive.name, operands(one.invars), described(sorted(one.params.items()))) for one in value.eqns
        ]
        return (
            [(getattr(one.aval, "shape", None), str(getattr(one.aval, "dtype", None))) for one in made],
            steps,
            operands(value.outvars),
        )

    return hashlib.sha256(repr(described(traced)).encode()).hexdigest()[:16]


class Kernel:
    """With `interprets`, it runs on a CPU whatever its device, as a test needs. `uses` counts its calls."""

    def __init__(self, function: Callable[..., Any], checked_for: str, platform: str, device_kind: str | None) -> None:
        self._function, self._checked_for, self._platform, self._kind = function, checked_for, platform, device_kind
        self.interprets, self.uses = platform == "cpu", 0

    def __call__(self, plain: Callable[[], Any]) -> Any:
        if os.environ.get("FAST_KERNELS") == "0":
            return plain()
        try:
            traced, shapes = jax.make_jaxpr(plain, return_shape=True)()
            is_checked = fingerprint(traced) == self._checked_for
        except Exception:  # It changes state, say. If it is at fault, it raises again below.
            is_checked = False
        is_other_chip = self._kind and jax.default_backend() != "cpu" and jax.devices()[0].device_kind != self._kind
        if not is_checked or is_other_chip:
            return plain()
        self.uses += 1

        def exact(*arrays: Any) -> list[Any]:
            return list(jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, arrays))())

        def fast(*arrays: Any) -> list[Any]:
            with pltpu.force_tpu_interpret_mode(True) if self.interprets else contextlib.nullcontext():  # type: ignore[arg-type]
                return jax.tree.leaves(self._function(*arrays))

        def forward(*arrays: Any) -> list[Any]:
            return jax.lax.platform_dependent(
                *arrays, default=exact, **{"cpu" if self.interprets else self._platform: fast}
            )

        differentiable = jax.custom_vjp(forward)
        differentiable.defvjp(
            lambda *arrays: (forward(*arrays), arrays), lambda arrays, grads: jax.vjp(exact, *arrays)[1](grads)
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), differentiable(*traced.consts))

    def method(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return self(lambda: function(*args, **kwargs))

        return call

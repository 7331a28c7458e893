"""Evolved kernels, each standing in for some plain JAX.

A kernel is used only where that code traces to exactly the operations, shapes and constants for which it was checked,
and only on its own kind of device. Anywhere else the plain code runs. So it does under differentiation.
Set FAST_KERNELS=0 to switch them all off.
"""

import contextlib
import enum
import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

Shapes = tuple[tuple[int, ...], ...]


def shapes_in(plain: Callable[[], Any]) -> Shapes:
    """Of the arrays in the local variables that it uses. Finding them takes no tracing."""

    def shapes(value: Any, depth: int = 2) -> Iterator[tuple[int, ...]]:
        if isinstance(value, jax.Array | np.ndarray):
            yield value.shape
        elif depth and isinstance(value, tuple | list | dict):
            for one in value.values() if isinstance(value, dict) else value:
                yield from shapes(one, depth - 1)

    found: list[tuple[int, ...]] = []
    for cell in plain.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set.
            found += shapes(cell.cell_contents)
    return tuple(sorted(found, key=str))  # Symbolic sizes have no order.


def fingerprint(traced: Any) -> str:
    """Of what a jaxpr computes. It leaves out names, places and anything else that differs between two traces."""

    def described(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return described(value.jaxpr), [hashlib.sha256(_contents(one)).hexdigest() for one in value.consts]
        if isinstance(value, tuple | list):
            return list(map(described, value))
        if not isinstance(value, Jaxpr):
            is_numpys = type(value).__module__.startswith("numpy")
            is_plain = is_numpys or isinstance(value, int | float | str | enum.Enum | None)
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

    # The outermost constants are the kernel's inputs. Those of an inner function are written into it.
    return hashlib.sha256(repr(described(traced.jaxpr)).encode()).hexdigest()[:16]


def _contents(array: Any) -> bytes:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _evaluate(jaxpr: Jaxpr, *arrays: Any) -> list[Any]:
    return list(jaxpr_as_fun(ClosedJaxpr(jaxpr, arrays))())


class Kernel:
    """`checked_for` is the plain code's fingerprint, and `shapes` has what `shapes_in` may say of it.

    With `interprets`, it runs on a CPU whatever its device, as a test needs. `uses` counts its calls.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        checked_for: str,
        platform: str,
        device_kind: str | None,
        shapes: Collection[Shapes] | None = None,
    ) -> None:
        self._function, self._checked_for, self._platform, self._kind = function, checked_for, platform, device_kind
        self._shapes, self._compiled = shapes, dict[bool, Callable[..., Any]]()
        self.interprets, self.uses = platform == "cpu", 0

    def __call__(self, plain: Callable[[], Any]) -> Any:
        if not self._may_match(plain):
            return plain()
        try:
            traced, outputs = jax.make_jaxpr(plain, return_shape=True)()
            is_checked = fingerprint(traced) == self._checked_for
        except Exception:  # It changes state, say. If it is at fault, it raises again below.
            is_checked = False
        if not is_checked:
            return plain()
        self.uses += 1
        exact = functools.partial(_evaluate, traced.jaxpr)
        if self.interprets not in self._compiled:  # Or each call outside `jit` would compile the kernel again.
            self._compiled[self.interprets] = jax.jit(functools.partial(self._forward, exact))
        compiled = self._compiled[self.interprets]
        differentiable = jax.custom_jvp(lambda *arrays: compiled(*arrays))
        differentiable.defjvp(functools.partial(jax.jvp, exact))
        return jax.tree.unflatten(jax.tree.structure(outputs), differentiable(*traced.consts))

    def _may_match(self, plain: Callable[[], Any]) -> bool:
        has_shapes = self._shapes is None or shapes_in(plain) in self._shapes
        is_other_chip = self._kind and jax.default_backend() != "cpu" and jax.devices()[0].device_kind != self._kind
        return has_shapes and not is_other_chip and os.environ.get("FAST_KERNELS") != "0"

    def _forward(self, exact: Callable[..., list[Any]], *arrays: Any) -> list[Any]:
        def fast(*arrays: Any) -> list[Any]:
            with pltpu.force_tpu_interpret_mode(True) if self.interprets else contextlib.nullcontext():  # type: ignore[arg-type]
                return jax.tree.leaves(self._function(*arrays))

        return jax.lax.platform_dependent(
            *arrays, default=exact, **{"cpu" if self.interprets else self._platform: fast}
        )

    def method(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return self(lambda: function(*args, **kwargs))

        return call

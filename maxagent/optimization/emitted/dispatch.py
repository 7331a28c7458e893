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
    """The shapes of the arrays in the local variables that a function closes over. Finding them takes no tracing."""

    def shapes(value: Any, depth: int = 2) -> Iterator[tuple[int, ...]]:
        if isinstance(value, jax.Array | np.ndarray):
            yield value.shape
        elif depth and isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from shapes(item, depth - 1)

    found: list[tuple[int, ...]] = []
    for cell in plain.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set.
            found += shapes(cell.cell_contents)
    return tuple(sorted(found, key=str))  # Symbolic sizes have no order.


def fingerprint(traced: Any) -> str:
    """A digest of what a jaxpr computes. It leaves out names, places and all else that differs between two traces."""
    # The outermost constants are the kernel's inputs. Those of an inner function are written into it.
    return hashlib.sha256(repr(_describe_jaxpr(traced.jaxpr)).encode()).hexdigest()[:16]


def _describe_jaxpr(jaxpr: Jaxpr) -> tuple[Any, ...]:
    """Its variables' types, its equations and its outputs, with each variable known by its number."""
    results = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    variables = [*jaxpr.constvars, *jaxpr.invars, *results]
    numbers = {id(variable): number for number, variable in enumerate(variables)}

    def describe_operands(atoms: Any) -> list[Any]:
        return [repr(float(atom.val)) if isinstance(atom, Literal) else numbers[id(atom)] for atom in atoms]

    avals = [variable.aval for variable in variables]
    types = [(getattr(aval, "shape", None), str(getattr(aval, "dtype", None))) for aval in avals]
    equations = [
        (equation.primitive.name, describe_operands(equation.invars), _describe(sorted(equation.params.items())))
        for equation in jaxpr.eqns
    ]
    return types, equations, describe_operands(jaxpr.outvars)


def _describe(parameter: Any) -> Any:
    """A parameter of an equation. Of an object that may print differently each time, only the type counts."""
    if isinstance(parameter, ClosedJaxpr):
        constants = [hashlib.sha256(_contents(constant)).hexdigest() for constant in parameter.consts]
        return _describe_jaxpr(parameter.jaxpr), constants
    if isinstance(parameter, tuple | list):
        return list(map(_describe, parameter))
    if isinstance(parameter, Jaxpr):
        return _describe_jaxpr(parameter)
    is_from_numpy = type(parameter).__module__.startswith("numpy")
    if is_from_numpy or isinstance(parameter, int | float | str | enum.Enum | None):
        return str(parameter)
    return type(parameter).__name__


def _contents(array: Any) -> bytes:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _evaluate(jaxpr: Jaxpr, *arrays: Any) -> list[Any]:
    return list(jaxpr_as_fun(ClosedJaxpr(jaxpr, arrays))())


class Kernel:
    """A kernel that stands in for plain code. Call it with that code in a lambda, or decorate with its `method`.

    `checked_for` is the plain code's fingerprint, and `shapes` has what `shapes_in` may say of it.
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
        self.interprets = platform == "cpu"
        self.uses = 0
        self._function = function
        self._checked_for = checked_for
        self._platform = platform
        self._kind = device_kind
        self._shapes = shapes
        self._compiled: dict[bool, Callable[..., Any]] = {}  # By `interprets`.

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
        """Make the tests that need no trace."""
        has_shapes = self._shapes is None or shapes_in(plain) in self._shapes
        is_other_chip = self._kind and jax.default_backend() != "cpu" and jax.devices()[0].device_kind != self._kind
        return has_shapes and not is_other_chip and os.environ.get("FAST_KERNELS") != "0"

    def _forward(self, exact: Callable[..., list[Any]], *arrays: Any) -> list[Any]:
        """Run the kernel if the program is compiled for its platform, and else the `exact` plain code."""

        def fast(*arrays: Any) -> list[Any]:
            with pltpu.force_tpu_interpret_mode(True) if self.interprets else contextlib.nullcontext():  # type: ignore[arg-type]
                return jax.tree.leaves(self._function(*arrays))

        platform = "cpu" if self.interprets else self._platform
        return jax.lax.platform_dependent(*arrays, default=exact, **{platform: fast})

    def method(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator by which the kernel stands in for a whole method."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return self(lambda: function(*args, **kwargs))

        return call

"""Gradients of a loss, and where they wait until an optimiser takes its step."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.module import Module

_GRADS: dict[int, list[Any]] = {}  # Each parameter and its gradient, by the id of the parameter.
_STEPS: dict[Any, Callable[..., Any]] = {}


def value_and_grad(loss_function: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """A jitted `nnx.value_and_grad` over all the modules among the arguments. Gradients come paired with parameters.

    As in PyTorch, a parameter that the loss does not depend on gets none. The function may be defined anew on each
    turn of a loop, but whatever changes between turns must be an argument.
    """
    key = loss_function if loss_function.__closure__ else loss_function.__code__
    if key not in _STEPS:
        _STEPS[key] = _Step(loss_function, has_aux)
    return _STEPS[key]


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | nnx.Pytree | nnx.Variable)


def _is_scalar(value: Any) -> bool:
    return type(value) in (int, float)


class _Static:
    """An argument that is no array. To jit it is the same while equal, or the same object with the same fields."""

    def __init__(self, value: Any) -> None:
        fields = getattr(value, "__dict__", {}) if not callable(value) else {}
        self.value, self.traced = value, sorted(name for name, field in fields.items() if _is_traced(field))
        plain = [(name, field) for name, field in fields.items() if isinstance(field, int | float | str | None)]
        identity = value if isinstance(value, int | float | str | None) else id(value)
        self._key = type(value), identity, tuple(self.traced), tuple(plain)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def holding(self, traced: list[Any]) -> Any:
        """A trainer, say, with its modules replaced by those that are being traced."""
        if not traced:
            return self.value
        vars(holder := copy.copy(self.value)).update(zip(self.traced, traced, strict=True))
        return holder


def _parameters(tree: Any) -> list[nnx.Param]:
    return list({id(node): node for _, node in nnx.iter_graph(tree) if isinstance(node, nnx.Param)}.values())


class _Step:
    """A loss function with its gradients, jitted where the function allows that."""

    def __init__(self, function: Callable[..., Any], has_aux: bool) -> None:
        self._function, self._has_aux = function, has_aux
        self._jitted: Any = nnx.jit(self._differentiate, static_argnums=(0, 1))
        self._first_scalars: dict[int, Any] = {}
        self._varying: set[int] | None = set()  # Scalars that have changed are traced, if the function allows it.

    def __call__(self, *arguments: Any) -> tuple[Any, list[tuple[nnx.Param, jax.Array]]]:
        leaves, structure = jax.tree.flatten(arguments, is_leaf=_is_traced)
        varying = self._varying_scalars(leaves)
        statics = tuple(
            None if _is_traced(leaf) or place in varying else _Static(leaf) for place, leaf in enumerate(leaves)
        )
        traced = [
            leaf if static is None else [getattr(leaf, name) for name in static.traced]
            for leaf, static in zip(leaves, statics, strict=True)
        ]
        parameters = _parameters(traced)
        try:
            result, grads = (self._jitted or self._differentiate)(structure, statics, traced)
        except (TypeError, IndexError) as error:
            if varying:  # The function needs these numbers in Python, so each value is compiled apart.
                self._varying = None
            elif self._jitted and isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                warnings.warn(f"This loss depends on values in Python, so it runs without jit: {error}", stacklevel=2)
                self._jitted = None
            else:
                raise
            return self(*arguments)
        if not grads:
            raise ValueError("The loss depends on no parameter of its arguments. Pass the model as one of them.")
        return result, [(parameters[place], grad) for place, grad in grads.items()]

    def _varying_scalars(self, leaves: list[Any]) -> set[int]:
        """The places of the Python numbers among `leaves` that have changed since the first call."""
        if self._varying is None:
            return set()
        scalars = {place: leaf for place, leaf in enumerate(leaves) if _is_scalar(leaf)}
        for place, scalar in scalars.items():
            if self._first_scalars.setdefault(place, scalar) != scalar:
                self._varying.add(place)
        return self._varying & scalars.keys()

    def _differentiate(self, structure: Any, statics: tuple[_Static | None, ...], traced: list[Any]) -> Any:
        """The function's result, and the gradient of each parameter that the backward pass reached, by its place."""
        reached = set()

        def noting_gradient(place: int, value: jax.Array) -> jax.Array:
            def note(_: None, grad: jax.Array) -> tuple[jax.Array]:
                reached.add(place)
                return (grad,)

            identity = jax.custom_vjp(lambda array: array)
            identity.defvjp(lambda array: (array, None), note)
            return identity(value)

        def loss(values: list[jax.Array], traced: list[Any]) -> Any:
            parameters = _parameters(traced)
            held = [parameter[...] for parameter in parameters]
            for place, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
                parameter.set_value(noting_gradient(place, value))
            leaves = [
                leaf if static is None else static.holding(leaf) for leaf, static in zip(traced, statics, strict=True)
            ]
            result = self._function(*jax.tree.unflatten(structure, leaves))
            for parameter, value in zip(parameters, held, strict=True):
                parameter.set_value(value)
            return (result[0] if self._has_aux else result).reshape(()), result

        values = [parameter[...] for parameter in _parameters(traced)]
        (_, result), grads = nnx.value_and_grad(loss, has_aux=True)(values, traced)
        return result, {place: grads[place] for place in sorted(reached)}


def accumulate(grads: list[tuple[nnx.Param, jax.Array]]) -> None:
    """Add these to the gradients that wait for the next step."""
    for key in [key for key, entry in _GRADS.items() if sys.getrefcount(entry[0]) <= 2]:
        del _GRADS[key]  # Its model is gone. A variable cannot be held weakly.
    for parameter, grad in grads:
        set_grad(parameter, grad if (earlier := grad_of(parameter)) is None else earlier + grad)


def grad_of(parameter: Any) -> Any:
    """The gradient that waits for this parameter's next step, or None."""
    if not isinstance(parameter, nnx.Variable):
        raise TypeError("Only a parameter keeps its gradient. For that of an array, use jax.grad.")
    return _GRADS.get(id(parameter), [None])[-1]


def set_grad(parameter: nnx.Variable, grad: jax.Array | None) -> None:
    if grad is None:
        _GRADS.pop(id(parameter), None)
    else:
        _GRADS[id(parameter)] = [parameter, grad]


def _with_grads(parameters: Any) -> list[nnx.Variable]:
    """Those of a module's parameters, or of the given ones, that have a gradient waiting."""
    parameters = parameters.parameters() if isinstance(parameters, Module) else parameters
    parameters = [parameters] if isinstance(parameters, nnx.Variable) else parameters
    return [parameter for parameter in parameters if id(parameter) in _GRADS]


def zero_grad(parameters: Module | Iterable[nnx.Variable], set_to_none: bool = True) -> None:
    """Drop the waiting gradients of these parameters, or set them to zero."""
    for parameter in _with_grads(parameters):
        set_grad(parameter, None if set_to_none else jnp.zeros_like(grad_of(parameter)))


@functools.partial(jax.jit, static_argnums=2)
def _clipped(grads: list[jax.Array], max_norm: float, order: float) -> tuple[list[jax.Array], jax.Array]:
    norm = jnp.linalg.norm(jnp.array([jnp.linalg.norm(grad.ravel(), order) for grad in grads]), order)
    return [grad * jnp.minimum(max_norm / (norm + 1e-6), 1).astype(grad.dtype) for grad in grads], norm


def clip_grad_norm(parameters: Any, max_norm: float, norm_type: float = 2.0, foreach: Any = None) -> jax.Array:
    """Scale the waiting gradients down to a joint norm of at most `max_norm`. Returns the norm before that."""
    if not (parameters := _with_grads(parameters)):
        return jnp.zeros(())
    grads, norm = _clipped(list(map(grad_of, parameters)), max_norm, float(norm_type))
    for parameter, grad in zip(parameters, grads, strict=True):
        set_grad(parameter, grad)
    return norm


def clip_grad_value(parameters: Any, clip_value: float, foreach: Any = None) -> None:
    """Limit each element of the waiting gradients to plus or minus `clip_value`."""
    for parameter in _with_grads(parameters):
        set_grad(parameter, jnp.clip(grad_of(parameter), -clip_value, clip_value))

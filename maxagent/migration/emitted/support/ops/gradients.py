"""Custom, stopped and recomputed gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _AUTOCAST


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | nnx.Variable)


def no_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that no gradient flows back through its results."""

    @functools.wraps(function)
    def stopped(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
            return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if _is_array(leaf) else leaf, result)
        return result

    return stopped


def checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
    """Recompute a module or its method in the backward pass. A closure is simply called: NNX cannot see its state."""
    owner = getattr(function, "__self__", function)
    if not isinstance(owner, nnx.Module):
        return function(*args, **kwargs)
    kwargs.pop("preserve_rng_state", None)
    method = getattr(function, "__func__", type(owner).__call__)

    def call(module: nnx.Module, arrays: dict[int, Any]) -> Any:
        return method(module, *(arrays.get(index, value) for index, value in enumerate(args)), **kwargs)

    return nnx.remat(call)(owner, {index: value for index, value in enumerate(args) if _is_array(value)})


@jax.tree_util.register_pytree_node_class
class FunctionContext:
    """What `forward` leaves for `backward`."""

    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *arrays: Any) -> None:
        self.saved_tensors = self.saved_variables = arrays

    def mark_dirty(self, *arrays: Any) -> None:
        """Arrays are immutable, so there is nothing to mark."""

    mark_non_differentiable = mark_dirty

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(vars(self))
        constants = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return [leaf for leaf in leaves if _is_array(leaf)], (structure, constants)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "FunctionContext":
        (structure, constants), remaining, context = static, iter(arrays), cls()
        vars(context).update(structure.unflatten(next(remaining) if leaf is None else leaf for leaf in constants))
        return context


class Function:
    """A `jax.custom_vjp`, written as the static methods `forward(ctx, ...)` and `backward(ctx, ...)`."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        positions = [index for index, value in enumerate(args) if _is_array(value)]
        region = _AUTOCAST.value  # Inside a scan or an inner jit, JAX calls `forward` only after it has closed.

        def forward(*arrays: jax.Array) -> tuple[Any, FunctionContext]:
            given, context = dict(zip(positions, arrays, strict=True)), FunctionContext()
            context.needs_input_grad = tuple(index in given for index in range(len(args)))
            inputs = tuple(given.get(index, value) for index, value in enumerate(args))
            with _AUTOCAST(region):
                if not hasattr(cls, "setup_context"):
                    return cls.forward(context, *inputs), context
                output = cls.forward(*inputs)
            cls.setup_context(context, inputs, output)
            return output, context

        def backward(context: FunctionContext, cotangent: Any) -> tuple[Any, ...]:
            gradients = cls.backward(context, *(cotangent if isinstance(cotangent, tuple) else [cotangent]))
            gradients = gradients if isinstance(gradients, tuple) else (gradients,)
            return tuple(_shaped_like(args[index], gradients[index]) for index in positions)

        function = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
        function.defvjp(forward, backward)
        return function(*(args[index][...] for index in positions))


def _shaped_like(array: Any, gradient: Any) -> Any:
    """Sum away the axes along which `array` was broadcast, as autograd does."""
    if gradient is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return None
    summed = gradient.sum(tuple(range(gradient.ndim - array.ndim)))
    return summed.sum([axis for axis, size in enumerate(array.shape) if size == 1], keepdims=True).astype(array.dtype)

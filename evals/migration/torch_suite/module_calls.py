"""A module's call as a function of its state and inputs, so that `compare` can treat it like an operator.

Each function takes the arrays of the `state_dict`, then the call's. It returns the output and the state afterwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch
from flax import nnx


class Setting(NamedTuple):
    keys: tuple[str, ...]
    training: bool


def under_pytorch(build: Callable[..., Any], call: Callable[..., Any], setting: Setting) -> Callable[..., Any]:
    def function(*tensors: torch.Tensor) -> Any:
        model = build().train(setting.training)
        parameters, state = dict(model.named_parameters()), {}
        for key, tensor in zip(setting.keys, tensors, strict=False):
            state[key] = tensor.clone() if key in parameters else tensor.detach().clone()

        def stateless(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(model, state, args, kwargs)

        output = call(stateless, *tensors[len(state) :])
        return output, [tensor.detach() for tensor in state.values()]

    return function


def under_jax(build: Callable[..., Any], call: Callable[..., Any], setting: Setting) -> Callable[..., Any]:
    def function(*arrays: jax.Array) -> Any:
        model = build().train(setting.training)
        state = model.state_dict()
        if tuple(state) != setting.keys:
            raise KeyError(f"The state has the keys {tuple(state)}, not {setting.keys}")
        for (key, variable), array in zip(state.items(), arrays, strict=False):
            if (variable.shape, variable.dtype) != (array.shape, array.dtype):
                raise TypeError(f"{key} is {variable.dtype}{variable.shape}, not {array.dtype}{array.shape}")
            variable.set_value(array if isinstance(variable, nnx.Param) else jax.lax.stop_gradient(array))
        output = call(model, *arrays[len(state) :])
        return output, [jax.lax.stop_gradient(variable[...]) for variable in model.state_dict().values()]

    return function

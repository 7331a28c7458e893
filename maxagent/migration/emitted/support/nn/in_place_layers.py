"""Calling a layer that may have been built with `inplace=True`."""

from typing import Any

from maxagent.migration.emitted.support.nn.containers import Sequential
from maxagent.migration.emitted.support.nn.stock import _is_library_module


def call_in_place(layer: Any, input: Any) -> tuple[Any, Any]:
    """The layer's result, and what it would have left in its input in PyTorch."""
    if type(layer).__call__ is not Sequential.__call__:
        result = layer(input)
        is_stock = _is_library_module(type(layer).__call__.__module__)  # Others may mean anything by the flag.
        return result, result if is_stock and getattr(layer, "inplace", False) else input
    result = input
    for member in layer:
        if result is input:
            result, input = call_in_place(member, input)
        else:
            result = member(result)
    return result, input


def call_unless_in_place(layer: Any, input: Any) -> Any:
    """The layer's result. It raises if the layer would have changed its input in PyTorch."""
    result, left = call_in_place(layer, input)
    if left is not input:
        raise NotImplementedError("an in-place change that may reach other arrays was not translated to JAX")
    return result

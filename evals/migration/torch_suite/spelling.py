"""Writing a sample of `op_db` as the source of a function of its tensors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "pow": "**", "matmul": "@"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^"}
_REFLECTED = {f"__r{name}__": symbol for name, symbol in _SYMBOLS.items()}
_MOST_AXES = 64  # NumPy's limit.
_ATTRIBUTES = ("T", "H", "mT", "mH")
# These entries put the tensor first, where the function does not have it.
_ARGUMENT_ORDERS = {"torch.where": (1, 0, 2), "torch.einsum": (1, 0), "torch.polygamma": (1, 0)}


class UnspellableError(Exception):
    """The sample holds something that has no literal, or a tensor that no JAX array stands for."""


@dataclass(frozen=True)
class Form:
    """One way to call an operator. `style` is function, out, method, in-place, attribute, operator or subscript."""

    style: str
    name: str


def forms_of(operator: Any) -> list[Form]:
    """The usual form first, then the others, under the operator's name and its aliases."""
    if operator.name in _REFLECTED:
        return [Form("operator", _REFLECTED[operator.name])]
    if operator.name == "__getitem__":
        return [Form("subscript", "")]
    if operator.name in _ATTRIBUTES:
        return [Form("attribute", operator.name)]
    forms = []
    for name in [operator.name.removeprefix("torch."), *(alias.name for alias in operator.aliases)]:
        function: Any = torch
        for part in name.split("."):
            function = getattr(function, part, None)
        if callable(function) and not name.endswith("_") and operator.variant_test_name != "in_place":
            forms.append(Form("function", f"torch.{name}".replace("torch.nn.functional.", "F.")))
        if callable(getattr(torch.Tensor, name, None)) and not name.endswith("_"):
            forms.append(Form("method", name))
        if hasattr(torch.Tensor, f"{name.rstrip('_')}_"):
            forms.append(Form("in-place", f"{name.rstrip('_')}_"))
    return forms


def _has_twin(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and tensor.dtype != torch.complex32 and tensor.ndim <= _MOST_AXES


def _literal(value: Any, tensors: list[torch.Tensor]) -> str:
    """Tensors become parameters, and are added to `tensors`."""
    match value:
        case torch.Tensor() if _has_twin(value):
            tensors.append(value)
            return f"x{len(tensors) - 1}"
        case np.generic():
            return f"np.{type(value).__name__}({_literal(value.item(), tensors)})"
        case np.ndarray():
            return f"np.array({_literal(value.tolist(), tensors)}, np.{value.dtype})"
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case complex():
            return f"complex({_literal(value.real, tensors)}, {_literal(value.imag, tensors)})"
        case None | int() | float() | str() | range() | torch.dtype() | torch.memory_format() | torch.layout():
            return repr(value)
        case torch.device():
            return f"torch.device('{value}')"
        case list():
            return f"[{', '.join(_literal(element, tensors) for element in value)}]"
        case tuple():
            elements = [_literal(element, tensors) for element in value]
            return f"({elements[0]},)" if len(elements) == 1 else f"({', '.join(elements)})"
    raise UnspellableError(type(value).__name__)


def _index(value: Any, tensors: list[torch.Tensor]) -> str:
    if isinstance(value, slice):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step))
    return "..." if value is Ellipsis else _literal(value, tensors)


def spell(form: Form, sample: Any) -> tuple[str, list[torch.Tensor]]:
    """The source of `f`, and the tensors to call it with."""
    tensors: list[torch.Tensor] = []
    first = _literal(sample.input, tensors)
    if form.style == "subscript":
        (index,) = sample.args
        parts = [_index(part, tensors) for part in (index if isinstance(index, tuple) else [index])]
        return _function([f"return {first}[{', '.join(parts) or '()'}]"], tensors), tensors
    positional = [first, *(_literal(argument, tensors) for argument in sample.args)]
    keywords = [f"{name}={_literal(argument, tensors)}" for name, argument in sample.kwargs.items()]
    if len(order := _ARGUMENT_ORDERS.get(form.name, ())) == len(positional):
        positional = [positional[position] for position in order]
    if form.name == "torch.einsum" and isinstance(sample.input, list) and len(sample.input) > 1:
        positional[1] = positional[1][1:-1]
    others = ", ".join([*positional[1:], *keywords])
    match form.style:
        case "function":
            lines = [f"return {form.name}({', '.join([*positional, *keywords])})"]
        case "out":
            call = f"{form.name}({', '.join([*positional, *keywords])}"
            lines = [f"result = torch.zeros_like({call}))", f"{call}, out=result)", "return result"]
        case "method":
            lines = [f"return {first}.{form.name}({others})"]
        case "in-place":
            lines = [f"result = {first}.clone()", f"result.{form.name}({others})", "return result"]
        case "attribute":
            lines = [f"return {first}.{form.name}"]
        case _:
            lines = [f"return ({others}) {form.name} {first}"]
    return _function(lines, tensors), tensors


def _function(lines: list[str], tensors: list[torch.Tensor]) -> str:
    parameters = ", ".join(f"x{position}: torch.Tensor" for position in range(len(tensors)))
    return f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in lines)

"""The tags that describe one value, which `protocol/observation.py` lists."""

import functools
import itertools
import numbers
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.migration.worker.torch.tensors import dtype_name

SAMPLED_ELEMENTS = 16  # Of a sequence, only the first are looked at.

_STANDS_FOR_VARIABLE = "_maxagent_stands_for_variable"
_INT32 = range(-(2**31), 2**31)
# An infinity or a NaN is cast to the least int64, so what lies below this is no number that the code relies on.
_LEAST_MEANT_INTEGER = -(2**63) + 2**32
# The first class that fits gives the tag.
_TAGS_BY_CLASS: tuple[tuple[Any, str], ...] = (
    (type(None), tag.NONE),
    (numbers.Integral, tag.INT),
    (numbers.Real, tag.FLOAT),
    (str, tag.TEXT),
    (np.ndarray, tag.NUMPY),
    (torch.dtype, tag.DTYPE),
    (torch.device, tag.DEVICE),
)


def tags_of(value: Any, included: Collection[str] = ()) -> Iterator[str]:
    """The value's tags. The classes and functions of the `included` libraries count as the project's."""
    if isinstance(value, torch.Tensor):
        return _tensor_tags(value)
    if isinstance(value, torch.nn.Module):
        return _module_tags(value)
    if isinstance(value, list | tuple | range):
        return _sequence_tags(value)
    if callable(value):
        return _callable_tags(value, included)
    return _plain_value_tags(value)


def is_variable(value: Any) -> bool:
    """Whether the value is a parameter, or a tensor that `mark_as_variable` was given."""
    if isinstance(value, torch.nn.Parameter):
        return True
    return isinstance(value, torch.Tensor) and _STANDS_FOR_VARIABLE in vars(value)


def mark_as_variable(tensor: torch.Tensor) -> None:
    """For a parameter's `.data`, which in migrated code is the variable itself."""
    setattr(tensor, _STANDS_FOR_VARIABLE, True)


def _tensor_tags(tensor: torch.Tensor) -> Iterator[str]:
    yield tag.TENSOR
    yield tag.VARIABLE if is_variable(tensor) else tag.PLAIN
    yield f"{tag.RANK}{tensor.ndim}"
    if tensor.dtype == torch.bool:
        yield tag.BOOLEAN
    elif tensor.is_floating_point() or tensor.is_complex():
        yield tag.FLOATING
    else:
        yield tag.INTEGRAL
    yield tag.ELEMENT_TYPE + dtype_name(tensor)
    if tensor.dtype == torch.int64:
        yield from _magnitude_tags(tensor)
    if tensor.dtype == torch.uint8:
        yield tag.BYTES
    if tensor.ndim == 1 and not tensor.numel():
        yield tag.EMPTY
    if tensor.layout == torch.strided and not tensor.is_contiguous():
        yield tag.OUT_OF_ORDER


def _magnitude_tags(integers: torch.Tensor) -> Iterator[str]:
    try:
        values = integers.numpy()
    except (RuntimeError, TypeError):  # It is sparse, or has no data.
        return
    least, most = values.min(initial=0, where=values > _LEAST_MEANT_INTEGER), values.max(initial=0)
    if least < -1 or most > 1:
        yield tag.COUNTS
    if _is_large_integer(least) or _is_large_integer(most):
        yield tag.PAST_32_BITS


def _module_tags(module: torch.nn.Module) -> Iterator[str]:
    yield tag.MODULE
    yield _runs_tag(type(module).forward)
    if type(module).__module__.startswith("torch.") and vars(module).get("inplace"):
        yield tag.IN_PLACE_LAYER
    layers = vars(module).get("_modules", {})  # It may still be under construction.
    first_layer = next(iter(layers.values()), None)
    if isinstance(module, torch.nn.Sequential) and getattr(first_layer, "inplace", False):
        yield tag.FIRST_LAYER_IN_PLACE


def _sequence_tags(sequence: Any) -> Iterator[str]:
    yield tag.SEQUENCE
    if isinstance(sequence, list | range):
        yield tag.LIST
    if isinstance(sequence, torch.Size):
        yield tag.SIZES
    elements = list(itertools.islice(sequence, SAMPLED_ELEMENTS))
    if all(isinstance(element, numbers.Real) or getattr(element, "ndim", None) == 0 for element in elements):
        yield tag.NUMBERS
    for element in elements:
        if _is_large_integer(element):
            yield tag.PAST_32_BITS
        if isinstance(element, torch.Tensor):
            yield tag.VARIABLES if is_variable(element) else tag.TENSORS
            if element.shape == (0,):
                yield tag.EMPTY
        elif isinstance(element, torch.nn.Module):
            yield tag.MODULES


def _callable_tags(function: Any, included: Collection[str]) -> Iterator[str]:
    yield _origin_tag(function, included)
    if isinstance(function, types.FunctionType | types.MethodType):
        yield _runs_tag(function)


def _runs_tag(function: Any) -> str:
    return f"{tag.RUNS}{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"


def _origin_tag(function: Any, included: Collection[str]) -> str:
    """Whose function or class it is: PyTorch's, the project's, or unknown."""
    while isinstance(function, functools.partial):
        function = function.func
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    if not isinstance(name, str) or not isinstance(module, str) or name == "<lambda>":
        return tag.OTHER
    is_included = module.partition(".")[0] in included
    if not is_included and (torch_name := short_torch_name(f"{module}.{name}")):
        return tag.TORCH_NAME + torch_name
    if isinstance(function, type):
        return tag.PROJECT_MODULE_CLASS if issubclass(function, torch.nn.Module) else tag.OTHER
    return tag.PROJECT_FUNCTION + name


def _plain_value_tags(value: Any) -> Iterator[str]:
    yield next((name for cls, name in _TAGS_BY_CLASS if isinstance(value, cls)), tag.OTHER)
    if isinstance(value, np.floating | np.integer):
        yield tag.NUMPY_SCALAR
    if _is_large_integer(value):
        yield tag.PAST_32_BITS


def _is_large_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) not in _INT32

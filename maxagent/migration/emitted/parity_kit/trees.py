"""Arguments and results as named arrays, in the same way for both frameworks."""

import argparse
import base64
import dataclasses
import enum
import numbers
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

IsArray = Callable[[Any], bool]

_LONGEST_TEXT = 40  # In a label.
_NUMERIC = "biufcV"  # To NumPy, bfloat16 is of the last kind.
# An object of these packages has other attributes in the other framework, so it is not compared field by field.
_FRAMEWORKS = ("torch", "numpy", "jax", "jaxlib", "flax", "nnx_support", "transformers", "transformers_jax")
_DISTRIBUTIONS = {
    **dict.fromkeys(("Bernoulli", "Categorical", "OneHotCategorical"), ("probs",)),
    **dict.fromkeys(("Beta", "Gamma", "Uniform"), ("mean", "variance")),
    "Independent": ("base_dist",),
    "Normal": ("loc", "scale"),
}


def is_plain_object(value: Any, may_be_callable: bool = False) -> bool:
    """Whether `value` is a record of the project's own, such as a configuration or a cache."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in _FRAMEWORKS:
        return False
    is_record = hasattr(value, "__dict__") and not isinstance(value, enum.Enum | dict | list | tuple)
    return is_record and (may_be_callable or not callable(value))


def leaves(value: Any, is_array: IsArray, name: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every array and number in a result. A None or a string shows in its name, so that it is compared too."""
    if is_array(value) or (isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC):
        yield name, value
    elif isinstance(value, numbers.Number | np.bool_):
        if np.asarray(value).dtype.kind in _NUMERIC:
            yield name, np.asarray(value)
    elif value is None or isinstance(value, str):
        yield f"{name}={_abridged(repr(value))}", np.zeros(0)
    elif isinstance(value, bytes | bytearray):
        yield name, np.frombuffer(bytes(value), np.uint8)
    elif type(value).__name__ == "PackedSequence":
        yield f"{name}.sum_over_time", _unpacked(value).sum(0)
    elif id(value) not in within:
        for label, part in _parts(value):
            yield from leaves(part, is_array, name + label, (*within, id(value)))


def _abridged(text: str) -> str:
    """A long text's start, with a checksum of the whole."""
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}… (#{zlib.crc32(text.encode()):08x})"


def _parts(value: Any) -> list[tuple[str, Any]]:
    """What a container or a record holds, each part with the subscript or attribute that reads it."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    fields = _DISTRIBUTIONS.get(type(value).__name__)
    if fields and all(hasattr(value, name) for name in ("log_prob", *fields)):
        return [(f".{name}", getattr(value, name)) for name in fields]
    if _is_key_value_cache(value):
        return _cache_parts(value)
    if is_plain_object(value):  # Its strings and Nones may be devices, which migration drops.
        return [(f".{name}", item) for name, item in vars(value).items() if not isinstance(item, str | None)]
    return []


def _is_key_value_cache(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in _FRAMEWORKS and hasattr(value, "get_seq_length")


def _cache_parts(cache: Any) -> list[tuple[str, Any]]:
    """Each layer's length, newest position and states. Only transformers drops positions that have left a window."""
    if hasattr(cache, "self_attention_cache"):
        return [(f".{name}", getattr(cache, name)) for name in ("self_attention_cache", "cross_attention_cache")]
    parts = []
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None and layer.keys.ndim > 1:
            length = cache.get_seq_length(index)
            newest = (min(length, layer.keys.shape[-2]) if isinstance(length, int) else length) - 1
            held = {"length": length, "keys": layer.keys[..., newest, :], "values": layer.values[..., newest, :]}
            parts.append((f".layers[{index}]", held))
        for name in ("conv_states", "recurrent_states"):
            if states := {key: state for key, state in getattr(layer, name, {}).items() if state is not None}:
                parts.append((f".layers[{index}].{name}", states))
    return parts


def _unpacked(sequence: Any) -> Any:
    """A packed sequence of either framework as `[time, batch, ...]`, with zeros past each sequence's end."""
    if hasattr(sequence, "batch_sizes"):
        return sys.modules[type(sequence).__module__].pad_packed_sequence(sequence)[0]
    valid = np.arange(len(sequence.padded))[:, None] < sequence.padded.__array_namespace__().asarray(sequence.lengths)
    return sequence.padded * valid.reshape(*valid.shape, *[1] * (sequence.padded.ndim - 2))


def sample(array: Any, most: int) -> Any:
    """About `most` evenly spread elements. The stride is odd, so that it does not keep to one column."""
    flat = array.reshape(-1)
    return flat if len(flat) <= most else flat[:: len(flat) // most | 1]


def encode(value: Any, is_array: IsArray, arrays: list[Any]) -> Any:
    """JSON for a call's arguments, whose arrays are appended to `arrays`."""
    if is_array(value):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if value is None or isinstance(value, bool | int | float | str):
        return {"constant": value}
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return {"numpy": [value.dtype.str, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, list | tuple):
        tuple_kind = "named" if hasattr(value, "_fields") else "tuple"
        kind = "list" if isinstance(value, list) else tuple_kind
        return {kind: [encode(item, is_array, arrays) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {"dict": [[key, encode(item, is_array, arrays)] for key, item in value.items()]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {"fields": [[name, encode(getattr(value, name), is_array, arrays)] for name in names]}
    return {"opaque": type(value).__name__}


def decode(tree: Any, arrays: list[Any], twin: Any) -> Any:
    """The inverse of `encode`. `twin` is the same value as this side's examples built it, for what JSON cannot hold."""
    ((kind, content),) = tree.items()
    if kind == "array":
        return arrays[content]
    if kind == "constant":
        return content
    if kind == "numpy":
        dtype, shape, data = content
        return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    if kind == "dict":
        return {key: decode(item, arrays, twin.get(key) if twin else None) for key, item in content}
    if kind in ("list", "tuple", "named"):
        items = [decode(item, arrays, twin[index] if twin else None) for index, item in enumerate(content)]
        if kind == "named" and twin:
            return type(twin)(*items)
        return items if kind == "list" else tuple(items)
    if twin is None:
        raise TypeError("an argument of the example could not be built in JAX")
    if kind == "fields":
        return dataclasses.replace(twin, **{name: decode(item, arrays, getattr(twin, name)) for name, item in content})
    return twin


def is_portable(tree: Any) -> bool:
    """Whether `decode` needs no twin."""
    ((kind, content),) = tree.items()
    if kind in ("list", "tuple", "dict"):
        return all(is_portable(item[1] if kind == "dict" else item) for item in content)
    return kind in ("array", "constant", "numpy")


def seeded_weight(seed: int, shape: list[int], mean: float, deviation: float) -> np.ndarray:
    """A large weight is drawn from a recipe, so that tests need not store it. This generator's stream is frozen."""
    return (mean + deviation * 12**0.5 * (np.random.RandomState(seed).random_sample(shape) - 0.5)).astype(np.float32)

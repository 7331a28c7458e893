"""Writing checkpoints: arrays as safetensors, and the structure around them as JSON in the file's metadata."""

import copyreg
import json
import sys
from os import PathLike
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import jax
import numpy as np
from flax import nnx
from safetensors import numpy as safetensors_numpy

from maxagent.migration.emitted.support.export.files import _replacing
from maxagent.migration.emitted.support.io.pytorch_files import _write_pytorch_archive
from maxagent.migration.emitted.support.nn.stock import _LIBRARY, _is_library_module

_STRUCTURE_KEY = "nnx_support.structure"
_JAX_FUNCTION_MODULES = ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special")


def _global_name(value: Any) -> str | None:
    """`module:name` of a class or a function. JAX's are wrapped, and go by their public names."""
    if not callable(value) or not isinstance(short := getattr(value, "__name__", None), str):
        return None
    for module in _JAX_FUNCTION_MODULES:
        if getattr(sys.modules.get(module), short, None) is value:
            return f"{module}:{short}"
    if not isinstance(value, type | FunctionType | BuiltinFunctionType):
        return None
    if "<" in value.__qualname__:
        raise TypeError(f"Cannot save {value.__qualname__}, which has no name to be found by. Save a state_dict().")
    # This library's own go by the name of its package, so that a checkpoint outlives a move between its modules.
    module = _LIBRARY if _is_library_module(value.__module__ or "") else value.__module__
    return f"{module}:{value.__qualname__}"


class _Flattener:
    """Turns a value into JSON, and collects its arrays in `tensors` under their paths."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._numbers: dict[int, tuple[int, Any]] = {}  # By id. Holding the object keeps its id from being reused.

    def flatten(self, value: Any, path: str = "", is_attribute: bool = False) -> Any:
        """A variable is saved as its value, unless an object such as a module holds it."""
        if isinstance(value, nnx.Variable) and not is_attribute:
            value = value[...]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [self.flatten(item, f"{path}.{index}", is_attribute) for index, item in enumerate(value)]
        if type(value) is tuple:
            return {"tuple": self.flatten(list(value), path, is_attribute)}
        if type(value) is dict:
            return {"dict": self._entries(value.items(), path, is_attribute)}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._array(value, path)
        if isinstance(value, np.dtype):
            return {"call": "numpy:dtype", "args": [str(value)]}
        if isinstance(value, jax.Device):
            return {"call": "jax:Device", "args": []}
        if name := _global_name(value):
            return {"global": name}
        return self._object(value, path, is_attribute)

    def _entries(self, pairs: Any, path: str, is_attribute: bool) -> list[Any]:
        return [
            [self.flatten(key), self.flatten(value, path if key == "_raw_value" else f"{path}.{key}", is_attribute)]
            for key, value in pairs
        ]

    def _array(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            arguments = [self._array(jax.random.key_data(value), path), str(jax.random.key_impl(value))]
            return {"call": "jax.random:wrap_key_data", "args": arguments}
        array = np.asarray(value, order="C")
        numpy_kind = "numpy" if isinstance(value, np.ndarray) else "scalar"
        kind = "array" if isinstance(value, jax.Array) else numpy_kind
        if array.dtype.kind in "OSUMm" or array.dtype == np.complex128:  # safetensors has none of these.
            items = self.flatten(array.ravel().tolist(), path)
            return {kind: {"call": "numpy:array", "args": [items, array.dtype.str, list(array.shape)]}}
        key = path.removeprefix(".") or "tensor"
        while key in self.tensors:
            key += "_"
        self.tensors[key] = array
        return {kind: key}

    def _object(self, value: Any, path: str, is_attribute: bool) -> dict[str, Any]:
        """As `copy` takes it apart. One that is met again, such as a tied weight, is referred to by its number."""
        if id(value) in self._numbers:
            return {"same": self._numbers[id(value)][0]}
        number = len(self._numbers)
        self._numbers[id(value)] = number, value
        parts: tuple[Any, ...] = (*value.__reduce_ex__(2), None, None, None)
        maker, arguments, state, items, entries = parts[:5]
        if maker is copyreg.__newobj__:  # type: ignore[attr-defined]
            node: dict[str, Any] = {"new": _global_name(arguments[0])}
            arguments = arguments[1:]
        else:
            node = {"call": _global_name(maker)}
        return node | {
            "number": number,
            "args": self.flatten(list(arguments), path, is_attribute),
            "state": self.flatten(state, path, is_attribute=True),
            "items": self.flatten(list(items or ()), path, is_attribute),
            "entries": self._entries(entries or (), path, is_attribute),
        }


def _is_for_transformers(obj: Any, f: Any) -> bool:
    """Whether it is a `state_dict` under a name that transformers and peft read with `torch.load`."""
    if not isinstance(f, str | PathLike) or not isinstance(obj, dict):
        return False
    holds_tensors = all(type(key) is str and isinstance(value, jax.Array | nnx.Variable) for key, value in obj.items())
    return holds_tensors and (Path(f).match("*pytorch_model*.bin") or Path(f).name == "adapter_model.bin")


def save(obj: Any, f: Any, *pickle_options: Any, **options: Any) -> None:
    """Write `obj` as safetensors. A `state_dict` keeps its keys, so any tool can read it.

    Only one under a name such as `pytorch_model.bin` gets PyTorch's format. An earlier file of that name stays whole
    until the new one is complete.
    """
    if _is_for_transformers(obj, f):
        with _replacing(f) as partial:
            _write_pytorch_archive(obj, partial)
        return
    flattener = _Flattener()
    metadata = {_STRUCTURE_KEY: json.dumps(flattener.flatten(obj))}
    if not isinstance(f, str | PathLike):
        f.write(safetensors_numpy.save(flattener.tensors, metadata))
        return
    target = Path(f).resolve()
    if target.exists() and not target.is_file():  # Such as /dev/null, which must not be replaced.
        target.write_bytes(safetensors_numpy.save(flattener.tensors, metadata))
        return
    with _replacing(target) as partial:
        safetensors_numpy.save_file(flattener.tensors, partial, metadata)

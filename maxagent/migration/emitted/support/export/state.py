"""A model's weights as PyTorch's `load_state_dict` takes them."""

import functools
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.export.adapters import _on_host, _without_qwix
from maxagent.migration.emitted.support.export.files import _gather_for_the_first_host, _replacing, _write_safetensors
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.weights.abstract import _is_abstract
from maxagent.migration.emitted.support.weights.stored import _Stored


def _exported_tensor(key: str, value: Any, read: Callable[[], np.ndarray] | None) -> _Stored:
    array = value.get_value() if isinstance(value, nnx.Variable) else value
    if read is None and _is_abstract(array):
        raise ValueError(f"{key} has no values, since the model came from nnx.eval_shape. Load its weights first.")
    fetch = read or functools.partial(_on_host, array)
    # PyTorch's integers, such as num_batches_tracked, have 64 bits where JAX's have 32.
    dtype = np.dtype(np.int64 if array.dtype == np.int32 else array.dtype)
    return _Stored(tuple(array.shape), lambda: fetch().astype(dtype, order="C", copy=False), dtype)


def _exported_tensors(model: Any) -> tuple[Any, dict[str, _Stored]]:
    """The model as it is without qwix, and its tensors, none of which is fetched until it is read."""
    if not isinstance(model, Module):
        raise TypeError(f"{type(model).__name__} is no migrated model. If it wraps one, pass the model inside it.")
    plain, readers = _without_qwix(model)
    values = plain.state_dict()
    if readers.keys() - set(map(id, values.values())):
        raise ValueError(
            f"{type(model).__name__}'s own state_dict changes or leaves out a weight that qwix has adapted. "
            "Leave its module out of the rule's module_path."
        )
    return plain, {key: _exported_tensor(key, value, readers.get(id(value))) for key, value in values.items()}


def _state_tensors(model: Any) -> dict[str, _Stored]:
    """The exported tensors, with a warning if PyTorch's model would overwrite one of them with another."""
    plain, tensors = _exported_tensors(model)
    if plain is model:
        return tensors
    first_keys: dict[int, str] = {}
    after = plain.state_dict()
    for key, variable in model.state_dict().items():
        first = first_keys.setdefault(id(variable), key)
        if key in after and after[key] is not after[first]:
            warnings.warn(
                f"{key} was tied to {first}, and an adapter has made them differ. Untie them in PyTorch before "
                f"loading, or one overwrites the other: make {key} a new nn.Parameter of the same shape.",
                stacklevel=3,
            )
    return tensors


def state_dict(model: Any) -> dict[str, np.ndarray]:
    """The model's weights and persistent buffers as NumPy arrays, under the keys that PyTorch's model has.

    qwix's LoRA adapters are merged, and its quantised weights are dequantised. The model stays as it is.
    """
    return {key: tensor.read() for key, tensor in _state_tensors(model).items()}


def save_state_dict(model: Any, path: str | PathLike[str]) -> None:
    """Write `state_dict(model)` as a safetensors file, one tensor at a time.

    An earlier file of that name stays whole until the new one is complete. With several hosts, all must call this.
    """
    target = Path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not a file. Give a name such as {target / 'model.safetensors'}.")
    tensors = _state_tensors(model)
    if jax.process_index() > 0:
        _gather_for_the_first_host(tensors)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(target) as partial, partial.open("wb") as file:
        _write_safetensors(tensors, file)

"""The child that reads checkpoints."""

import argparse
import pickle
import re
import types
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# What scripts save beside their weights. NumPy 1 kept its functions in another module.
_NUMPY_BUILDERS = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, types.SimpleNamespace, PosixPath, np.ndarray, np.dtype, *_NUMPY_BUILDERS),
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS),  # type: ignore[union-attr]
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"},
]


def convert(shards: list[str], expected: dict[str, str], out: str) -> dict[str, Any]:
    """`expected` is the shard of each key, by the index."""
    tensors: dict[str, torch.Tensor] = {}
    for shard in shards:
        state, unwrapped = _unwrapped(_load(Path(shard)))
        state = {key: tensor for key, tensor in state.items() if expected.get(key, shard) == shard}
        if twice := tensors.keys() & state.keys():
            raise ValueError(f"{min(twice)} is in more than one shard; merge them first")
        tensors |= state
    if missing := [key for key in expected if key not in tensors]:
        raise ValueError(
            f"the shards lack {len(missing)} keys of their index, such as {missing[0]}; download them again"
        )
    prefixes = []
    while prefix := next((one for one in _WRAPPER_PREFIXES if all(key.startswith(one) for key in tensors)), None):
        tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
        prefixes.append(prefix)
    tensors = {key.replace("._orig_mod.", "."): tensor for key, tensor in tensors.items()}

    # safetensors refuses shared memory, so each further name of a storage gets a copy.
    storages, views = set(), defaultdict(list)
    for key, tensor in tensors.items():
        views[tensor.data_ptr(), tensor.shape, tensor.stride()].append(key)
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.detach().clone().contiguous() if storage in storages else tensor.detach().contiguous()
        storages.add(storage)
    safetensors.torch.save_file(tensors, out)
    return {
        "tensors": len(tensors),
        "parameters": sum(tensors[keys[0]].numel() for keys in views.values()),
        "dtypes": sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()}),
        "unwrapped": unwrapped,
        "prefixes": prefixes,
        "tied": [keys for keys in views.values() if keys[1:] and tensors[keys[0]].numel()],
    }


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if needed or "TorchScript" in str(error):
            raise ValueError(
                f"loading it would run code ({needed[1] if needed else 'TorchScript'}). "
                "If you trust it, load it yourself and save model.state_dict()"
            ) from None
        raise ValueError(f"{path.name} is damaged, or is no checkpoint; download or save it again") from None


def _holds_tensors(value: Any) -> bool:
    """With nothing beside them but scalars, such as a step or a score."""
    if not isinstance(value, Mapping) or not any(isinstance(item, torch.Tensor) for item in value.values()):
        return False
    return all(isinstance(item, torch.Tensor | np.generic | int | float | str | None) for item in value.values())


def _unwrapped(loaded: Any) -> tuple[dict[str, torch.Tensor], list[str]]:
    if _holds_tensors(loaded):
        return {str(key): tensor for key, tensor in loaded.items() if isinstance(tensor, torch.Tensor)}, []
    if not isinstance(loaded, Mapping):
        raise ValueError("it holds no state_dict; save model.state_dict()")
    keys = [key for key in _WRAPPER_KEYS if isinstance(loaded.get(key), Mapping)][:1]
    keys = keys or [key for key, value in loaded.items() if _holds_tensors(value)]
    if len(keys) != 1:
        held = f"several sets of weights ({', '.join(map(str, keys))})" if keys else "no state_dict"
        raise ValueError(f"it holds {held}; save the state_dict that you want on its own")
    state, deeper = _unwrapped(loaded[keys[0]])
    return state, [str(keys[0]), *deeper]

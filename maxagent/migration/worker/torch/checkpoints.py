"""The child that converts a checkpoint. What it refuses raises `ValueError`, with a message that says what to do."""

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

from maxagent.migration.protocol.calls import ConvertCheckpointReply, ConvertCheckpointRequest
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.worker.torch.tensors import dtype_name

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # From DataParallel and from torch.compile.
_NUMPY_BUILDERS: Any = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]  # They unpickle scalars and arrays.
# What scripts save beside their weights, and is safe to unpickle.
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, types.SimpleNamespace, PosixPath, np.ndarray, np.dtype, *_NUMPY_BUILDERS),
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS),  # As NumPy 1 named them.
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"},
]

StateDict = dict[str, torch.Tensor]


def convert_checkpoint(request: ConvertCheckpointRequest) -> ConvertCheckpointReply:
    """Join the shards, cut wrappers' prefixes from the keys, and write the safetensors file."""
    try:
        return _convert(request)
    except ValueError as error:
        return ConvertCheckpointReply(refusal=RaisedError.of(error, Path.cwd()))


def _convert(request: ConvertCheckpointRequest) -> ConvertCheckpointReply:
    tensors, unwrapped = _joined(request.shards, request.index)
    tensors, prefixes = _without_prefixes(tensors)
    names_of_each_tensor = _grouped_by_memory(tensors)
    _give_each_its_own_memory(tensors)
    safetensors.torch.save_file(tensors, request.out)
    return ConvertCheckpointReply(
        tensors=len(tensors),
        parameters=sum(tensors[names[0]].numel() for names in names_of_each_tensor),
        dtypes=sorted(set(map(dtype_name, tensors.values()))),
        unwrapped=unwrapped,
        prefixes=prefixes,
        tied=[names for names in names_of_each_tensor if len(names) > 1 and tensors[names[0]].numel()],
    )


def _joined(shards: list[Path], index: Mapping[str, Path]) -> tuple[StateDict, list[str]]:
    """The tensors of all shards, and the path of keys under which those of the last one lay."""
    tensors: StateDict = {}
    for shard in shards:
        state, unwrapped = _unwrapped(_load(shard))
        state = {key: tensor for key, tensor in state.items() if index.get(key, shard) == shard}
        if repeated := tensors.keys() & state.keys():
            raise ValueError(f"{min(repeated)} is in more than one shard; merge them first")
        tensors |= state
    if missing := [key for key in index if key not in tensors]:
        raise ValueError(
            f"the shards lack {len(missing)} keys of their index, such as {missing[0]}; download them again"
        )
    return tensors, unwrapped


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # Its header is JSON, after eight bytes for the length.
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if code := _refused_code(error):
            advice = "If you trust it, load it yourself and save model.state_dict()"
            raise ValueError(f"loading it would run code ({code}). {advice}") from None
        raise ValueError(f"{path.name} is damaged, or is no checkpoint; download or save it again") from None


def _refused_code(error: Exception) -> str | None:
    """What `torch.load` would have had to run, if that is why it failed. Only its message tells."""
    if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
        return needed[1]
    return "TorchScript" if "TorchScript" in str(error) else None


def _unwrapped(loaded: Any) -> tuple[StateDict, list[str]]:
    """The state dict inside what a script saved, and the path of keys that leads to it."""
    if _is_state_dict(loaded):
        return {str(key): tensor for key, tensor in loaded.items() if isinstance(tensor, torch.Tensor)}, []
    if not isinstance(loaded, Mapping):
        raise ValueError("it holds no state_dict; save model.state_dict()")
    usual_keys = [key for key in _WRAPPER_KEYS if isinstance(loaded.get(key), Mapping)]
    keys = usual_keys[:1] or [key for key, value in loaded.items() if _is_state_dict(value)]
    if len(keys) != 1:
        held = f"several sets of weights ({', '.join(map(str, keys))})" if keys else "no state_dict"
        raise ValueError(f"it holds {held}; save the state_dict that you want on its own")
    state, deeper_keys = _unwrapped(loaded[keys[0]])
    return state, [str(keys[0]), *deeper_keys]


def _is_state_dict(value: Any) -> bool:
    """Whether it holds tensors, with nothing beside them but scalars, such as a step or a score."""
    if not isinstance(value, Mapping) or not any(isinstance(item, torch.Tensor) for item in value.values()):
        return False
    return all(isinstance(item, torch.Tensor | np.generic | int | float | str | None) for item in value.values())


def _without_prefixes(tensors: StateDict) -> tuple[StateDict, list[str]]:
    """The tensors under the names that the bare model gives them, and the prefixes that were cut."""
    prefixes = []
    while prefix := _common_prefix(tensors):
        tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
        prefixes.append(prefix)
    return {key.replace("._orig_mod.", "."): tensor for key, tensor in tensors.items()}, prefixes


def _common_prefix(tensors: StateDict) -> str | None:
    return next((prefix for prefix in _WRAPPER_PREFIXES if all(key.startswith(prefix) for key in tensors)), None)


def _grouped_by_memory(tensors: StateDict) -> list[list[str]]:
    """The keys, with those that name the same elements in one group."""
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.data_ptr(), tensor.shape, tensor.stride()].append(key)
    return list(groups.values())


def _give_each_its_own_memory(tensors: StateDict) -> None:
    """safetensors refuses shared memory, so each further name of a storage gets a copy."""
    storages = set()
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        own = tensor.detach().clone() if storage in storages else tensor.detach()
        tensors[key] = own.contiguous()
        storages.add(storage)

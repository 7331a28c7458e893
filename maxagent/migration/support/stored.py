"""Checkpoints on disk or on the Hugging Face Hub, read one tensor at a time."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

_HUB_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]


class _Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Any]


def _in_memory(array: Any) -> _Stored:
    return array if isinstance(array, _Stored) else _Stored(tuple(np.shape(array)), lambda: array)


def _located(source: str | PathLike[str], patterns: list[str], **hub_options: Any) -> Path:
    """`source` itself, or the folder with those files of the Hub's model of that name."""
    name = fspath(source)
    if Path(name).exists():
        return Path(name)
    is_file_name = name.endswith((".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt"))
    if not isinstance(source, str) or is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(f"{name} does not exist. Give a safetensors file, its folder or a Hugging Face name.")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=patterns, **hub_options))
    except Exception as error:
        cause = "pip install huggingface_hub" if isinstance(error, ImportError) else str(error).partition("\n")[0]
        raise FileNotFoundError(f"{name} is no folder here, and could not be had from Hugging Face: {cause}") from None


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("model.safetensors"))
        found = found or sorted(path.glob("*.safetensors"))
        if not found or (found[1:] and not all("-of-" in file.name for file in found)):
            raise ValueError(
                f"{path} holds {len(found)} safetensors checkpoints. Name one, or make one with `maxagent weights`."
            )
        return [shard for file in found for shard in _shards(file)]
    if path.suffix != ".json":
        return [path]
    try:
        names = sorted(set(json.loads(path.read_text(encoding="utf-8-sig"))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is no index of shards. Give one with a weight_map.") from None
    if absent := [name for name in names if not (path.parent / name).is_file()]:
        raise FileNotFoundError(f"{path} names shards that are not beside it: {', '.join(absent)}. Download them.")
    return [path.parent / name for name in names]


def _read_tensor(shard: Path, key: str) -> np.ndarray:
    """The file is opened for each tensor, since pages that stay mapped count as memory in use."""
    with safe_open(shard, framework="numpy") as file:
        return file.get_tensor(key)


def _stored_tensors(source: str | PathLike[str] | Mapping[str, Any]) -> dict[str, _Stored]:
    if isinstance(source, Mapping):
        return {key: _in_memory(array) for key, array in source.items()}
    tensors = {}
    for shard in _shards(_located(source, _HUB_FILES)):
        try:
            with safe_open(shard, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    shape = tuple(file.get_slice(key).get_shape())
                    tensors[key] = _Stored(shape, functools.partial(_read_tensor, shard, key))
        except SafetensorError:
            raise ValueError(
                f"{shard} is damaged, or is not safetensors. Download it again, or convert it with `maxagent weights`."
            ) from None
    return tensors

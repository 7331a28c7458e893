"""Checkpoints on disk or on the Hugging Face Hub, read one tensor at a time."""

import functools
import glob
import json
import math
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

_SAFETENSORS_NAMES = ("model.safetensors", "model.safetensors.index.json")
# In the order in which transformers looks for them.
WEIGHT_FILE_NAMES = (*_SAFETENSORS_NAMES, "pytorch_model.bin", "pytorch_model.bin.index.json")
_SAFETENSORS_DTYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    **{
        name: f"{name[0].lower()}{int(name[1:]) // 8}"
        for name in "F16 F32 F64 C64 I8 I16 I32 I64 U8 U16 U32 U64".split()
    },
}


class _Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Any]
    dtype: Any = None  # Known only for one that is to be written.


def _in_memory(array: Any) -> _Stored:
    return array if isinstance(array, _Stored) else _Stored(tuple(np.shape(array)), lambda: array)


def _located(source: str | PathLike[str], *files: str, subfolder: str = "", **hub_options: Any) -> Path:
    """The path `source`, or else the folder with these files of the Hub's model of that name."""
    name = fspath(source)
    if Path(name).exists():
        return Path(name, subfolder)
    is_file_name = name.endswith((".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt"))
    if not isinstance(source, str) or is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(f"{name} does not exist. Give a safetensors file, its folder or a Hugging Face name.")
    patterns = [glob.escape(posixpath.join(subfolder, file)) for file in files]
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=patterns, **hub_options), subfolder)
    except Exception as error:
        cause = "pip install huggingface_hub" if isinstance(error, ImportError) else str(error).partition("\n")[0]
        raise FileNotFoundError(f"{name} is no folder here, and could not be had from Hugging Face: {cause}") from None


def _checkpoint_files(
    source: str | PathLike[str], names: Sequence[str], is_exact: bool = False, **where: Any
) -> tuple[list[Path], dict[str, Path]]:
    """The files to read, and the file that an index gives for each key.

    In a folder, the first of `names` wins. Lacking all, a lone safetensors checkpoint does, unless `is_exact`.
    """
    for name in names:
        if (place := _located(source, name, **where)).is_file() or (place / name).is_file():
            found = [place if place.is_file() else place / name]
            break
    else:
        if is_exact:
            raise FileNotFoundError(f"{source} has no {' and no '.join(names)}. Check the variant.")
        found = sorted(place.glob("*.safetensors.index.json")) or sorted(place.glob("*.safetensors"))
        are_shards = all("-of-" in file.name for file in found)
        if not found or (len(found) > 1 and not are_shards):
            raise ValueError(
                f"{source} holds {len(found)} safetensors checkpoints. Name one, or make one with `maxagent weights`."
            )
    if (index := found[0]).suffix != ".json":
        return found, {}
    try:
        weight_map = json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"]
        homes = {key: index.parent / shard for key, shard in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{index} is no index of shards. Give one with a weight_map.") from None
    _located(source, *set(weight_map.values()), **where)
    shards = sorted(set(homes.values()))
    if absent := [shard.name for shard in shards if not shard.is_file()]:
        raise FileNotFoundError(f"{index} names shards that are not beside it: {', '.join(absent)}. Download them.")
    return shards, homes


def _is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and start[4:8] == bytes(4)


def _safetensors_header(content: Any) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Each tensor's shape, dtype and offset, and the metadata. safetensors' own reader for NumPy has no float8."""
    start = 8 + int.from_bytes(bytes(content[:8]), "little")
    header = json.loads(bytes(content[8:start])) if _is_safetensors(bytes(content[:9])) else None
    if not isinstance(header, dict):
        raise ValueError("it is not safetensors")
    metadata, layouts = header.pop("__metadata__", None) or {}, {}
    for key, entry in header.items():
        dtype, (first, end) = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]]), entry["data_offsets"]
        if end - first != math.prod(entry["shape"]) * dtype.itemsize or start + end > len(content):
            raise ValueError(f"{key} is cut short")
        layouts[key] = {"shape": tuple(entry["shape"]), "dtype": dtype, "offset": start + first}
    return layouts, metadata


def _read_tensor(shard: Path, layout: dict[str, Any]) -> np.ndarray:
    count = math.prod(layout["shape"])
    return np.fromfile(shard, layout["dtype"], count, offset=layout["offset"]).reshape(layout["shape"])


def _safetensors_in(shard: Path) -> dict[str, _Stored]:
    try:
        layouts, _ = _safetensors_header(np.memmap(shard, mode="r"))
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{shard} is damaged, or is not safetensors. Download it again, or convert it with `maxagent weights`."
        ) from None
    return {
        key: _Stored(layout["shape"], functools.partial(_read_tensor, shard, layout)) for key, layout in layouts.items()
    }


def _stored_tensors(
    source: str | PathLike[str] | Mapping[str, Any],
    names: Sequence[str] = _SAFETENSORS_NAMES,
    tensors_in: Callable[[Path], dict[str, _Stored]] = _safetensors_in,
    **where: Any,
) -> dict[str, _Stored]:
    """The tensors of a checkpoint or a mapping by their keys, without reading any."""
    if isinstance(source, Mapping):
        return {key: _in_memory(array) for key, array in source.items()}
    shards, homes = _checkpoint_files(source, names, **where)
    return {
        key: tensor for shard in shards for key, tensor in tensors_in(shard).items() if homes.get(key, shard) == shard
    }

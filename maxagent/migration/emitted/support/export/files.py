"""Writing safetensors files one tensor at a time, and replacing a file in one step."""

import contextlib
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import numpy as np

from maxagent.migration.emitted.support.weights.stored import _SAFETENSORS_DTYPES, _Stored


@contextlib.contextmanager
def _replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. An earlier file stays whole until then."""
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(PermissionError):  # Some file systems and sandboxes let no mode be set.
            partial.chmod(mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _byte_count(tensor: _Stored) -> int:
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def _write_safetensors(tensors: Mapping[str, _Stored], file: BinaryIO) -> None:
    """Unlike safetensors' own writer, this needs only one tensor in memory at a time."""
    dtype_names = {np.dtype(dtype): name for name, dtype in _SAFETENSORS_DTYPES.items()}
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # So that every tensor is aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        if tensor.dtype not in dtype_names:
            raise ValueError(f"{key} is {tensor.dtype}, which safetensors cannot hold. Cast it first.")
        start, end = end, end + _byte_count(tensor)
        header[key] = {"dtype": dtype_names[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for key in keys:
        file.write(np.asarray(tensors[key].read(), tensors[key].dtype).ravel().view(np.uint8).data)


def _gather_for_the_first_host(tensors: Mapping[str, _Stored]) -> None:
    """What every other host does while the first writes: it takes part in gathering each tensor, in the same order."""
    with Path(os.devnull).open("wb") as nowhere:
        _write_safetensors(tensors, nowhere)

"""A written file as labelled arrays. A known format is read, since equal contents need not be equal bytes."""

import contextlib
import gzip
import importlib
import io
import pickle
import re
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.migration.protocol.labels import ResultLabel
from maxagent.migration.worker.shared.results import LabelledArrays

_GZIP, _NUMPY, _PICKLE, _PNG, _JPEG = b"\x1f\x8b\x08", b"\x93NUMPY", b"\x80", b"\x89PNG", b"\xff\xd8\xff"
_DECIMAL = re.compile(r"-?(?:\d+\.\d+(?:[eE][-+]?\d+)?|\b\d+[eE][-+]?\d+\b)")


def file_arrays(
    name: str, content: bytes, read_checkpoint: Callable[[Path], Any], labelled: Callable[[Any, str], LabelledArrays]
) -> LabelledArrays:
    """The arrays of the file that messages call `name`. `labelled` picks them out of what a loader gives."""
    with contextlib.suppress(Exception):  # It only begins as that format does.
        if content.startswith(_GZIP):
            return file_arrays(name, gzip.decompress(content), read_checkpoint, labelled)
        if arrays := labelled(_loaded(content, read_checkpoint), name):
            return arrays
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in content:
            text = content.decode()
            decimals = np.array(_DECIMAL.findall(text), np.float64)
            return labelled(_DECIMAL.sub("#", text), f"{name}, its text") | labelled(decimals, f"{name}, its numbers")
    return {ResultLabel(name, "bytes"): np.frombuffer(content, np.uint8)}


def _loaded(content: bytes, read_checkpoint: Callable[[Path], Any]) -> Any:
    """What the file holds, or an empty tuple if its format is not known."""
    stream = io.BytesIO(content)
    members = zipfile.ZipFile(stream).namelist() if content.startswith(b"PK\x03\x04") else []
    is_safetensors = content[8:9] == b"{" and int.from_bytes(content[:8], "little") < len(content)
    if is_safetensors or any(member.endswith("data.pkl") for member in members):
        with tempfile.NamedTemporaryFile(suffix=".safetensors" if is_safetensors else ".pt") as file:
            Path(file.name).write_bytes(content)
            return read_checkpoint(Path(file.name))
    if members:
        return dict(np.load(io.BytesIO(content), allow_pickle=False))
    if content.startswith(_NUMPY):
        return np.load(stream, allow_pickle=False)
    if content.startswith((_PNG, _JPEG)):
        return np.asarray(importlib.import_module("PIL.Image").open(stream))
    if content.startswith(_PICKLE) and content.endswith(pickle.STOP):
        return pickle.loads(content)  # The code that wrote it runs in this process anyway.
    return ()

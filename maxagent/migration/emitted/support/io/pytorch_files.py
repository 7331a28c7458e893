"""Writing a `state_dict` in PyTorch's own format, for the tools that expect it under a certain name."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_STORAGE_DTYPES = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Untyped": np.uint8,
    "Bool": np.bool_,
    "ComplexFloat": np.complex64,
    "ComplexDouble": np.complex128,
}


def _pickled(value: Any) -> bytes:
    """The instructions that put a plain value on the unpickler's stack."""
    return pickle.dumps(value, protocol=2)[2:-1]


def _pickled_global(module: str, name: str) -> bytes:
    """`pickle` itself would import PyTorch to write a reference to it."""
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickled_tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _pickled_tensor(array: np.ndarray, member: str) -> bytes:
    """The call that rebuilds a contiguous tensor from a member of the archive."""
    kind = next((name for name, dtype in _STORAGE_DTYPES.items() if dtype == array.dtype), None)
    if kind is None:
        raise TypeError(f"Cannot write {array.dtype} in PyTorch's format. Give the file the suffix .safetensors.")
    storage_class = _pickled_global("torch", f"{kind}Storage")
    storage = _pickled_tuple(_pickled("storage"), storage_class, *map(_pickled, (member, "cpu", array.size)))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    no_hooks = _pickled_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    layout = map(_pickled, (0, array.shape, strides, False))
    arguments = _pickled_tuple(storage + pickle.BINPERSID, *layout, no_hooks)
    return _pickled_global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _write_pytorch_archive(tensors: Mapping[str, Any], path: Path) -> None:
    """A zip archive with a member for each tensor's bytes, and a pickle of the dictionary that refers to them."""
    entries = []
    with zipfile.ZipFile(path, "w") as archive:
        for index, (key, tensor) in enumerate(tensors.items()):
            array = np.asarray(tensor[...], order="C")
            entries.append(_pickled(key) + _pickled_tensor(array, str(index)) + pickle.SETITEM)
            archive.writestr(f"archive/data/{index}", array.tobytes())
        start = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT
        archive.writestr("archive/data.pkl", start + b"".join(entries) + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")

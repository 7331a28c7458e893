"""Reading a checkpoint, PyTorch's or our own, into inert records. Nothing that the file names is imported or called."""

import io
import json
import pickle
import struct
import zipfile
from typing import Any, ClassVar, Self

import numpy as np

from maxagent.migration.emitted.support.io.pytorch_files import _STORAGE_DTYPES
from maxagent.migration.emitted.support.io.saving import _STRUCTURE_KEY
from maxagent.migration.emitted.support.weights.stored import _is_safetensors, _safetensors_header

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_MODULE_NAMES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}


class _Record:
    """An object as a file describes it. Each subclass stands for the class or function that the file calls `name`."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    items: list[Any]
    entries: list[tuple[Any, Any]]
    state: Any = None
    is_call = False

    def __new__(cls, *args: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.items, record.entries = args, [], []
        return record

    def __init__(self, *args: Any) -> None:
        self.is_call = True  # For a plain instance, pickle calls only __new__.

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


def _record_class(name: str) -> type[_Record]:
    module, _, attribute = name.partition(":")
    return type("_Named", (_Record,), {"name": f"{_OLD_MODULE_NAMES.get(module, module)}:{attribute}"})


class _Storage:
    """The bytes that some of PyTorch's tensors are views of."""

    def __init__(self, kind: type[_Record], count: int) -> None:
        self.dtype = np.dtype(_STORAGE_DTYPES[kind.name.partition(":")[2].removesuffix("Storage")])
        self.size = count * self.dtype.itemsize
        self.content: Any = None


class _RecordUnpickler(pickle.Unpickler):
    """An unpickler that gives a `_Record` for every object, and so imports and calls nothing."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type[_Record]:
        return _record_class(f"{module}:{name}")

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # The legacy format keeps a class's source beside it.
            return saved[1]
        _, kind, key, _, count, *view = saved
        if any(view):
            raise ValueError("it has views of storages, as before PyTorch 0.4")
        return self.storages.setdefault(key, _Storage(kind, count))


def _zip_records(file: Any, content: np.ndarray) -> Any:
    """The records of PyTorch's format since 1.6: a zip archive with a pickle, and a member for each storage."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "constants.pkl" in members:
            raise ValueError("it is a TorchScript program")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _RecordUnpickler(io.BytesIO(archive.read(members["data.pkl"])))
        records = unpickler.load()
        for key, storage in unpickler.storages.items():
            member = members[f"data/{key}"]
            if member.compress_type == zipfile.ZIP_STORED:
                # The data follows a header of 30 bytes, which ends with the sizes of two more fields.
                field_sizes = struct.unpack_from("<HH", content.data, member.header_offset + 26)
                start = member.header_offset + 30 + sum(field_sizes)
                storage.content = content[start : start + member.file_size]
            else:
                storage.content = archive.read(member)
    return records


def _legacy_records(file: Any, content: np.ndarray) -> Any:
    """The records of PyTorch's format before 1.6, or else of a plain pickle."""
    first = _RecordUnpickler(file).load()
    if first != _LEGACY_MAGIC:
        return first
    for _ in ("protocol", "platform"):
        _RecordUnpickler(file).load()
    unpickler = _RecordUnpickler(file)
    records, keys = unpickler.load(), _RecordUnpickler(file).load()
    position = file.tell()
    for storage in (unpickler.storages[key] for key in keys):
        start = position + 8  # After its length.
        position = start + storage.size
        storage.content = content[start:position]
    if position > len(content):
        raise ValueError("it is cut short")
    return records


def _safetensors_records(content: np.ndarray) -> Any:
    """The records of what `save` wrote, or a dictionary of the tensors of any other safetensors file."""
    layouts, metadata = _safetensors_header(content)
    tensors = {key: np.ndarray(buffer=content, **layout) for key, layout in layouts.items()}
    numbered: dict[int, _Record] = {}

    def decoded(node: Any) -> Any:
        match node:
            case list():
                return [decoded(item) for item in node]
            case {"tuple": items}:
                return tuple(decoded(items))
            case {"dict": entries}:
                return dict(decoded(entries))
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"global": name}:
                return _record_class(name)
            case {"same": number}:
                return numbered[number]
            case {"new": name} | {"call": name}:
                record = numbered[node.get("number")] = _record_class(name)(*decoded(node["args"]))
                record.is_call, record.state = "call" in node, decoded(node.get("state"))
                record.items, record.entries = decoded(node.get("items", [])), decoded(node.get("entries", []))
                return record
            case dict():
                ((kind, tensor),) = node.items()
                return _record_class(f"safetensors:{kind}")(tensors[tensor] if type(tensor) is str else decoded(tensor))
        return node

    if _STRUCTURE_KEY in metadata:
        return decoded(json.loads(metadata[_STRUCTURE_KEY]))
    return {key: decoded({"array": key}) for key in tensors}


def _read_records(file: Any, content: np.ndarray) -> Any:
    """The records of a checkpoint in any format. `content` is all of `file`, and arrays are views of it."""
    start = bytes(content[:9])
    if _is_safetensors(start):
        return _safetensors_records(content)
    return _zip_records(file, content) if start.startswith(b"PK") else _legacy_records(file, content)

"""The line of a source that holds what it imports. It is JSON that is also a Python literal, and has no effect."""

import ast
import base64
import binascii
import importlib.metadata
import re
import zlib
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import BaseModel, StringConstraints, ValidationError

from maxagent.kernels.knobs import read_knobs
from maxagent.source_files import MAX_SOURCE_BYTES

IMPORTED_FOLDER = "imported"  # Where the files are written again: in a child's scratch folder, and in an export.

_MOST_CHARACTERS_TO_READ = 100_000
_HEADING = "\n# What this file imports, as it was when maxagent read it.\n"
_RECORD = re.compile(f"(?:{re.escape(_HEADING)})?^__imports__ = (?P<json>{{.*}})\n?", re.MULTILINE)

MODULE_PATH = r"^(\w+/)*\w+\.py$"  # It cannot lead out of a folder.
ModulePath = Annotated[str, StringConstraints(pattern=MODULE_PATH)]


class DamagedRecord(ValueError):
    """A source's record cannot be read."""

    def __init__(self) -> None:
        super().__init__(
            "its `__imports__` line is damaged. Remove that line, and put the files that it names beside it"
        )


class Place(NamedTuple):
    """Where a literal is written in an imported file. Columns count UTF-8 bytes, as Python's do."""

    file: str
    line: int
    start: int
    end: int

    @classmethod
    def of(cls, file: str, node: ast.expr) -> "Place":
        """The place of an expression that lies on one line."""
        return cls(file, node.lineno, node.col_offset, node.end_col_offset or 0)


class Imports(BaseModel):
    """What a source imports, beyond JAX and Python's own library."""

    package: str = ""  # The package that the source itself lies in.
    installed: dict[str, str] = {}  # The version of each distribution.
    places: dict[str, Place] = {}  # The literals in the files that the source's knobs of these names stand for.
    files: dict[ModulePath, str] = {}  # The user's own modules, packed, since each candidate is stored with them.
    folder: Annotated[str, StringConstraints(pattern=r"^\w*$")] = ""  # In an export, it has the files instead.

    @property
    def top_names(self) -> set[str]:
        """The names under which the files' packages and top-level modules are imported."""
        return {top_name(path) for path in self.files}

    def texts(self) -> dict[str, str]:
        """The text of each file, as it was read."""
        return {path: _unpacked(packed) for path, packed in self.files.items()}

    def changed_installation(self) -> str | None:
        """What is amiss, if a distribution has another version here. One that is absent may not be needed."""
        for name, version in self.installed.items():
            present = next(iter(importlib.metadata.distributions(name=name)), None)
            if present and present.version != version:
                return (
                    f"it was read beside {name} {version}, and {present.version} is installed. "
                    f"Install {name}=={version}, or start again from your own file"
                )
        return None


def top_name(path: str) -> str:
    return path.removesuffix(".py").partition("/")[0]


def module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def packed(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _unpacked(content: str) -> str:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(content), 4 * MAX_SOURCE_BYTES).decode()
    except (binascii.Error, zlib.error, ValueError):
        raise DamagedRecord from None


def imports_of(source: str) -> Imports:
    """A source's record, which is empty if it has none. Raises `DamagedRecord`."""
    found = _RECORD.search(source)
    try:
        return Imports.model_validate_json(found["json"]) if found else Imports()
    except ValidationError:
        raise DamagedRecord from None


def has_record(source: str) -> bool:
    return _RECORD.search(source) is not None


def without_record(source: str) -> str:
    """A source as its author wrote it."""
    return _RECORD.sub("", source)


def with_record(source: str, imports: Imports) -> str:
    """A source with this record. If it imports nothing, it stays as its author wrote it."""
    text = without_record(source)
    if imports == Imports():
        return text
    line_end = "" if text.endswith("\n") else "\n"
    return f"{text}{line_end}{_HEADING}__imports__ = {imports.model_dump_json(exclude_defaults=True)}\n"


def imported_files(source: str) -> dict[str, str]:
    """The text of each file that a source imports, with the source's knobs written into their places."""
    imports = imports_of(source)
    texts = imports.texts()
    values = {knob.name: knob.value for knob in read_knobs(source)} if imports.places else {}
    replacements = {place: repr(values[name]) for name, place in imports.places.items() if name in values}
    try:
        return texts | with_replacements(texts, replacements)
    except (LookupError, UnicodeError):
        raise DamagedRecord from None


def first_files(source: str, most_characters: int) -> dict[str, str]:
    """As many of the files that a source imports as there is room to show."""
    shown: dict[str, str] = {}
    for path, text in imported_files(source).items():
        if text.strip() and sum(map(len, shown.values())) + len(text) <= most_characters:
            shown[path] = text
    return shown


def for_reading(source: str) -> str:
    """A source with the files that it imports in the place of its record, for a person who reviews it."""
    try:
        shown, paths = first_files(source, _MOST_CHARACTERS_TO_READ), imported_files(source)
    except (SyntaxError, ValueError):
        return source
    hidden = "# It is too long to show. `maxagent export` writes it.\n"
    files = [f"\n# It imports {path}:\n{shown.get(path, hidden)}" for path, text in paths.items() if text.strip()]
    return "".join([without_record(source), *files])


def with_replacements(texts: Mapping[str, str], replacements: Mapping[Place, str]) -> dict[str, str]:
    """The new text of each file in which a place gets other code."""
    changed: dict[str, str] = {}
    for place in sorted(replacements, reverse=True):  # An edit then moves none that is still to come.
        lines = changed.get(place.file, texts[place.file]).split("\n")
        line = lines[place.line - 1].encode()
        lines[place.line - 1] = line[: place.start].decode() + replacements[place] + line[place.end :].decode()
        changed[place.file] = "\n".join(lines)
    return changed

"""The examples that a child finds, as code. Each is written to a file at once, since the child may not live long."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_FOUND_FILE = "found.jsonl"


@dataclass(frozen=True)
class FoundExample:
    """One example, and the project's file that defines its model."""

    file: str
    code: str  # What `examples()` is to yield: a model, its arguments and its keywords.


def write_found(folder: Path, example: FoundExample) -> None:
    """Add the example to those in `folder`."""
    with (folder / _FOUND_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(dataclasses.asdict(example)) + "\n")


def read_found(folder: Path) -> list[FoundExample]:
    """The examples in `folder`, in the order in which they were found."""
    file = folder / _FOUND_FILE
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return [FoundExample(**json.loads(line)) for line in lines]


def module_name(path: str, package: str | None) -> str:
    """The name under which the project's file at `path` is imported."""
    parts = [part for part in PurePosixPath(path).with_suffix("").parts if part != "__init__"]
    return ".".join([package, *parts] if package else parts)


def code_for_global(path: str, package: str | None, name: str) -> str:
    """Code for the global `name` of the file at `path`. It calls `load`, as a module's name may be no identifier."""
    return f"load({json.dumps(module_name(path, package), ensure_ascii=False)}).{name}"

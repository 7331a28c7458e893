"""The examples that a child finds, as code. Each is written to a file at once, since the child may not live long."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FOUND_FILE = "found.jsonl"
_OBSTACLES_FILE = "obstacles.jsonl"

Obstacles = dict[
    tuple[str, str | None], str
]  # Why no example was found, by file and class. None is any of its classes.


@dataclass(frozen=True)
class FoundExample:
    """One example, and the project's file that defines its model or function."""

    file: str
    code: str  # What `examples()` is to yield: a model or a function, its arguments and its keywords.
    is_function: bool = False


def write_found(folder: Path, example: FoundExample) -> None:
    """Add the example to those in `folder`."""
    with (folder / _FOUND_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(dataclasses.asdict(example)) + "\n")


def read_found(folder: Path) -> list[FoundExample]:
    """The examples in `folder`, as they were found. Models come first, since other commands take the first example."""
    found = [FoundExample(**fields) for fields in _read_lines(folder / _FOUND_FILE)]
    return sorted(found, key=lambda example: example.is_function)


def write_obstacle(folder: Path, file: str, cls: str | None, reason: str) -> None:
    """Add to the obstacles in `folder`."""
    with (folder / _OBSTACLES_FILE).open("a", encoding="utf-8") as stream:
        stream.write(json.dumps([file, cls, reason]) + "\n")


def read_obstacles(folder: Path) -> Obstacles:
    return {(file, cls): reason for file, cls, reason in _read_lines(folder / _OBSTACLES_FILE)}


def _read_lines(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()] if file.exists() else []


def code_for_global(module: str, name: str) -> str:
    """Code for a module's global `name`. It calls `load`, as a module's name may be no identifier."""
    return f"load({json.dumps(module, ensure_ascii=False)}).{name}"

"""How an examples file refers to the project's code. Modules are loaded by name, which need not be an identifier."""

import json
from pathlib import Path, PurePosixPath

FOUND_FILE = "found.jsonl"


def module_name(path: str, package: str | None) -> str:
    parts = [part for part in PurePosixPath(path).with_suffix("").parts if part != "__init__"]
    return ".".join([package, *parts] if package else parts)


def reference(path: str, package: str | None, name: str) -> str:
    return f"load({json.dumps(module_name(path, package), ensure_ascii=False)}).{name}"


def write_found(folder: Path, path: str, example: str) -> None:
    """At once, since the process may not live to the end."""
    with (folder / FOUND_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"file": path, "example": example}) + "\n")

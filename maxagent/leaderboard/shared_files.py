"""Writing a report or a spreadsheet, without harm to any other file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from maxagent.atomic_files import replacing
from maxagent.errors import InputError
from maxagent.leaderboard.spreadsheet import as_csv, encode_csv

_START_BYTES = 1000
_REPORT_MARK = b'<meta name="generator" content="maxagent">'


def write_shared_files(files: Mapping[Path, bytes], *, force: bool) -> None:
    """Write all of `files`, or none if one is refused. Without `force`, each replaces only an output of its kind."""
    try:
        for file, content in files.items():
            _require_replaceable(file, content, force)
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as partial:
                partial.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {file} ({error.strerror}). Choose another file.") from None


def _require_replaceable(file: Path, content: bytes, force: bool) -> None:
    if file.is_symlink():
        raise InputError(f"{file} is a link, and nothing is written through one. Remove it, or choose another file.")
    if not file.exists():
        return
    if not file.is_file():
        raise InputError(f"{file} is not a plain file. Choose another name.")
    if force:
        return
    with file.open("rb") as stream:
        is_earlier_output = _kind_of(stream.read(_START_BYTES)) == _kind_of(content[:_START_BYTES])
    if not is_earlier_output or not os.access(file, os.W_OK):
        problem = "is read-only" if is_earlier_output else "exists, and is not an earlier output of this option"
        raise InputError(f"{file} {problem}. Choose another file, or pass --force.")


def _kind_of(start: bytes) -> Literal["spreadsheet", "report"] | None:
    """Which of our outputs a file is, if any, by its first bytes."""
    if start.startswith(encode_csv(as_csv([]))):
        return "spreadsheet"
    return "report" if start.startswith(b"<!doctype html>") and _REPORT_MARK in start else None

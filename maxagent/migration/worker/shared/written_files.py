"""The files that a function reads and writes in the child's own folder, under names that both sides agree on."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.migration.protocol.cases import EXAMPLES_FILE, GIVEN_FOLDER, RESULTS_FOLDER

_Stamp = tuple[int, int, int]  # A file's inode, size and time of change.


class CallFiles:
    """Watches the working folder. `paths` are the function's arguments that may name a file, by their parameters.

    An absolute path differs between the sides, so a file at or under one is named by that parameter, as in `<out>/a`.
    """

    def __init__(self, paths: Mapping[str, Any]) -> None:
        self._folder, self._paths = Path.cwd(), [Path(path).absolute() for path in paths.values()]
        absolute = [
            (f"<{name}>", str(Path(path))) for name, path in paths.items() if self._folder in Path(path).parents
        ]
        self._prefixes = dict(sorted(absolute, key=lambda pair: -len(pair[1])))
        self._given: dict[Path, bytes] = {}

    def given(self) -> dict[str, np.ndarray]:
        """The files that the arguments name, for `lay_out`. From now on, each call finds them as they are."""
        named = [file for file in _stamps(self._folder) if any(map(file.is_relative_to, self._paths))]
        self._given = {file: file.read_bytes() for file in named}
        return {self._name_of(file): np.frombuffer(content, np.uint8) for file, content in self._given.items()}

    def lay_out(self, given: Mapping[str, np.ndarray]) -> None:
        """Write the files that the other side was `given`, since the examples may fill theirs with random numbers."""
        for name, content in given.items():
            marker = next((marker for marker in self._prefixes if name.startswith(marker)), None)
            file = Path(self._prefixes[marker] + name.removeprefix(marker)) if marker else self._folder / name
            self._given[file] = content.tobytes()
            _write(file, self._given[file])

    @contextlib.contextmanager
    def watching(self) -> Iterator[dict[str, bytes]]:
        """Gives the content of each file that is written inside, by its name, and then undoes the writing."""
        written: dict[str, bytes] = {}
        before, folders = _stamps(self._folder), set(_folders(self._folder))
        try:
            yield written
        finally:
            os.chdir(self._folder)
            after = _stamps(self._folder)
            # The clock is too coarse to show a write to a file that was only just laid out.
            for file in sorted(file for file in after if after[file] != before.get(file) or file in self._given):
                if (content := file.read_bytes()) != self._given.get(file):
                    written[self._name_of(file)] = content
                if file not in before:
                    file.unlink()
            for folder in sorted(set(_folders(self._folder)) - folders, reverse=True):
                with contextlib.suppress(OSError):  # It holds hidden files.
                    folder.rmdir()
            for file, content in self._given.items():
                if file not in after or self._name_of(file) in written:
                    _write(file, content)

    def with_names(self, output: Any) -> Any:
        """What a function returned, with a file's name in the place of its path."""
        is_path = isinstance(output, os.PathLike) or (isinstance(output, str) and output.startswith("/"))
        return self._name_of(Path(output).absolute()) if is_path else output

    def _name_of(self, file: Path) -> str:
        for marker, prefix in self._prefixes.items():
            if str(file).startswith(prefix):
                return marker + str(file).removeprefix(prefix)
        return str(file.relative_to(self._folder) if file.is_relative_to(self._folder) else file)


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, but for the child's own records and for hidden ones, such as caches."""
    for parent, folders, files in os.walk(folder):
        passed_over = (GIVEN_FOLDER, RESULTS_FOLDER) if parent == str(folder) else ("__pycache__",)
        folders[:] = [name for name in folders if name not in passed_over and not name.startswith(".")]
        yield Path(parent), [name for name in files if not name.startswith(".") and name != EXAMPLES_FILE]


def _folders(folder: Path) -> Iterator[Path]:
    return (parent for parent, _ in _walk(folder))


def _stamps(folder: Path) -> dict[Path, _Stamp]:
    files = (parent / name for parent, names in _walk(folder) for name in names)
    statuses = {file: file.stat() for file in files if file.is_file()}
    return {file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()}


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)

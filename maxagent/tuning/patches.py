"""Writing a patch that `git apply` and `patch -p1` take, for files in any encoding and with any line ends."""

import contextlib
import io
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.source_files import encode_source, read_source, unified_diff


@dataclass(frozen=True)
class FileEdit:
    """Two texts of the file at `path`, which have the same number of lines."""

    path: Path
    old: str
    new: str

    @property
    def is_current(self) -> bool:
        """Whether the file still has the old text."""
        with contextlib.suppress(InputError):
            return read_source(self.path) == self.old
        return False


def patch_for(edits: Iterable[FileEdit], root: Path) -> str:
    """The patch, to be applied in `root`. Bytes that are not UTF-8 are in it as by `surrogateescape`."""
    parts = []
    for edit in edits:
        name = edit.path.relative_to(root).as_posix()
        name += "\t" if " " in name else ""  # It tells both tools where such a name ends.
        old, new = (content.decode(errors="surrogateescape") for content in _contents(edit))
        parts.append(unified_diff(old, new, f"a/{name}", f"b/{name}"))
    return "".join(parts)


def _contents(edit: FileEdit) -> tuple[bytes, bytes]:
    """The file's bytes, and the same with the changed lines replaced. Their marks and ends stay."""
    content = edit.path.read_bytes() if edit.is_current else encode_source(edit.old)
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0].removesuffix("-sig")
    lines = content.splitlines(keepends=True)
    for number, (old, new) in enumerate(zip(edit.old.split("\n"), edit.new.split("\n"), strict=True)):
        if old != new:
            lines[number] = lines[number].replace(old.encode(encoding), new.encode(encoding))
    return content, b"".join(lines)

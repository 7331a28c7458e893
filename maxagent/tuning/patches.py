"""Writing a patch that `git apply` and `patch -p1` take, for files in any encoding and with any line ends."""

import contextlib
import difflib
import io
import tokenize
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.source_files import encode_source, read_source, unified_diff


@dataclass(frozen=True)
class FileEdit:
    """Two texts of the file at `path`, whose patch is applied in `root`."""

    root: Path
    path: Path
    old: str
    new: str

    @property
    def is_current(self) -> bool:
        """Whether the file still has the old text."""
        with contextlib.suppress(InputError):
            return read_source(self.path) == self.old
        return False


def patch_for(edit: FileEdit) -> str:
    """Bytes that are not UTF-8 are in the patch as by `surrogateescape`."""
    name = edit.path.relative_to(edit.root).as_posix()
    name += "\t" if " " in name else ""  # It tells both tools where such a name ends.
    old, new = (content.decode(errors="surrogateescape") for content in _contents(edit))
    return unified_diff(old, new, f"a/{name}", f"b/{name}")


def _contents(edit: FileEdit) -> tuple[bytes, bytes]:
    """The file's bytes, and the same with the edit. Other lines stay as they are, and new ones end like the first."""
    content = edit.path.read_bytes() if edit.is_current else encode_source(edit.old)
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0].removesuffix("-sig")
    lines = content.splitlines(keepends=True)
    line_end = lines[0].removeprefix(lines[0].rstrip(b"\r\n")).decode()
    old, new = (io.StringIO(text).readlines() for text in (edit.old, edit.new))
    edited = []
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        written = (line.replace("\n", line_end).encode(encoding, "backslashreplace") for line in new[new_start:new_end])
        edited += lines[start:end] if kind == "equal" else list(written)
    return content, b"".join(edited)

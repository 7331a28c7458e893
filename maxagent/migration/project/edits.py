"""The user's edits to migrated files, and merging them into a new migration."""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from maxagent.atomic_files import STATE_FOLDER, write_files
from maxagent.errors import InputError
from maxagent.migration.project.origin import some_of

# A copy of each file as it was written, under its digest. Git stores it only once with the file itself.
BASES_FOLDER = f"{STATE_FOLDER}/written"

_SIDES = ("your edit", "the earlier migration", "the new migration")
_FIRST_MARKER = f"<<<<<<< {_SIDES[0]}".encode()  # Also of a conflict that an earlier merge left.
_MOST_CONFLICTS = 127  # `git merge-file` exits with their number, up to this, and with more for an error.


@dataclass(frozen=True)
class Edit:
    """A file as a migration wrote it, and as the user has it now."""

    base: bytes
    edited: bytes


@dataclass(frozen=True)
class Merge:
    """The content of each edited file after a merge. Those among `conflicts` hold both sides, between Git's markers."""

    files: dict[str, bytes]
    conflicts: list[str]

    def notes(self) -> list[str]:
        """What the report says about it."""
        kept = [path for path in self.files if path not in self.conflicts]
        notes = [f"Your edits to {some_of(kept)} were kept."] if kept else []
        if self.conflicts:
            notes.append(
                f"Your edits to {some_of(self.conflicts)} conflict with the new migration. Both sides are there, "
                "between <<<<<<< and >>>>>>>. Choose what to keep, and migrate again."
            )
        return notes


@dataclass(frozen=True)
class Edits:
    """What the user has `changed` in `OUT`, and the Python files of their own that those `import`."""

    changed: dict[str, Edit] = field(default_factory=dict)
    imported: dict[str, bytes] = field(default_factory=dict)

    @property
    def support_names(self) -> set[str]:
        """The names of the support library that the user's code may need."""
        edited = (edit.edited for path, edit in self.changed.items() if path.endswith(".py"))
        return support_names_in([*edited, *self.imported.values()])

    def merge(self, new_files: Mapping[str, bytes]) -> Merge:
        """Merge the edits into those of the files that they were made to."""
        files, conflicts = {}, []
        for path in sorted(self.changed.keys() & new_files.keys()):
            files[path], is_clean = _merged(path, self.changed[path], new_files[path])
            if not is_clean:
                conflicts.append(path)
        return Merge(files, conflicts)


def support_names_in(sources: Iterable[bytes]) -> set[str]:
    return {name.decode() for source in sources for name in re.findall(rb"support\.(\w+)", source)}


def is_text(content: bytes) -> bool:
    """Whether it can be merged by lines."""
    return b"\0" not in content


def _merged(path: str, edit: Edit, new: bytes) -> tuple[bytes, bool]:
    """The merged content, and whether it is free of conflicts."""
    if new in (edit.base, edit.edited):
        return edit.edited, _FIRST_MARKER not in edit.edited
    # An editor or a checkout may have changed every line's end, and all lines would then conflict.
    line_end = b"\r\n" if b"\r\n" in edit.edited else b"\n"
    sides = (content.replace(b"\r\n", b"\n") for content in (edit.edited, edit.base, new))
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), dict(zip(_SIDES, sides, strict=True)))
        try:
            merged = subprocess.run(["git", "merge-file", "-p", *_SIDES], cwd=folder, capture_output=True, check=False)
        except FileNotFoundError:
            raise InputError(f"Merging your edits to {path} needs git. Install it, and migrate again.") from None
    if not 0 <= merged.returncode <= _MOST_CONFLICTS:
        raise InputError(f"Your edits to {path} cannot be merged, as it is no longer text. Move it, and migrate again.")
    return merged.stdout.replace(b"\n", line_end), _FIRST_MARKER not in merged.stdout

"""`maxagent export` as a function: writing the folder."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.atomic_files import NewFile, held_still, require_writable, update_folder
from maxagent.errors import InputError
from maxagent.export.contents import CALL_FILE, FILES, PATCH_FILE, contents_of
from maxagent.export.imported import unpacked_earlier
from maxagent.export.selection import select
from maxagent.runs import DEFAULT_FOLDER, Candidate, Store
from maxagent.source_files import encode_source


@dataclass(frozen=True)
class ExportResult:
    """The `files` that were written to `out`, and in `notes` what the kernel's user should know.

    `candidate` is the kernel in `evolved.py`. An export for several shapes may have more.
    """

    out: Path
    candidate: Candidate
    files: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "out": str(self.out), "candidate": self.candidate.to_json()}


def export(name: str, out: str | Path, *, force: bool = False, runs: str | Path = DEFAULT_FOLDER) -> ExportResult:
    """Write a kernel to the folder `out`, with its gradient, test, benchmark and provenance.

    `name` is a candidate, or a run for its winner. A kernel that is wrong or was rejected is refused. A run with
    several shapes gives one function for them all.
    """
    out = Path(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give -o a folder.")
    with _errors_explained(out), held_still(out):
        _require_room(out, FILES, force)  # Making the contents takes seconds, so this is asked before and after.
    with Store(runs, create=False) as store:
        selection = select(store, name)
        contents = contents_of(store, selection)

    def changes() -> dict[str, NewFile | None]:
        _require_room(out, dict.fromkeys([*FILES, *contents.files]), force)
        written = {file: NewFile(_encoded(file, text)) for file, text in contents.files.items()}
        return dict.fromkeys(_left_over(out)) | written

    with _errors_explained(out):
        update_folder(out, changes)
    return ExportResult(out, selection.kernels[0].candidate, list(contents.files), contents.notes)


def _require_room(out: Path, files: Collection[str], force: bool) -> None:
    require_writable(out.resolve(), files)
    taken = [file for file in files if os.path.lexists(out / file)]
    if taken and not force:
        raise InputError(f"{out} already has {', '.join(taken)}. Choose another folder, or pass --force.")


def _left_over(out: Path) -> list[str]:
    """The files that an earlier export in this folder had, and that would be taken for the new one's."""
    if not (out / "evolved.py").exists():
        return []
    kernels = [file.name for file in out.glob("evolved_*.py") if file.stem.removeprefix("evolved_").isdigit()]
    return [PATCH_FILE, CALL_FILE, *kernels, *unpacked_earlier(out)]


def _encoded(file: str, text: str) -> bytes:
    return encode_source(text) if file.endswith(".py") else text.encode(errors="surrogateescape")


@contextlib.contextmanager
def _errors_explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {out} ({error.strerror}). Choose another folder.") from None

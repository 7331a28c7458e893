"""`maxagent export` as a function: choosing the kernel, and writing its folder."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.atomic_files import NewFile, held_still, require_writable, update_folder
from maxagent.errors import InputError
from maxagent.export.contents import FILES, contents_of
from maxagent.runs import DEFAULT_FOLDER, Candidate, Store
from maxagent.source_files import encode_source


@dataclass(frozen=True)
class ExportResult:
    """The `files` that were written to `out`, and in `notes` what the kernel's user should know."""

    out: Path
    candidate: Candidate
    files: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "out": str(self.out), "candidate": self.candidate.to_json()}


def export(name: str, out: str | Path, *, force: bool = False, runs: str | Path = DEFAULT_FOLDER) -> ExportResult:
    """Write a kernel to the folder `out`, with its gradient, test, benchmark and provenance.

    `name` is a candidate, or a run for its winner. A kernel that is wrong or was rejected is refused.
    """
    out = Path(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give -o a folder.")
    with _errors_explained(out), held_still(out):
        _require_room(out, force)  # Making the contents takes seconds, so this is asked before it and again after.
    with Store(runs, create=False) as store:
        candidate = _chosen(store, name)
        contents = contents_of(store, candidate)

    def changes() -> dict[str, NewFile]:
        _require_room(out, force)
        return {file: NewFile(_encoded(file, text)) for file, text in contents.files.items()}

    with _errors_explained(out):
        update_folder(out, changes)
    return ExportResult(out, candidate, list(contents.files), contents.notes)


def _require_room(out: Path, force: bool) -> None:
    require_writable(out.resolve(), FILES)
    taken = [file for file in FILES if os.path.lexists(out / file)]
    if taken and not force:
        raise InputError(f"{out} already has {', '.join(taken)}. Choose another folder, or pass --force.")


def _encoded(file: str, text: str) -> bytes:
    return encode_source(text) if file.endswith(".py") else text.encode()


@contextlib.contextmanager
def _errors_explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {out} ({error.strerror}). Choose another folder.") from None


def _chosen(store: Store, name: str) -> Candidate:
    """The candidate that is named, or the winner of the run that is named."""
    found = store.run_or_candidate(name)
    if isinstance(found, Candidate):
        return _unless_barred(store, found)
    run = store.kernel_run(found.id)
    if (winner := store.standings.winner(run.id)) is None:
        raise InputError(f"The run {run.id} has no correct kernel that was not rejected. See `maxagent leaderboard`.")
    return store.candidate(winner.id)


def _unless_barred(store: Store, candidate: Candidate) -> Candidate:
    standing = store.standings.get(candidate.id)
    if rejected := standing.rejected_as:
        copy = "" if rejected == candidate.id else f" as {rejected}, which has the same source"
        raise InputError(
            f"{candidate.id} was rejected{copy}. To export it, run `maxagent review {candidate.id} --approve`."
        )
    if not standing.may_win:
        verdict = f"{standing.verdict} on the device" if standing.device_verdict else standing.verdict
        raise InputError(f"{candidate.id} is {verdict}, so it is not exported. Name its run, for the winner.")
    return candidate

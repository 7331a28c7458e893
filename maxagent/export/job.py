"""`maxagent export` as a function: choosing the kernel, and writing its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.export.contents import FILES, contents
from maxagent.runs import DEFAULT_FOLDER, Candidate, Store


@dataclass(frozen=True)
class ExportResult:
    out: Path
    candidate: Candidate
    files: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "out": str(self.out), "candidate": self.candidate.to_json()}


def export(name: str, out: str | Path, *, force: bool = False, runs: str | Path = DEFAULT_FOLDER) -> ExportResult:
    """`name` is a candidate, or a run for its winner. A kernel that is wrong or was rejected is refused."""
    out = Path(out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give -o a folder.")
    if not force and (taken := [one for one in FILES if (out / one).exists()]):
        raise InputError(f"{out} already has {', '.join(taken)}. Choose another folder, or pass --force.")
    with Store(runs, create=False) as store:
        candidate = _chosen(store, name)
        files, notes = contents(store, store.run(candidate.run, ("evolve", "check")), candidate)
    try:
        out.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (out / file).write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"Cannot write to {out} ({error.strerror}). Choose another folder.") from None
    return ExportResult(out, candidate, list(files), notes)


def _chosen(store: Store, name: str) -> Candidate:
    if not any(run.id.startswith(name) for run in store.newest_first()):
        return _unless_barred(store, store.candidate(name))
    run = store.run(name, ("evolve", "check"))
    if (winner := store.standings.winner(run.id)) is None:
        raise InputError(f"The run {run.id} has no correct kernel that was not rejected. See `maxagent leaderboard`.")
    return store.candidate(winner.id)


def _unless_barred(store: Store, candidate: Candidate) -> Candidate:
    standing = store.standings.one(candidate.id)
    if standing.decision == "rejected":
        raise InputError(f"{candidate.id} was rejected. To export it, run `maxagent review {candidate.id} --approve`.")
    if not standing.may_win:
        verdict = f"{standing.device_verdict} on the device" if candidate.is_correct else standing.verdict
        raise InputError(f"{candidate.id} is {verdict}, so it is not exported. Name its run, for the winner.")
    return candidate

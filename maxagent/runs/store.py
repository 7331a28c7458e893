"""Reading and writing runs. Every write is committed before its method returns."""

import contextlib
import dataclasses
import fcntl
import json
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Self

import sqlite_utils

from maxagent.errors import InputError
from maxagent.runs import schema
from maxagent.runs.calls import CallLog
from maxagent.runs.records import Candidate, Run, RunKind
from maxagent.runs.standings import Standings
from maxagent.source_files import encode_source, unified_diff

DEFAULT_FOLDER = "runs"
DATABASE_FILE = "maxagent.db"
_PAGE = 100


class Store:
    """The database in `folder`, with a copy of each candidate's source beside it as `RUN/CANDIDATE.py`."""

    def __init__(self, folder: str | Path, *, create: bool = True) -> None:
        self.folder = Path(folder).resolve()
        path = self.folder / DATABASE_FILE
        if not create and not path.exists():
            raise InputError(f"There are no runs in {folder}. Start one with `maxagent evolve`, or pass --runs DIR.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite_utils.Database(sqlite3.connect(path, timeout=60))
            schema.upgrade(self._database)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot open the run store {path}: {error}. Choose another folder with --runs.") from None
        self.calls, self.standings = CallLog(self._database), Standings(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._database.close()

    def revision(self) -> str:
        """It changes with every write, and when a search starts or stops."""
        unfinished = self._database.execute("SELECT id FROM runs WHERE result IS NULL AND kind = 'evolve'").fetchall()
        file = (self.folder / DATABASE_FILE).stat()
        return f"{file.st_mtime_ns}-{file.st_size}-{sum(self.is_claimed(run) for (run,) in unfinished)}"

    def add_run(
        self,
        kind: RunKind,
        subject: str,
        target: str | None,
        settings: dict[str, Any],
        result: dict[str, Any] | None = None,
    ) -> Run:
        now = datetime.now(UTC)
        run = Run(
            f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}", kind, now.isoformat(), subject, target, settings, result
        )
        self._database.table("runs").insert(vars(run))
        return run

    def update_settings(self, run: Run, settings: dict[str, Any]) -> Run:
        self._database.table("runs").update(run.id, {"settings": settings})
        return dataclasses.replace(run, settings=settings)

    def reopen(self, run: Run, settings: dict[str, Any]) -> Run:
        """Forget that it had ended."""
        self._database.table("runs").update(run.id, {"settings": settings, "result": None})
        return dataclasses.replace(run, settings=settings, result=None)

    def set_result(self, run: Run, result: dict[str, Any]) -> None:
        self._database.table("runs").update(run.id, {"result": result})

    def newest_first(self, kind: RunKind | None = None) -> Iterator[Run]:
        return map(
            _run, list(self._database.table("runs").rows_where("kind = coalesce(?, kind)", [kind], "rowid desc"))
        )

    def runs_of_job(self, run: Run) -> list[Run]:
        """Those that were started together with it, in their order."""
        where = "json_extract(settings, '$.job') = ?"
        rows = self._database.table("runs").rows_where(where, [run.settings.get("job")], order_by="rowid")
        return [_run(row) for row in rows] or [run]

    @contextlib.contextmanager
    def claimed(self, run: Run, job: str = "") -> Iterator[None]:
        """Two searches in one run would repeat each other. The claim ends with its process, however that ends."""
        (self.folder / run.id).mkdir(exist_ok=True)
        with (self.folder / run.id / f"{job}.lock").open("w") as file:
            # `is_claimed` holds the lock for an instant.
            if not any(_takes_lock(file) for _ in range(4)):
                raise InputError(f"Another process is working on the run {run.id}. Stop it, or wait for it.")
            for candidate in self.each_candidate(run):
                write_source_file(candidate)
            yield

    def is_claimed(self, run: str) -> bool:
        try:
            with (self.folder / run / ".lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def run(self, name: str | None, kinds: tuple[RunKind, ...]) -> Run:
        """The run whose id starts with `name`; without one, the latest of the first kind in `kinds` that has any."""
        if name:
            row = self._by_prefix("runs", name)
            if row["kind"] not in kinds:
                raise InputError(f"{row['id']} is a `{row['kind']}` run. Name a run of `maxagent {kinds[0]}`.")
            return _run(row)
        for kind in kinds:
            for row in self._database.table("runs").rows_where("kind = ?", [kind], order_by="rowid desc", limit=1):
                return _run(row)
        raise InputError(f"{self.folder} holds no {kinds[0]} run. Start one with `maxagent {kinds[0]}`.")

    def add_candidate(
        self,
        run: Run,
        source: str,
        result: dict[str, Any],
        tool_versions: dict[str, str],
        *,
        operator: str,
        parent: str | None = None,
        note: str = "",
    ) -> Candidate:
        table = self._database.table("candidates")
        identifier = secrets.token_hex(4)
        while table.count_where("id = ?", [identifier]):
            identifier = secrets.token_hex(4)
        table.insert(
            {
                "id": identifier,
                "run": run.id,
                "number": table.count_where("run = ?", [run.id]),
                "created": datetime.now(UTC).isoformat(),
                "parent": parent,
                "operator": operator,
                "note": note,
                "source": source,
                "verdict": result["verdict"],
                "result": result,
                "tool_versions": tool_versions,
            }
        )
        candidate = self.candidate(identifier)
        write_source_file(candidate)
        return candidate

    def add_migrated_files(self, run: Run, files: Mapping[str, tuple[str, str]]) -> None:
        """`files` gives each path's original and migrated source."""
        rows = (
            {"run": run.id, "path": path, "original": old, "migrated": new, "diff": unified_diff(old, new, path, path)}
            for path, (old, new) in files.items()
        )
        self._database.table("migrated_files").insert_all(rows)

    def migrated_files(self, run: Run) -> dict[str, tuple[str, str]]:
        rows = self._database.table("migrated_files").rows_where("run = ?", [run.id], order_by="path")
        return {row["path"]: (row["original"], row["migrated"]) for row in rows}

    def cache_verdict(self, key: str, verdict: dict[str, Any]) -> None:
        row = {"key": key, "created": datetime.now(UTC).isoformat(), "verdict": verdict}
        self._database.table("verdicts").insert(row, replace=True)

    def cached_verdict(self, key: str) -> dict[str, Any] | None:
        rows = self._database.table("verdicts").rows_where("key = ?", [key])
        return next((json.loads(row["verdict"]) for row in rows), None)

    def candidate(self, name: str) -> Candidate:
        return self._candidate(self._by_prefix("candidates", name))

    def candidates(self, run: Run) -> list[Candidate]:
        return list(self.each_candidate(run))

    def each_candidate(self, run: Run) -> Iterator[Candidate]:
        """In the order in which they were judged. They are read in pages, so that no writer has to wait."""
        for start in range(0, self.count(run), _PAGE):
            where = "run = ? AND number >= ?"
            rows = self._database.table("candidates").rows_where(where, [run.id, start], order_by="number", limit=_PAGE)
            yield from map(self._candidate, list(rows))

    def count(self, run: Run) -> int:
        return self._database.table("candidates").count_where("run = ?", [run.id])

    def best_candidate(self, run: Run) -> Candidate | None:
        correct = (candidate for candidate in self.each_candidate(run) if candidate.is_correct)
        return min(correct, key=lambda candidate: candidate.rank_key, default=None)

    def update_candidate(self, candidate: Candidate, result: dict[str, Any]) -> Candidate:
        self._database.table("candidates").update(candidate.id, {"verdict": result["verdict"], "result": result})
        return self.candidate(candidate.id)

    def _candidate(self, row: dict[str, Any]) -> Candidate:
        return Candidate(
            **{name: row[name] for name in ("id", "run", "number", "parent", "operator", "note", "source")},
            path=self.folder / row["run"] / f"{row['id']}.py",
            result=json.loads(row["result"]),
            tool_versions=json.loads(row["tool_versions"]),
        )

    def _by_prefix(self, table: str, prefix: str) -> dict[str, Any]:
        rows = list(self._database.table(table).rows_where("id >= ? AND id < ?", [prefix, f"{prefix}~"], limit=5))
        noun = table.removesuffix("s")
        if not rows:
            raise InputError(f"There is no {noun} {prefix!r} in {self.folder}. `maxagent leaderboard` shows the ids.")
        if len(rows) > 1:
            matches = ", ".join(row["id"] for row in rows)
            raise InputError(f"More than one {noun} starts with {prefix!r} ({matches}). Give more of the id.")
        return rows[0]


def _takes_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(0.05)
        return False
    return True


def write_source_file(candidate: Candidate) -> None:
    """Put the candidate's source at its `path`, unless a file is there. The database holds the master copy."""
    if not candidate.path.exists():
        candidate.path.parent.mkdir(exist_ok=True)
        partial = candidate.path.with_suffix(".partial")
        partial.write_bytes(encode_source(candidate.source))
        partial.rename(candidate.path)


def _run(row: dict[str, Any]) -> Run:
    return Run(**{**row, "settings": json.loads(row["settings"]), "result": json.loads(row["result"] or "null")})

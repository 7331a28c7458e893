"""Reading and writing runs. Every write is committed before its method returns."""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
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
from maxagent.runs.database import StoreError, read_object, read_result, transaction
from maxagent.runs.ranking import Gain, gain_over_seed
from maxagent.runs.records import Candidate, Run, RunKind, current_result
from maxagent.runs.standings import Standings, derive_standing
from maxagent.source_files import encode_source, unified_diff

DEFAULT_FOLDER = "runs"
DATABASE_FILE = "maxagent.db"
_PAGE = 100
_SELECT_CANDIDATES = """
    SELECT candidates.*, decision, measurements.result AS on_device
    FROM candidates JOIN standings USING (id) LEFT JOIN measurements ON measurements.id = measurement"""


class Store:
    """The database in `folder`, with a copy of each candidate's source beside it as `RUN/CANDIDATE.py`.

    With `create` it must be writable. Use it in a `with` block, which turns its failures into `StoreError`.
    """

    def __init__(self, folder: str | Path, *, create: bool = True) -> None:
        self.folder = Path(os.path.realpath(folder))
        self._path = self.folder / DATABASE_FILE
        try:
            if create:
                self.folder.mkdir(parents=True, exist_ok=True)
                self.require_writable()
            elif not self._path.exists():
                raise InputError(
                    f"There are no runs in {folder}. Start one with `maxagent evolve`, or pass --runs DIR."
                )
            self._database = self._opened()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(self._path, error) from None
        self.calls, self.standings = CallLog(self._database), Standings(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.closing(self._database.conn):
            if failure := self._failure_behind(error):
                raise StoreError(self._path, failure) from None

    def _failure_behind(self, error: BaseException | None) -> OSError | sqlite3.Error | None:
        if not isinstance(error, Exception) or isinstance(error, InputError):
            return None
        if isinstance(error, OSError):
            return error if self._holds(error.filename) else None
        if isinstance(error, sqlite3.DatabaseError) and not isinstance(error, sqlite3.ProgrammingError):
            return error
        # SQLite may give wrong rows from a damaged file, and no error. They then fail in whatever uses them.
        try:
            (finding,) = self._database.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.Error as failure:
            return failure
        return None if finding == "ok" else sqlite3.DataError(" ".join(finding.split()))

    def require_writable(self) -> None:
        """For a job that would otherwise find out only when its work is done."""
        if not self.is_writable():
            raise StoreError(self._path, PermissionError(errno.EACCES, "it cannot be written"))

    def is_writable(self) -> bool:
        """SQLite writes its journal beside the database."""
        return os.access(self.folder, os.W_OK) and (os.access(self._path, os.W_OK) or not self._path.exists())

    def _holds(self, file: object) -> bool:
        return isinstance(file, str | Path) and Path(file).is_relative_to(self.folder)

    def _opened(self) -> sqlite_utils.Database:
        database = sqlite_utils.Database(sqlite3.connect(self._path, timeout=60))
        is_writable = self.is_writable()
        if not is_writable and schema.version_of(database) != schema.VERSION:
            # An older format is read from an upgraded copy, which SQLite deletes when it is closed.
            with contextlib.closing(database.conn) as original:
                database = sqlite_utils.Database(sqlite3.connect(""))
                original.backup(database.conn)
        schema.upgrade(database)
        database.execute(f"PRAGMA query_only = {not is_writable}")
        return database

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
        if name is not None:
            row = self._database.table("runs").get(self._full_id(name, "runs"))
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
        with transaction(self._database) as connection:
            identifier = secrets.token_hex(4)
            while table.count_where("id = ?", [identifier]):
                identifier = secrets.token_hex(4)
            row = {
                "id": identifier,
                "run": run.id,
                "number": self.count(run),
                "created": datetime.now(UTC).isoformat(),
                "parent": parent,
                "operator": operator,
                "note": note,
                "source": source,
                "verdict": result["verdict"],
                "result": json.dumps(result),
                "tool_versions": json.dumps(tool_versions),
            }
            places = ", ".join("?" * len(row))
            connection.execute(f"INSERT INTO candidates ({', '.join(row)}) VALUES ({places})", list(row.values()))
            derive_standing(connection, identifier)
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
        return next((read_object(row["verdict"]) for row in rows), None)

    def candidate(self, name: str) -> Candidate:
        for candidate in self._candidates("WHERE candidates.id = ?", self._full_id(name, "candidates")):
            return candidate
        raise sqlite3.DataError("a candidate has no standing")

    def run_or_candidate(self, name: str) -> Run | Candidate:
        """The one, of either kind, whose id starts with `name`."""
        found, runs = self._full_id(name, "runs", "candidates"), self._database.table("runs")
        return _run(runs.get(found)) if runs.count_where("id = ?", [found]) else self.candidate(found)

    def candidates(self, run: Run) -> list[Candidate]:
        return list(self.each_candidate(run))

    def each_candidate(self, run: Run) -> Iterator[Candidate]:
        """In the order in which they were judged. They are read in pages, so that no writer has to wait."""
        for start in range(0, self.count(run), _PAGE):
            where = "WHERE candidates.run = ? AND candidates.number >= ? ORDER BY candidates.number LIMIT ?"
            yield from self._candidates(where, run.id, start, _PAGE)

    def count(self, run: Run) -> int:
        return self._database.table("candidates").count_where("run = ?", [run.id])

    def best_candidate(self, run: Run) -> Candidate | None:
        """The run's winner."""
        winner = self.standings.winner(run.id)
        return self.candidate(winner.id) if winner else None

    def seed_of(self, candidate: Candidate) -> Candidate | None:
        """Its earliest ancestor, if it has one that is correct and so can be compared with it."""
        seed = self.standings.seed_of(candidate.id)
        return self.candidate(seed.id) if candidate.parent and seed.verdict == "correct" else None

    def gain_over_seed(self, candidate: Candidate) -> Gain | None:
        seed = self.seed_of(candidate)
        return gain_over_seed(candidate.result, seed.id, seed.result) if seed else None

    def update_candidate(self, candidate: Candidate, result: dict[str, Any]) -> Candidate:
        """Replace what its run found."""
        with transaction(self._database) as connection:
            values = result["verdict"], json.dumps(result), candidate.id
            connection.execute("UPDATE candidates SET verdict = ?, result = ? WHERE id = ?", values)
            derive_standing(connection, candidate.id)
        return self.candidate(candidate.id)

    def _candidates(self, clause: str, *values: Any) -> list[Candidate]:
        return [self._candidate(row) for row in self._database.query(f"{_SELECT_CANDIDATES} {clause}", values)]

    def _candidate(self, row: dict[str, Any]) -> Candidate:
        in_run = read_result(row["result"])
        on_device = read_result(row["on_device"]) if row["on_device"] else None
        return Candidate(
            **{name: row[name] for name in ("id", "run", "number", "parent", "operator", "note", "source", "decision")},
            path=self.folder / row["run"] / f"{row['id']}.py",
            result=current_result(in_run, on_device),
            run_result=in_run if on_device else None,
            tool_versions=read_object(row["tool_versions"]),
        )

    def _full_id(self, prefix: str, *tables: str) -> str:
        noun = " or ".join(table.removesuffix("s") for table in tables)
        if not prefix.strip():
            raise InputError(f"The id of the {noun} is empty. Give one: `maxagent leaderboard` shows the ids.")
        query = " UNION ALL ".join(f"SELECT id FROM {table} WHERE id >= :low AND id < :high" for table in tables)
        bounds = {"low": prefix, "high": f"{prefix}~"}
        rows = self._database.execute(f"{query} LIMIT 5", bounds).fetchall() if prefix.isascii() else []
        if not rows:
            raise InputError(f"There is no {noun} {prefix!r} in {self.folder}. `maxagent leaderboard` shows the ids.")
        if len(rows) > 1:
            matches = ", ".join(name for (name,) in rows)
            raise InputError(f"More than one {noun} starts with {prefix!r} ({matches}). Give more of the id.")
        return str(rows[0][0])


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
    result = read_object(row["result"]) if row["result"] else None
    return Run(**{**row, "settings": read_object(row["settings"]), "result": result})

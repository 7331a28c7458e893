"""Reading and writing runs. Every write is committed before its method returns."""

import contextlib
import dataclasses
import errno
import json
import os
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar, cast, overload

from maxagent.errors import InputError
from maxagent.runs import locks, schema
from maxagent.runs.calls import CallLog
from maxagent.runs.database import StoreError, insert, now, read_object, read_result, transaction
from maxagent.runs.derivation import derive_standing
from maxagent.runs.ranking import Gain, gain_over_seed
from maxagent.runs.records import Candidate, CheckRun, KernelRun, MigrationRun, Run, RunKind, SearchRun
from maxagent.runs.results import SearchOutcome, StoredMigration, StoredResult, current_result, is_unchecked
from maxagent.runs.settings import CheckSettings, MigrationSettings, SearchSettings
from maxagent.runs.standings import Standings
from maxagent.source_files import encode_source, unified_diff

DEFAULT_FOLDER = "runs"
DATABASE_FILE = "maxagent.db"

AnyRun = TypeVar("AnyRun", bound=Run)

_CANDIDATES_PER_READ = 100
_SELECT_CANDIDATES = """
    SELECT candidates.*, decision, measurements.result AS on_device
    FROM candidates JOIN standings USING (id) LEFT JOIN measurements ON measurements.id = measurement"""


class Store:
    """The database in `folder`, with a copy of each candidate's source beside it as `RUN/CANDIDATE.py`.

    With `create` it must be writable. Use it in a `with` block, which turns its failures into `StoreError`. Where a
    method takes a `name`, any start of an id will do that only one record has.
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
            self._database = schema.open_database(self._path, is_writable=self.is_writable())
        except (OSError, sqlite3.Error) as error:
            raise StoreError(self._path, error) from None
        self._runs = self._database.table("runs")
        self.calls = CallLog(self._database)
        self.standings = Standings(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.closing(self._database.conn):
            if failure := self._failure_behind(error):
                raise StoreError(self._path, failure) from None

    def require_writable(self) -> None:
        """Raise `StoreError` now, for a job that would otherwise find out only when its work is done."""
        if not self.is_writable():
            raise StoreError(self._path, PermissionError(errno.EACCES, "it cannot be written"))

    def is_writable(self) -> bool:
        """Whether the database can be written, and its folder too, where SQLite keeps its journal."""
        return os.access(self.folder, os.W_OK) and (os.access(self._path, os.W_OK) or not self._path.exists())

    def revision(self) -> str:
        """A text that changes with every write, and when a search starts or stops."""
        unfinished = self._database.execute("SELECT id FROM runs WHERE result IS NULL AND kind = 'evolve'").fetchall()
        running = sum(self.is_claimed(run) for (run,) in unfinished)
        file = self._path.stat()
        return f"{file.st_mtime_ns}-{file.st_size}-{running}"

    # Runs

    def add_search_run(self, subject: str, target: str, settings: SearchSettings) -> SearchRun:
        return SearchRun(*self._insert_run("evolve", subject, target, settings), subject, target, settings)

    def add_check_run(self, subject: str, target: str, settings: CheckSettings) -> CheckRun:
        return CheckRun(*self._insert_run("check", subject, target, settings), subject, target, settings)

    def add_migration_run(self, subject: str, settings: MigrationSettings) -> MigrationRun:
        return MigrationRun(*self._insert_run("migrate", subject, None, settings), subject, settings)

    @overload
    def update_settings(self, run: SearchRun, settings: SearchSettings) -> SearchRun: ...
    @overload
    def update_settings(self, run: MigrationRun, settings: MigrationSettings) -> MigrationRun: ...
    def update_settings(self, run: SearchRun | MigrationRun, settings: Any) -> Run:
        self._runs.update(run.id, {"settings": settings})
        return dataclasses.replace(run, settings=settings)

    @overload
    def set_result(self, run: SearchRun, result: SearchOutcome) -> None: ...
    @overload
    def set_result(self, run: MigrationRun, result: StoredMigration) -> None: ...
    def set_result(self, run: Run, result: SearchOutcome | StoredMigration) -> None:
        """Record that a run has ended, and how."""
        self._runs.update(run.id, {"result": result})

    def reopen(self, run: SearchRun, settings: SearchSettings) -> SearchRun:
        """Forget that a search had ended, so that it goes on with `settings`."""
        self._runs.update(run.id, {"settings": settings, "result": None})
        return dataclasses.replace(run, settings=settings, result=None)

    def run(self, name: str | None) -> KernelRun | MigrationRun:
        """A run of any kind. The default is the latest search, or else the latest check, or else migration."""
        return self._find_run(name, "evolve", "check", "migrate")

    def kernel_run(self, name: str | None) -> KernelRun:
        """A search or a check. The default is the latest search, or else the latest check."""
        return cast(KernelRun, self._find_run(name, "evolve", "check"))

    def search_run(self, name: str | None) -> SearchRun:
        """A search, by default the latest."""
        return cast(SearchRun, self._find_run(name, "evolve"))

    def runs(self) -> list[KernelRun | MigrationRun]:
        """All runs, newest first."""
        return self._select_runs("TRUE")

    def search_runs(self) -> list[SearchRun]:
        """All searches, newest first."""
        return cast(list[SearchRun], self._select_runs("kind = 'evolve'"))

    def migration_runs(self) -> list[MigrationRun]:
        """All migrations, newest first."""
        return cast(list[MigrationRun], self._select_runs("kind = 'migrate'"))

    def runs_of_job(self, run: AnyRun) -> list[AnyRun]:
        """The runs that one command started, of which `run` is one, oldest first. Only searches come in groups."""
        job = run.settings.get("job") if isinstance(run, SearchRun) else None
        newest_first = self._select_runs("json_extract(settings, '$.job') = ?", job)
        return cast(list[AnyRun], newest_first[::-1]) or [run]

    def searches_of_workload(self, run: SearchRun) -> list[SearchRun]:
        """The searches that serve one workload's shapes together, of which `run` is one, oldest first."""
        if "shapes" not in run.settings:
            return [run]
        return [other for other in self.runs_of_job(run) if other.settings.get("shapes") == run.settings["shapes"]]

    @contextlib.contextmanager
    def claimed(self, run: Run, lock_name: str = "") -> Iterator[None]:
        """Keep other processes from working on a run, and restore any of its source files that are missing."""
        (self.folder / run.id).mkdir(exist_ok=True)
        with (self.folder / run.id / f"{lock_name}.lock").open("w") as file:
            if not locks.take_lock(file):
                raise InputError(f"Another process is working on the run {run.id}. Stop it, or wait for it.")
            for candidate in self.each_candidate(run):
                write_source_file(candidate)
            yield

    def is_claimed(self, run: str) -> bool:
        """Whether a search is at work on the run with this id."""
        return locks.is_locked(self.folder / run / ".lock")

    # Candidates

    def add_candidate(
        self,
        run: KernelRun,
        source: str,
        result: StoredResult,
        tool_versions: dict[str, str],
        *,
        operator: str,
        parent: str | None = None,
        note: str = "",
    ) -> Candidate:
        with transaction(self._database) as connection:
            identifier = self._unused_candidate_id()
            row = {
                "id": identifier,
                "run": run.id,
                "number": self.count(run),
                "created": now(),
                "parent": parent,
                "operator": operator,
                "note": note,
                "source": source,
                "verdict": result["verdict"],
                "result": json.dumps(result),
                "tool_versions": json.dumps(tool_versions),
            }
            insert(connection, "candidates", row)
            derive_standing(connection, identifier)
        candidate = self.candidate(identifier)
        write_source_file(candidate)
        return candidate

    def update_candidate(self, candidate: Candidate, result: StoredResult) -> Candidate:
        """Replace the result that a candidate's run found."""
        with transaction(self._database) as connection:
            values = result["verdict"], json.dumps(result), candidate.id
            connection.execute("UPDATE candidates SET verdict = ?, result = ? WHERE id = ?", values)
            derive_standing(connection, candidate.id)
        return self.candidate(candidate.id)

    def candidate(self, name: str) -> Candidate:
        found = self._select_candidates("WHERE candidates.id = ?", self._full_id(name, "candidates"))
        if not found:
            raise sqlite3.DataError("a candidate has no standing")
        return found[0]

    def run_or_candidate(self, name: str) -> Run | Candidate:
        identifier = self._full_id(name, "runs", "candidates")
        runs = self._select_runs("id = ?", identifier)
        return runs[0] if runs else self.candidate(identifier)

    def candidates(self, run: Run) -> list[Candidate]:
        return list(self.each_candidate(run))

    def each_candidate(self, run: Run) -> Iterator[Candidate]:
        """A run's candidates in the order in which they were judged. Reading a few at a time holds up no writer."""
        clause = "WHERE candidates.run = ? AND candidates.number >= ? ORDER BY candidates.number LIMIT ?"
        for start in range(0, self.count(run), _CANDIDATES_PER_READ):
            yield from self._select_candidates(clause, run.id, start, _CANDIDATES_PER_READ)

    def count(self, run: Run) -> int:
        """How many candidates a run has."""
        return self._database.table("candidates").count_where("run = ?", [run.id])

    def best_candidate(self, run: Run) -> Candidate | None:
        """The run's winner."""
        winner = self.standings.winner(run.id)
        return self.candidate(winner.id) if winner else None

    def seed_of(self, candidate: Candidate) -> Candidate | None:
        """A candidate's earliest ancestor, if it has one that has not failed and so can be compared with it."""
        seed = self.candidate(self.standings.seed_of(candidate.id).id)
        return seed if candidate.parent and (seed.is_correct or is_unchecked(seed.result)) else None

    def gain_over_seed(self, candidate: Candidate) -> Gain | None:
        seed = self.seed_of(candidate)
        return gain_over_seed(candidate.result, seed.id, seed.result) if seed else None

    # A migration's files, and the judge's cache

    def add_migrated_files(self, run: Run, files: Mapping[str, tuple[str, str]]) -> None:
        """Store the original and the migrated source of each path in `files`."""
        rows = (
            {"run": run.id, "path": path, "original": old, "migrated": new, "diff": unified_diff(old, new, path, path)}
            for path, (old, new) in files.items()
        )
        self._database.table("migrated_files").insert_all(rows)

    def migrated_files(self, run: Run) -> dict[str, tuple[str, str]]:
        """The original and the migrated source of each of a migration's files, by its path."""
        rows = self._database.table("migrated_files").rows_where("run = ?", [run.id], order_by="path")
        return {row["path"]: (row["original"], row["migrated"]) for row in rows}

    def cache_verdict(self, key: str, verdict: Mapping[str, Any]) -> None:
        """Keep a JSON object for the judge, which alone knows its fields."""
        self._database.table("verdicts").insert({"key": key, "created": now(), "verdict": verdict}, replace=True)

    def cached_verdict(self, key: str) -> dict[str, Any] | None:
        rows = self._database.table("verdicts").rows_where("key = ?", [key])
        return next((read_object(row["verdict"]) for row in rows), None)

    def _failure_behind(self, error: BaseException | None) -> OSError | sqlite3.Error | None:
        """The failure of the store that caused `error`, if one did."""
        if not isinstance(error, Exception) or isinstance(error, InputError):
            return None
        if isinstance(error, OSError):
            is_in_store = isinstance(error.filename, str | Path) and Path(error.filename).is_relative_to(self.folder)
            return error if is_in_store else None
        if isinstance(error, sqlite3.DatabaseError) and not isinstance(error, sqlite3.ProgrammingError):
            return error
        # SQLite may give wrong rows from a damaged file, and no error. They then fail in whatever uses them.
        try:
            (finding,) = self._database.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.Error as failure:
            return failure
        return None if finding == "ok" else sqlite3.DataError(" ".join(finding.split()))

    def _insert_run(
        self, kind: RunKind, subject: str, target: str | None, settings: Mapping[str, object]
    ) -> tuple[str, str]:
        """Add a row to `runs`, and return its id and its time."""
        moment = datetime.now(UTC)
        identifier, created = f"{moment:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}", moment.isoformat()
        row = {"id": identifier, "kind": kind, "created": created, "subject": subject, "target": target}
        self._runs.insert({**row, "settings": settings})
        return identifier, created

    def _find_run(self, name: str | None, *kinds: RunKind) -> KernelRun | MigrationRun:
        """The run that is named, or else the latest of the first of `kinds` that has any."""
        if name is not None:
            run = _run_from(self._runs.get(self._full_id(name, "runs")))
            if run.kind not in kinds:
                raise InputError(f"{run.id} is a `{run.kind}` run. Name a run of `maxagent {kinds[0]}`.")
            return run
        for kind in kinds:
            if latest := self._select_runs("kind = ?", kind, limit=1):
                return latest[0]
        raise InputError(f"{self.folder} holds no {kinds[0]} run. Start one with `maxagent {kinds[0]}`.")

    def _select_runs(self, where: str, *values: object, limit: int | None = None) -> list[KernelRun | MigrationRun]:
        return [_run_from(row) for row in self._runs.rows_where(where, values, order_by="rowid desc", limit=limit)]

    def _unused_candidate_id(self) -> str:
        while True:
            identifier = secrets.token_hex(4)
            if not self._database.table("candidates").count_where("id = ?", [identifier]):
                return identifier

    def _select_candidates(self, clause: str, *values: object) -> list[Candidate]:
        return [self._candidate_from(row) for row in self._database.query(f"{_SELECT_CANDIDATES} {clause}", values)]

    def _candidate_from(self, row: dict[str, Any]) -> Candidate:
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
        """The one id in `tables` that starts with `prefix`."""
        noun = " or ".join(table.removesuffix("s") for table in tables)
        if not prefix.strip():
            raise InputError(f"The id of the {noun} is empty. Give one: `maxagent leaderboard` shows the ids.")
        # A range uses the index, and unlike LIKE it gives no character a meaning. `~` sorts after all of an id's.
        query = " UNION ALL ".join(f"SELECT id FROM {table} WHERE id >= :low AND id < :high" for table in tables)
        bounds = {"low": prefix, "high": f"{prefix}~"}
        rows = self._database.execute(f"{query} LIMIT 5", bounds).fetchall() if prefix.isascii() else []
        if not rows:
            raise InputError(f"There is no {noun} {prefix!r} in {self.folder}. `maxagent leaderboard` shows the ids.")
        if len(rows) > 1:
            matches = ", ".join(name for (name,) in rows)
            raise InputError(f"More than one {noun} starts with {prefix!r} ({matches}). Give more of the id.")
        return str(rows[0][0])


def write_source_file(candidate: Candidate) -> None:
    """Put the candidate's source at its `path`, unless a file is there. The database holds the master copy."""
    if not candidate.path.exists():
        candidate.path.parent.mkdir(exist_ok=True)
        partial = candidate.path.with_suffix(".partial")
        partial.write_bytes(encode_source(candidate.source))
        partial.rename(candidate.path)


def _run_from(row: dict[str, Any]) -> KernelRun | MigrationRun:
    """The record of a row of `runs`, whose `kind` says which types its JSON has."""
    settings: Any = read_object(row["settings"])
    result: Any = read_object(row["result"]) if row["result"] else None
    if row["kind"] == "evolve":
        return SearchRun(row["id"], row["created"], row["subject"], row["target"], settings, result)
    if row["kind"] == "check":
        return CheckRun(row["id"], row["created"], row["subject"], row["target"], settings)
    return MigrationRun(row["id"], row["created"], row["subject"], settings, result)

"""Transactions on the store's database, the JSON in its columns, and the error for when it fails."""

import contextlib
import errno
import json
import sqlite3
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import sqlite_utils

from maxagent.errors import Outage
from maxagent.runs.results import StoredResult

DISK_FULL_ERRORS = {errno.ENOSPC, errno.EDQUOT}
_PERMISSION_ERRORS = {errno.EACCES, errno.EPERM, errno.EROFS}


class StoreError(Outage):
    """The run store cannot be used. That says nothing about any kernel."""

    def __init__(self, path: Path, cause: OSError | sqlite3.Error) -> None:
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF  # The rest of it is the extended code.
        number = getattr(cause, "errno", None)
        self.is_disk_failure = code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) or number in DISK_FULL_ERRORS
        if self.is_disk_failure:
            problem, fix = "The disk is full or failing under", "Free some space"
        elif code == sqlite3.SQLITE_READONLY or number in _PERMISSION_ERRORS:
            problem, fix = "Access is read-only or denied to", "Make it and its folder writable"
        elif code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            problem, fix = "Another process keeps a lock on", "Wait for that process"
        elif code == sqlite3.SQLITE_CANTOPEN or isinstance(cause, OSError):
            problem, fix = "Cannot open", "Check the path and its permissions"
        else:
            problem, fix = "Cannot open or read the damaged database of", "Restore it from a copy"
        super().__init__(f"{problem} the run store {path} ({cause}). {fix}, or choose another folder with --runs.")
        self._path, self._cause = path, cause

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the error by its arguments, so that it can leave a Ray worker."""
        return type(self), (self._path, self._cause)


@contextlib.contextmanager
def transaction(database: sqlite_utils.Database) -> Iterator[sqlite3.Connection]:
    """A transaction that keeps other writers out from its start, so that what is read inside it stays true."""
    with database.conn:
        database.conn.execute("BEGIN IMMEDIATE")
        yield database.conn


def insert(connection: sqlite3.Connection, table: str, row: Mapping[str, object], *, replace: bool = False) -> None:
    """Add a row within a `transaction`, which the methods of sqlite-utils would commit."""
    verb = "REPLACE" if replace else "INSERT"
    connection.execute(f"{verb} INTO {table} ({', '.join(row)}) VALUES ({placeholders(len(row))})", list(row.values()))


def placeholders(count: int) -> str:
    return ", ".join(["?"] * count)


def now() -> str:
    """The present time, as the `created` columns hold it."""
    return datetime.now(UTC).isoformat()


def read_object(text: str, *required: str) -> dict[str, Any]:
    """Parse a column's JSON object. SQLite keeps no checksums, so damage within a value shows only here."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError) as error:
        raise sqlite3.DataError(f"a record is not JSON: {error}") from None
    if not isinstance(value, dict) or not value.keys() >= set(required):
        raise sqlite3.DataError("a record lacks some of its fields")
    return value


def read_result(text: str) -> StoredResult:
    """Parse a stored verdict, which must have the fields that it is ranked by."""
    required = "verdict", "reason", "evidence", "basis", "time_ms", "speedup", "roofline_fraction"
    return cast(StoredResult, read_object(text, *required))

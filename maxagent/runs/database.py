"""Transactions on the store's database, the JSON in its columns, and the error for when it fails."""

import contextlib
import errno
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlite_utils

from maxagent.errors import Outage

_FULL = {errno.ENOSPC, errno.EDQUOT}
_FORBIDDEN = {errno.EACCES, errno.EPERM, errno.EROFS}


class StoreError(Outage):
    """The run store cannot be used. That says nothing about any kernel."""

    def __init__(self, path: Path, cause: OSError | sqlite3.Error) -> None:
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF  # The rest of it is the extended code.
        number = getattr(cause, "errno", None)
        self.is_disk_failure = code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) or number in _FULL
        if self.is_disk_failure:
            problem, fix = "The disk is full or failing under", "Free some space"
        elif code == sqlite3.SQLITE_READONLY or number in _FORBIDDEN:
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
        """It is pickled when it leaves a Ray worker."""
        return type(self), (self._path, self._cause)


@contextlib.contextmanager
def transaction(database: sqlite_utils.Database) -> Iterator[sqlite3.Connection]:
    """Keeps other writers out from its start, so what is read inside stays true."""
    with database.conn:
        database.conn.execute("BEGIN IMMEDIATE")
        yield database.conn


def read_object(text: str, *required: str) -> dict[str, Any]:
    """A column's JSON object. SQLite keeps no checksums, so damage within a value shows only here."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError) as error:
        raise sqlite3.DataError(f"a record is not JSON: {error}") from None
    if not isinstance(value, dict) or not value.keys() >= set(required):
        raise sqlite3.DataError("a record lacks some of its fields")
    return value


def read_result(text: str) -> dict[str, Any]:
    return read_object(text, "verdict", "reason", "evidence", "basis", "time_ms", "speedup", "roofline_fraction")

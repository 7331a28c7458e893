"""The store's format, and opening a database in it.

To change the format, append to `MIGRATIONS`. Never edit an entry that was released.
"""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import sqlite_utils

from maxagent.errors import InputError
from maxagent.runs import format_6
from maxagent.runs.database import transaction
from maxagent.runs.derivation import derive_standing

# Before format 5, only an absent NVIDIA GPU lowered without compiling, and only it had no evidence.
# The text is edited, since SQLite's JSON functions refuse a result that holds NaN.
_ADD_BASIS = """
    UPDATE {table} SET result = replace(replace(replace(result,
        '"evidence": null', '"evidence": null, "basis": "lowered"'),
        '"evidence": "estimated"', '"evidence": "estimated", "basis": "compiled"'),
        '"evidence": "measured"', '"evidence": "measured", "basis": "compiled"')"""

Step = str | Callable[[sqlite3.Connection], None]  # An SQL statement, or a function.

# The steps that lead to format 1, to format 2, and so on. They leave `standings` out. It is derived, so every upgrade
# ends by making it afresh.
MIGRATIONS: tuple[tuple[Step, ...], ...] = (
    (
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            kind TEXT NOT NULL,
            created TEXT NOT NULL,
            subject TEXT NOT NULL,
            target TEXT,
            settings TEXT NOT NULL,
            result TEXT
        )""",
        """CREATE TABLE candidates (
            id TEXT PRIMARY KEY,
            run TEXT NOT NULL REFERENCES runs (id),
            number INTEGER NOT NULL,
            created TEXT NOT NULL,
            parent TEXT REFERENCES candidates (id),
            operator TEXT NOT NULL,
            note TEXT NOT NULL,
            source TEXT NOT NULL,
            verdict TEXT NOT NULL,
            result TEXT NOT NULL,
            tool_versions TEXT NOT NULL,
            UNIQUE (run, number)
        )""",
        """CREATE TABLE migrated_files (
            run TEXT NOT NULL REFERENCES runs (id),
            path TEXT NOT NULL,
            original TEXT NOT NULL,
            migrated TEXT NOT NULL,
            diff TEXT NOT NULL,
            PRIMARY KEY (run, path)
        )""",
    ),
    ("CREATE TABLE verdicts (key TEXT PRIMARY KEY, created TEXT NOT NULL, verdict TEXT NOT NULL)",),
    (
        """CREATE TABLE calls (
            id INTEGER PRIMARY KEY,
            run TEXT NOT NULL REFERENCES runs (id),
            created TEXT NOT NULL,
            purpose TEXT NOT NULL,
            model TEXT NOT NULL,
            is_finished INTEGER NOT NULL,
            flaw TEXT,
            input_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            cost REAL,
            outcome TEXT,
            prompt TEXT NOT NULL,
            reply TEXT NOT NULL
        )""",
        "CREATE INDEX calls_by_purpose ON calls (purpose)",
    ),
    (
        """CREATE TABLE reviews (
            id INTEGER PRIMARY KEY,
            candidate TEXT NOT NULL REFERENCES candidates (id),
            created TEXT NOT NULL,
            decision TEXT,
            comment TEXT NOT NULL
        )""",
        """CREATE TABLE measurements (
            id INTEGER PRIMARY KEY,
            candidate TEXT NOT NULL REFERENCES candidates (id),
            created TEXT NOT NULL,
            result TEXT NOT NULL
        )""",
        "CREATE INDEX calls_by_run ON calls (run, is_finished, input_tokens, output_tokens, cost)",
    ),
    (
        "DROP TRIGGER IF EXISTS judged",
        "DROP TRIGGER IF EXISTS judged_again",
        _ADD_BASIS.format(table="candidates"),
        _ADD_BASIS.format(table="measurements"),
        # A cluster keeps the estimate of what it measures, and now its basis too.
        """UPDATE candidates
        SET result = replace(result, '"estimated_ms": ', '"estimate_basis": "compiled", "estimated_ms": ')
        WHERE run IN (SELECT id FROM runs WHERE instr(settings, '"ray_address": "'))""",
        "DELETE FROM verdicts",  # Their keys lack the basis, so none would be found again.
    ),
    (
        *(f"DROP TRIGGER IF EXISTS {name}" for name in ("judged", "judged_again", "reviewed", "measured")),
        "CREATE INDEX measurements_by_candidate ON measurements (candidate)",
        "CREATE INDEX reviews_by_candidate ON reviews (candidate)",
        format_6.withdraw_device_faults,
    ),
)
VERSION = len(MIGRATIONS)

_TABLES = {"runs", "candidates", "migrated_files", "verdicts", "calls", "reviews", "measurements", "standings"}
_EMPTY_STANDINGS = (
    "DROP TABLE IF EXISTS standings",
    """CREATE TABLE standings (
        id TEXT PRIMARY KEY, run TEXT, number INTEGER, created TEXT, parent TEXT, operator TEXT, note TEXT,
        verdict TEXT, reason TEXT, rule TEXT, basis TEXT, kind INTEGER, cost REAL, time_ms REAL, speedup REAL,
        roofline_fraction REAL, decision TEXT, rejected_as TEXT, measurement INTEGER, device_verdict TEXT,
        fingerprint BLOB
    )""",
    "CREATE INDEX standings_by_run ON standings (run, number)",
    "CREATE INDEX standings_by_source ON standings (fingerprint)",
)


def open_database(path: Path, *, is_writable: bool) -> sqlite_utils.Database:
    """Open a store's database in the current format, and make its tables if it is new."""
    database = sqlite_utils.Database(sqlite3.connect(path, timeout=60))
    if not is_writable and _version_of(database) != VERSION:
        # An older format is read from an upgraded copy, which SQLite deletes when it is closed.
        with contextlib.closing(database.conn) as original:
            database = sqlite_utils.Database(sqlite3.connect(""))
            original.backup(database.conn)
    _upgrade(database)
    database.execute(f"PRAGMA query_only = {not is_writable}")
    return database


def _version_of(database: sqlite_utils.Database) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(database: sqlite_utils.Database) -> None:
    """Bring the store to `VERSION` in one transaction, which also keeps out other processes that open it."""
    if _version_of(database) != VERSION:
        with transaction(database) as connection:
            _migrate(connection, _version_of(database))
    # sqlite-utils would read a missing table as empty, and make a new one for the next row.
    if missing := _TABLES - set(database.table_names()):
        raise sqlite3.DataError(f"it has no table {min(missing)}")


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    if version > VERSION:
        raise InputError(
            f"The run store has format {version}, and this maxagent reads up to {VERSION}. "
            "Upgrade maxagent, or choose another folder with --runs."
        )
    if version == VERSION:  # Another process was quicker.
        return
    steps = [step for migration in MIGRATIONS[version:] for step in migration]
    for step in (*steps, *_EMPTY_STANDINGS):
        if isinstance(step, str):
            connection.execute(step)
        else:
            step(connection)
    for (candidate,) in connection.execute("SELECT id FROM candidates").fetchall():
        derive_standing(connection, candidate)
    connection.execute(f"PRAGMA user_version = {VERSION}")

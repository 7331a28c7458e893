"""The store's format. To change it, append a migration; never edit one that was released."""

import sqlite_utils

from maxagent.errors import InputError

MIGRATIONS: tuple[tuple[str, ...], ...] = (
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
)
VERSION = len(MIGRATIONS)


def upgrade(database: sqlite_utils.Database) -> None:
    """Bring the store to `VERSION` in one transaction, which also keeps out other processes that open it."""
    if _version(database) == VERSION:
        return
    with database.conn:
        database.conn.execute("BEGIN IMMEDIATE")
        version = _version(database)
        if version > VERSION:
            raise InputError(
                f"The run store has format {version}, and this maxagent reads up to {VERSION}. "
                "Upgrade maxagent, or choose another folder with --runs."
            )
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                database.conn.execute(statement)
        database.conn.execute(f"PRAGMA user_version = {VERSION}")


def _version(database: sqlite_utils.Database) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])

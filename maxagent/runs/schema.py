"""The store's format. To change it, append a migration; never edit one that was released."""

import sqlite_utils

from maxagent.errors import InputError

# A candidate's row in `standings`, as format 4 derived it.
_IN_BRIEF = """
    INSERT INTO standings (
        id, run, number, created, parent, operator, note, verdict, reason, rule, kind, time_ms, speedup,
        roofline_fraction
    )
    SELECT id, run, number, created, parent, operator, substr(note, 1, 500), verdict,
        CASE verdict WHEN 'correct' THEN '' ELSE substr(json_extract(result, '$.reason'), 1, 500) END,
        json_extract(result, '$.diagnosis.rule'),
        CASE
            WHEN verdict != 'correct' THEN 4
            WHEN json_extract(result, '$.time_ms') IS NULL THEN 3
            WHEN json_extract(result, '$.time_is_lower_bound') THEN 2
            ELSE json_extract(result, '$.evidence') != 'measured'
        END,
        json_extract(result, '$.time_ms'), json_extract(result, '$.speedup'),
        json_extract(result, '$.roofline_fraction')
    FROM (
        SELECT id, run, number, created, parent, operator, note, verdict,
            CASE WHEN json_valid(result) THEN result ELSE '{{"reason": ""}}' END AS result
        FROM candidates WHERE {which}
    ) WHERE true
    ON CONFLICT (id) DO UPDATE SET (verdict, reason, rule, kind, time_ms, speedup, roofline_fraction) = (
        excluded.verdict, excluded.reason, excluded.rule, excluded.kind, excluded.time_ms,
        iif(device_verdict IS NULL, excluded.speedup, speedup),
        iif(device_verdict IS NULL, excluded.roofline_fraction, roofline_fraction)
    )"""

# The same since format 5. Its kind is one of those in `standings.py`.
_IN_BRIEF_WITH_BASIS = """
    INSERT INTO standings (
        id, run, number, created, parent, operator, note, verdict, reason, rule, basis, kind, time_ms, speedup,
        roofline_fraction
    )
    SELECT id, run, number, created, parent, operator, substr(note, 1, 500), verdict,
        CASE verdict WHEN 'correct' THEN '' ELSE substr(json_extract(result, '$.reason'), 1, 500) END,
        json_extract(result, '$.diagnosis.rule'), json_extract(result, '$.basis'),
        CASE
            WHEN verdict != 'correct' THEN 6
            WHEN json_extract(result, '$.time_ms') IS NULL THEN 5
            WHEN json_extract(result, '$.time_is_lower_bound')
                THEN iif(json_extract(result, '$.basis') = 'lowered', 4, 3)
            WHEN json_extract(result, '$.evidence') = 'measured' THEN 0
            ELSE iif(json_extract(result, '$.basis') = 'lowered', 2, 1)
        END,
        json_extract(result, '$.time_ms'), json_extract(result, '$.speedup'),
        json_extract(result, '$.roofline_fraction')
    FROM (
        SELECT id, run, number, created, parent, operator, note, verdict,
            CASE WHEN json_valid(result) THEN result ELSE '{{"reason": ""}}' END AS result
        FROM candidates WHERE {which}
    ) WHERE true
    ON CONFLICT (id) DO UPDATE SET (verdict, reason, rule, basis, kind, time_ms, speedup, roofline_fraction) = (
        excluded.verdict, excluded.reason, excluded.rule, excluded.basis, excluded.kind, excluded.time_ms,
        iif(device_verdict IS NULL, excluded.speedup, speedup),
        iif(device_verdict IS NULL, excluded.roofline_fraction, roofline_fraction)
    )"""
_NEW_IN_BRIEF = _IN_BRIEF_WITH_BASIS.format(which="id = new.id")

# Before format 5, only an absent NVIDIA GPU lowered without compiling, and only it had no evidence.
# The text is edited, since SQLite's JSON functions refuse a result that holds NaN.
_ADD_BASIS = """
    UPDATE {table} SET result = replace(replace(replace(result,
        '"evidence": null', '"evidence": null, "basis": "lowered"'),
        '"evidence": "estimated"', '"evidence": "estimated", "basis": "compiled"'),
        '"evidence": "measured"', '"evidence": "measured", "basis": "compiled"')"""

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
        # Derived from the other tables by triggers. Reading a run from `candidates` would read all its sources too.
        """CREATE TABLE standings (
            id TEXT PRIMARY KEY, run TEXT, number INTEGER, created TEXT, parent TEXT, operator TEXT, note TEXT,
            verdict TEXT, reason TEXT, rule TEXT, kind INTEGER, time_ms REAL, speedup REAL, roofline_fraction REAL,
            decision TEXT, device_verdict TEXT, device_ms REAL
        )""",
        "CREATE INDEX standings_by_run ON standings (run, number)",
        "CREATE INDEX calls_by_run ON calls (run, is_finished, input_tokens, output_tokens, cost)",
        _IN_BRIEF.format(which="true"),
        f"CREATE TRIGGER judged AFTER INSERT ON candidates BEGIN {_IN_BRIEF.format(which='id = new.id')}; END",
        f"CREATE TRIGGER judged_again AFTER UPDATE ON candidates BEGIN {_IN_BRIEF.format(which='id = new.id')}; END",
        """CREATE TRIGGER reviewed AFTER INSERT ON reviews WHEN new.decision IS NOT NULL BEGIN
            UPDATE standings SET decision = new.decision WHERE id = new.candidate;
        END""",
        # A time-out or a lost process says nothing against the kernel.
        """CREATE TRIGGER measured AFTER INSERT ON measurements
        WHEN json_extract(new.result, '$.verdict') IN ('correct', 'wrong', 'invalid') BEGIN
            UPDATE standings
            SET device_verdict = json_extract(new.result, '$.verdict'),
                device_ms = json_extract(new.result, '$.time_ms'),
                speedup = json_extract(new.result, '$.speedup'),
                roofline_fraction = json_extract(new.result, '$.roofline_fraction')
            WHERE id = new.candidate;
        END""",
    ),
    (
        "DROP TRIGGER judged",
        "DROP TRIGGER judged_again",
        _ADD_BASIS.format(table="candidates"),
        _ADD_BASIS.format(table="measurements"),
        # A cluster keeps the estimate of what it measures, and now its basis too.
        """UPDATE candidates
        SET result = replace(result, '"estimated_ms": ', '"estimate_basis": "compiled", "estimated_ms": ')
        WHERE run IN (SELECT id FROM runs WHERE instr(settings, '"ray_address": "'))""",
        "DELETE FROM verdicts",  # Their keys lack the basis, so none would be found again.
        "ALTER TABLE standings ADD COLUMN basis TEXT",
        _IN_BRIEF_WITH_BASIS.format(which="true"),
        f"CREATE TRIGGER judged AFTER INSERT ON candidates BEGIN {_NEW_IN_BRIEF}; END",
        f"CREATE TRIGGER judged_again AFTER UPDATE ON candidates BEGIN {_NEW_IN_BRIEF}; END",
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

"""The tables, as the steps that lead from an empty file to today's version."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

# Step N takes a store from version N - 1 to N. A released step never changes: add one, and a fixture for it.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        # See series.py for these two.
        """CREATE TABLE recent (
            series TEXT NOT NULL, time REAL NOT NULL, key TEXT NOT NULL, row TEXT NOT NULL,
            PRIMARY KEY (series, time, key)
        ) WITHOUT ROWID""",
        """CREATE TABLE blocks (
            series TEXT NOT NULL, step INTEGER NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL,
            UNIQUE (series, step, start)
        )""",
        """CREATE TABLE phases (
            start REAL PRIMARY KEY, end REAL NOT NULL, phase TEXT NOT NULL, stage TEXT
        ) WITHOUT ROWID""",
        # `arrival` orders incidents as they were first stored. `absorbed` counts repeats that retention removed.
        """CREATE TABLE incidents (
            arrival INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, position REAL NOT NULL, time REAL, end REAL,
            fingerprint TEXT NOT NULL, absorbed INTEGER NOT NULL, mark TEXT NOT NULL
        )""",
        "CREATE INDEX incidents_by_position ON incidents (position)",
        "CREATE INDEX incidents_by_fingerprint ON incidents (fingerprint)",
        "CREATE TABLE reports (arrival INTEGER PRIMARY KEY, incident BLOB NOT NULL, timeline BLOB)",
        "CREATE TABLE memos (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    ),
    (
        # The probe's steps. Mixed into `blocks`, or with each other, they would leave pages half empty.
        """CREATE TABLE step_blocks (
            series TEXT NOT NULL, step INTEGER NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL,
            UNIQUE (series, step, start)
        )""",
        """CREATE TABLE step_summaries (
            series TEXT NOT NULL, step INTEGER NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL,
            UNIQUE (series, step, start)
        )""",
    ),
    (
        # `position` is the start's time, or else when it was first stored. `setup` is equal across plain restarts.
        """CREATE TABLE starts (
            id TEXT PRIMARY KEY, number INTEGER NOT NULL, position REAL NOT NULL, setup TEXT NOT NULL,
            served INTEGER NOT NULL, record BLOB NOT NULL
        )""",
    ),
]


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """All or nothing for a writer; one consistent view for a reader."""
    db.execute("BEGIN")
    with db:
        yield


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def migrate(db: sqlite3.Connection, to_version: int | None = None) -> None:
    """Each step is one transaction, so a kill leaves the store whole at some version."""
    for version in range(pragma(db, "user_version"), len(MIGRATIONS) if to_version is None else to_version):
        with transaction(db):
            for statement in MIGRATIONS[version]:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {version + 1}")

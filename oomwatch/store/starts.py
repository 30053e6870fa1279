"""Each start of the server. Where several databases are given, later ones hold the newer revisions."""

import hashlib
import itertools
import math
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress

from oomwatch.records.codec import from_json, to_json
from oomwatch.records.start import MOST_STARTS, Start, least_telling
from oomwatch.store.packing import pack, unpack
from oomwatch.store.series import is_time

Databases = Sequence[sqlite3.Connection]


def add(db: sqlite3.Connection, start: Start) -> None:
    known = db.execute("SELECT position FROM starts WHERE id = ?", (start.id,)).fetchone()
    position = start.time if start.time is not None and is_time(start.time) else known[0] if known else time.time()
    setup = hashlib.sha256(start.setup.encode()).hexdigest()[:16]
    _put(db, (start.id, start.number, position, setup, start.served, pack(to_json(start))))


def copy(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    for row in source.execute("SELECT * FROM starts ORDER BY number"):
        unpack(row[-1])
        _put(target, row)


def page(databases: Databases, limit: int, before: float | str | None) -> list[Start]:
    """Newest first: before a time, or after the start with that id."""
    by_id = {row[0]: row for db in databases for row in db.execute("SELECT id, number, position, record FROM starts")}
    if isinstance(before, str) and before not in by_id:
        return []
    column, bound = (1, by_id[before][1]) if isinstance(before, str) else (2, math.inf if before is None else before)
    rows = sorted((row for row in by_id.values() if row[column] < bound), key=lambda row: -row[1])
    return list(itertools.islice(filter(None, (_if_understood(row[3]) for row in rows)), limit))


def exists(databases: Databases, id_: str) -> bool:
    return any(db.execute("SELECT 1 FROM starts WHERE id = ?", (id_,)).fetchone() for db in databases)


def size(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT total(length(record)) FROM starts").fetchone()[0])


def drop_one(db: sqlite3.Connection) -> bool:
    rows = db.execute("SELECT id, setup, served FROM starts ORDER BY number").fetchall()
    index = least_telling([(setup, bool(served)) for _, setup, served in rows])
    if index is not None:
        db.execute("DELETE FROM starts WHERE id = ?", rows[index][:1])
    return index is not None


def _put(db: sqlite3.Connection, row: tuple[object, ...]) -> None:
    db.execute("INSERT OR REPLACE INTO starts VALUES (?, ?, ?, ?, ?, ?)", row)
    while db.execute("SELECT count(*) FROM starts").fetchone()[0] > MOST_STARTS:
        drop_one(db)


def _if_understood(record: bytes) -> Start | None:
    """Return None for an undamaged record that this version can't read, such as one with a later release's cause."""
    with suppress(ValueError):
        return from_json(Start, unpack(record))
    return None

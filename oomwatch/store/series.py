"""Rows over time: cheap to append, small at rest, and quick to read over any range.

A row is a JSON array that starts with its time. It waits in `recent` until its minute is past revision. The minute
then becomes one compressed block at step 1, and is summarised into blocks at coarser steps.
"""

import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oomwatch.records.batch import REVISION_SECONDS
from oomwatch.store.packing import dump, load, pack, unpack

Row = Sequence[Any]
BLOCK_SECONDS = 60
# Beyond this, whole seconds no longer fit a float.
MAX_TIME = 2.0**52
_IN_RANGE = "series = ? AND step = ? AND start >= ? AND start < ?"


def is_time(value: float) -> bool:
    return abs(value) <= MAX_TIME


def align(time: float, step: int) -> int:
    return math.floor(time) // step * step


def draining(rows: list[Row]) -> Iterator[Row]:
    """Lets go of each row as it is used."""
    rows.reverse()
    while rows:
        yield rows.pop()


def sealed_until(now: float) -> int:
    """The end of the last minute that is past revision."""
    return align(now - REVISION_SECONDS, BLOCK_SECONDS)


@dataclass(frozen=True)
class Series:
    name: str
    # Tells apart rows of the same time. A row replaces one with the same time and key.
    key: Callable[[Row], str] = lambda row: ""
    # The steps that are kept: 1, then each a multiple of the one before.
    steps: tuple[int, ...] = (1,)
    # The rows that stand for the given ones at a step.
    summarise: Callable[[list[Row], int], list[Row]] = lambda rows, step: rows
    # What is kept of a minute's rows at step 1.
    thin: Callable[[list[Row]], list[Row]] = lambda rows: rows
    # These hold the blocks at step 1, and the coarser ones.
    detail_table: str = "blocks"
    summary_table: str = "blocks"

    def add(self, db: sqlite3.Connection, rows: Iterable[Row]) -> None:
        values = [(self.name, row[0], self.key(row), dump(row)) for row in rows if is_time(row[0])]
        if values:
            db.executemany("INSERT OR REPLACE INTO recent VALUES (?, ?, ?, ?)", values)

    def seal(self, db: sqlite3.Connection, now: float) -> None:
        """Compress the minutes that are past revision, and those that a clock set back has left in the future."""
        for start, end in ((-math.inf, sealed_until(now)), (now + BLOCK_SECONDS, math.inf)):
            query = "SELECT min(time) FROM recent WHERE series = ? AND time >= ? AND time < ?"
            while (time := db.execute(query, (self.name, start, end)).fetchone()[0]) is not None:
                minute = align(time, BLOCK_SECONDS)
                self.merge_minute(db, minute, self.recent(db, minute, minute + BLOCK_SECONDS))

    def merge_minute(self, db: sqlite3.Connection, minute: int, newer: list[Row]) -> None:
        """Rewrite a minute's blocks with `newer` on top of everything that the minute holds."""
        end = minute + BLOCK_SECONDS
        rows = self.newest([*self._block_rows(db, 1, minute, end), *self.recent(db, minute, end), *newer])
        db.execute("DELETE FROM recent WHERE series = ? AND time >= ? AND time < ?", (self.name, minute, end))
        for step in self.steps:
            if step <= BLOCK_SECONDS:
                rows = self.thin(rows) if step == 1 else self.summarise(rows, step)
                self._put(db, step, minute, rows)
        self._roll_up(db, minute)

    def newest(self, rows: Iterable[Row]) -> list[Row]:
        """Return the rows in order of time. Of those with the same time and key, the last one stays."""
        by_key = {(row[0], self.key(row)): row for row in rows}
        return [by_key[key] for key in sorted(by_key)]

    def recent(self, db: sqlite3.Connection, start: float, end: float) -> list[Row]:
        query = "SELECT row FROM recent WHERE series = ? AND time >= ? AND time < ?"
        return [load(text) for (text,) in db.execute(query, (self.name, start, end))]

    def blocks(
        self, db: sqlite3.Connection, step: int, start: float, end: float, newest_first: bool = False
    ) -> Iterator[list[Row]]:
        """The blocks that begin in a range, unpacked one at a time."""
        query = f"SELECT data FROM {self._table(step)} WHERE {_IN_RANGE} ORDER BY start"
        for (data,) in db.execute(f"{query} DESC" if newest_first else query, (self.name, step, start, end)):
            yield unpack(data)

    def sealed(self, db: sqlite3.Connection, start: float, end: float, step: int) -> Iterator[Row]:
        """In order, rows for exactly this range: at `step` where whole blocks fit, and finer towards its edges."""
        if start >= end:
            return
        if step == 1:
            rows = self._block_rows(db, 1, align(start, BLOCK_SECONDS), end)
            yield from (row for row in rows if start <= row[0] < end)
            return
        finer = self.steps[self.steps.index(step) - 1]
        block_seconds = max(step, BLOCK_SECONDS)
        first, last = -align(-start, block_seconds), align(end, block_seconds)
        if first >= last:
            yield from self.sealed(db, start, end, finer)
            return
        yield from self.sealed(db, start, first, finer)
        yield from self._block_rows(db, step, first, last)
        yield from self.sealed(db, last, end, finer)

    def bounds(self, db: sqlite3.Connection, start: float, end: float) -> list[float]:
        """Times that enclose the rows in a range, at most a block too widely; none if it is empty."""
        recent = "SELECT {}(time) FROM recent WHERE series = ? AND time >= ? AND time <= ?"
        sealed = f"""SELECT {{}} FROM {self.detail_table}
                     WHERE series = ? AND step = 1 AND start > ? - {BLOCK_SECONDS} AND start <= ?"""
        queries = (
            recent.format("min"),
            recent.format("max"),
            sealed.format("min(start)"),
            sealed.format(f"max(start) + {BLOCK_SECONDS - 1}"),
        )
        found = (db.execute(query, (self.name, start, end)).fetchone()[0] for query in queries)
        return [time for time in found if time is not None]

    def detail_size(self, db: sqlite3.Connection) -> int:
        query = f"""SELECT (SELECT total(length(data)) FROM {self.detail_table} WHERE series = :name AND step = 1)
                        + (SELECT total(length(row)) FROM recent WHERE series = :name)"""
        return int(db.execute(query, {"name": self.name}).fetchone()[0])

    def delete(self, db: sqlite3.Connection, start: int, end: int) -> None:
        """Remove whole minutes, and their part in the coarser blocks that they shared with others."""
        db.execute("DELETE FROM recent WHERE series = ? AND time >= ? AND time < ?", (self.name, start, end))
        if sum(self._delete_blocks(db, step, start, end) for step in self.steps):
            self._roll_up(db, start)
            self._roll_up(db, end - 1)

    def delete_detail(self, db: sqlite3.Connection, start: int, end: int) -> None:
        """Remove whole minutes at step 1. Their summaries stay."""
        db.execute("DELETE FROM recent WHERE series = ? AND time >= ? AND time < ?", (self.name, start, end))
        self._delete_blocks(db, 1, start, end)

    def _table(self, step: int) -> str:
        return self.detail_table if step == 1 else self.summary_table

    def _delete_blocks(self, db: sqlite3.Connection, step: int, start: int, end: int) -> int:
        return db.execute(f"DELETE FROM {self._table(step)} WHERE {_IN_RANGE}", (self.name, step, start, end)).rowcount

    def _roll_up(self, db: sqlite3.Connection, time: int) -> None:
        for finer, step in zip(self.steps, self.steps[1:], strict=False):
            if step > BLOCK_SECONDS:
                start = align(time, step)
                self._put(db, step, start, self.summarise(list(self._block_rows(db, finer, start, start + step)), step))

    def _block_rows(self, db: sqlite3.Connection, step: int, start: float, end: float) -> Iterator[Row]:
        return (row for block in self.blocks(db, step, start, end) for row in block)

    def _put(self, db: sqlite3.Connection, step: int, start: int, rows: list[Row]) -> None:
        self._delete_blocks(db, step, start, start + 1)
        if rows:
            db.execute(f"INSERT INTO {self._table(step)} VALUES (?, ?, ?, ?)", (self.name, step, start, pack(rows)))

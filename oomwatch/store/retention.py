"""What goes when it is too old, or when there is too much."""

import math
import sqlite3
from collections.abc import Callable
from functools import partial

from oomwatch.records.units import KIB, MIB
from oomwatch.store import incidents, phases, starts, tables
from oomwatch.store.schema import pragma, transaction
from oomwatch.store.series import BLOCK_SECONDS, MAX_TIME, Series, align, sealed_until
from oomwatch.store.steps import STEPS
from oomwatch.store.traces import TRACES

PAGE_BYTES = 4096
# When space runs out, these are the shares of the database that incidents, traces, starts and each second's steps keep.
INCIDENTS_SHARE, TRACES_SHARE, STARTS_SHARE, STEPS_SHARE = 1 / 4, 1 / 16, 1 / 16, 1 / 64
# Making room frees a little more than it must, so that it is seldom needed.
REFILL = 0.98
_BEGINNING, _END = -2 * int(MAX_TIME), 2 * int(MAX_TIME)


class Budget:
    """How the size limit is divided among the files of the data folder."""

    def __init__(self, total_bytes: int) -> None:
        self.report_files_bytes = total_bytes // 8
        # For the write-ahead log. As much again is kept free for the transaction that crosses a limit.
        self.log_bytes = min(max(total_bytes // 16, 192 * KIB), 4 * MIB)
        self.database_bytes = max(total_bytes - self.report_files_bytes - 2 * self.log_bytes, 256 * KIB)


def used_bytes(db: sqlite3.Connection) -> int:
    return (pragma(db, "page_count") - pragma(db, "freelist_count")) * PAGE_BYTES


def expire(db: sqlite3.Connection, before: float) -> None:
    """Incidents and starts have no age limit: they are few, and a clock that leaps ahead must not take them."""
    with transaction(db):
        db.execute("DELETE FROM memos WHERE value = 'null'")
    if before > -MAX_TIME:
        _delete_history(db, _BEGINNING, align(min(before, MAX_TIME), BLOCK_SECONDS))


def make_room(db: sqlite3.Connection, limit: int, now: float) -> None:
    if used_bytes(db) <= limit:
        return
    target = limit * REFILL

    def excess() -> float:
        return used_bytes(db) - target

    shares: list[tuple[Callable[[sqlite3.Connection], int], float, Callable[[sqlite3.Connection], bool]]] = [
        (TRACES.detail_size, TRACES_SHARE, partial(_drop_oldest_detail, TRACES)),
        (STEPS.detail_size, STEPS_SHARE, partial(_drop_oldest_detail, STEPS, before=sealed_until(now))),
        (starts.size, STARTS_SHARE, _drop_start),
        (incidents.size, INCIDENTS_SHARE, _drop_incident),
    ]
    for size, share, drop in shares:
        at_its_share = used_bytes(db) - (size(db) - limit * share)
        while excess() > 0 and used_bytes(db) > at_its_share and drop(db):
            pass
    while excess() > 0 and (
        _drop_history(db, now, excess() / limit)
        or any(_drop_oldest_detail(series, db) for series in (TRACES, STEPS))
        or _drop_incident(db)
    ):
        pass


def release_space(db: sqlite3.Connection, limit: int, pages_at_once: int, most_bytes: int) -> None:
    """Shrink the file to the limit, and by up to `most_bytes` if it is largely empty. Other free pages are reused."""
    far_enough = pragma(db, "page_count") - most_bytes // PAGE_BYTES
    while free := pragma(db, "freelist_count"):
        pages = pragma(db, "page_count")
        if pages * PAGE_BYTES <= limit and (pages <= far_enough or free <= pages // 4 + pages_at_once):
            return
        db.executescript(f"PRAGMA incremental_vacuum({pages_at_once})")
        if pragma(db, "freelist_count") >= free:
            return


def _drop_incident(db: sqlite3.Connection) -> bool:
    with transaction(db):
        return incidents.drop_one(db)


def _drop_start(db: sqlite3.Connection) -> bool:
    with transaction(db):
        return starts.drop_one(db)


def _drop_oldest_detail(series: Series, db: sqlite3.Connection, before: float = MAX_TIME) -> bool:
    if times := series.bounds(db, -MAX_TIME, before - 1):
        oldest = align(min(times), BLOCK_SECONDS)
        with transaction(db):
            series.delete_detail(db, oldest, oldest + _stride((max(times) - oldest) * (1 - REFILL)))
    return bool(times)


def _drop_history(db: sqlite3.Connection, now: float, fraction: float) -> bool:
    """Drop minutes dated in the future (the clock was set back), or else the oldest. The present minute stays."""
    present = align(now, BLOCK_SECONDS)
    for start, end in ((present + 2 * BLOCK_SECONDS, _END), (_BEGINNING, present)):
        if found := tables.bounds([db], start, math.nextafter(end, start)):
            first = align(found[0], BLOCK_SECONDS)
            changes = db.total_changes
            _delete_history(db, first, min(first + _stride((found[1] - first) * fraction / 2), end))
            if db.total_changes > changes:
                return True
    return False


def _stride(seconds: float) -> int:
    """Round up to whole minutes, and to an hour at most: with gaps, time is a poor guide to the bytes freed."""
    return min(align(seconds, BLOCK_SECONDS) + BLOCK_SECONDS, 3600)


def _delete_history(db: sqlite3.Connection, start: int, end: int) -> None:
    with transaction(db):
        for series in tables.ALL_SERIES:
            series.delete(db, start, end)
        phases.cut_out(db, start, end)

"""Peaks as rows, and thinned for long ranges so that the greatest stay."""

import itertools
import math
import sqlite3
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter, itemgetter

from oomwatch.records.timeline import Peak
from oomwatch.store.series import Row, Series

# Stored rows go by position, so a new field of Peak is appended.
FIELDS = [field.name for field in fields(Peak)]
TIME, MEMORY, UUID, USED, RISE, KV_USAGE, WORKING = (
    FIELDS.index(name) for name in ("time", "memory", "uuid", "used_bytes", "rise_bytes", "kv_usage", "working_bytes")
)
PEAKS_PER_BLOCK = 24
MAX_PEAKS = 1000
# A long range is thinned in this many parts, so that one busy day doesn't crowd out the rest.
PARTS = 40

to_row = attrgetter(*FIELDS)


def from_row(row: Row) -> Peak:
    return Peak(*(sys.intern(value) if isinstance(value, str) else value for value in row))  # type: ignore[arg-type]


def greatest(rows: Iterable[Row], limit: int) -> list[Row]:
    """Pick `limit` rows in turn from each memory and GPU. The highest and the steepest of each always stay."""
    rows = list(rows)
    if len(rows) <= limit:
        return rows
    by_memory: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        by_memory.setdefault((row[MEMORY], row[UUID]), []).append(row)
    rankings = [sorted(group, key=size, reverse=True) for size in (_height, _rise) for group in by_memory.values()]
    kept: dict[int, Row] = {}
    for turn, row in enumerate(itertools.chain.from_iterable(itertools.zip_longest(*rankings))):
        if turn >= len(rankings) and len(kept) >= limit:
            break
        if row is not None:
            kept[id(row)] = row
    return sorted(kept.values(), key=itemgetter(TIME))


PEAKS = Series(
    "peaks",
    key=lambda row: ascii((row[MEMORY], row[UUID])),
    steps=(1, 60, 600),
    summarise=lambda rows, step: greatest(rows, PEAKS_PER_BLOCK),
)


def read(databases: Sequence[sqlite3.Connection], start: float, end: float, exact: bool) -> list[Peak]:
    """From `start` to `end` inclusive. Later databases hold the newer rows."""
    end = math.nextafter(end, math.inf)
    if exact:
        # Minute by minute, so that only the result is ever held whole.
        return [
            peak for first, last in _parts(start, end, 60) for peak in map(from_row, _rows(databases, first, last, 1))
        ]
    step = 60 if end - start < 600 * PARTS * 4 else 600
    parts = _parts(start, end, step * math.ceil((end - start) / (PARTS - 1) / step))
    thinned = [greatest(_rows(databases, first, last, step), MAX_PEAKS // 4) for first, last in parts]
    limit = _fair_share([len(part) for part in thinned], MAX_PEAKS)
    return [from_row(row) for part in thinned for row in greatest(part, limit)]


def _parts(start: float, end: float, seconds: int) -> Iterable[tuple[float, float]]:
    cuts = range((math.floor(start) // seconds + 1) * seconds, math.ceil(end), seconds)
    return itertools.pairwise([start, *cuts, end])


def _rows(databases: Sequence[sqlite3.Connection], start: float, end: float, step: int) -> list[Row]:
    return PEAKS.newest(
        row for db in databases for row in (*PEAKS.sealed(db, start, end, step), *PEAKS.recent(db, start, end))
    )


def _fair_share(sizes: list[int], total: int) -> int:
    """The largest allowance for each part under which all of them stay within `total`."""
    for taken, size in enumerate(sorted(sizes)):
        share = total // (len(sizes) - taken)
        if size > share:
            return share
        total -= size
    return max(sizes)


def _height(row: Row) -> tuple[float, int]:
    return (row[KV_USAGE] or 0 if row[MEMORY] == "kv" else 0), row[USED] or 0


def _rise(row: Row) -> int:
    # Rows from before the probe are shorter.
    return max(filter(None, (row[RISE], *row[WORKING : WORKING + 1])), default=0)

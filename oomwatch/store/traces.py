"""Full-resolution traces as rows: [first time, uuid, gpu, points]."""

import itertools
import sqlite3
from collections.abc import Iterator, Sequence

from oomwatch.records.timeline import Trace
from oomwatch.store.series import Row, Series

# A trace is filed under its first point, so a range is searched from this much earlier.
LOOK_BACK_SECONDS = 600
MAX_POINTS = 5000

TRACES = Series("traces", key=lambda row: ascii(row[1]))


def to_row(trace: Trace) -> Row:
    return [trace.points[0][0], trace.uuid, trace.gpu, trace.points]


def from_row(row: Row) -> Trace:
    _, uuid, gpu, points = row
    return Trace(gpu, uuid, [(time, used) for time, used in points])


def read(databases: Sequence[sqlite3.Connection], start: float, end: float) -> list[Trace]:
    """The newest traces that touch the range, whole, until they have MAX_POINTS."""
    found: dict[tuple[float, str], Trace] = {}
    count = 0
    for row in _newest_first(databases, start - LOOK_BACK_SECONDS, end):
        first, uuid, _, points = row
        if first <= end and (points[-1][0] or first) >= start and (first, uuid) not in found:
            found[first, uuid] = from_row(row)
            count += len(points)
            if count >= MAX_POINTS:
                break
    return [found[key] for key in sorted(found)]


def _newest_first(databases: Sequence[sqlite3.Connection], start: float, end: float) -> Iterator[Row]:
    for db in reversed(databases):
        sealed = TRACES.blocks(db, 1, start, end + 1, newest_first=True)
        for rows in itertools.chain([TRACES.recent(db, start, end + 1)], sealed):
            yield from reversed(rows)

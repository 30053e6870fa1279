"""Phase spans. They never overlap: a span takes its time from whatever was stored there."""

import sqlite3
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from oomwatch.records.timeline import PhaseSpan, Sample
from oomwatch.store.series import is_time

MAX_SPANS = 2000

_OVERLAPPING = """
    SELECT start, end, phase, stage FROM phases
    WHERE start >= coalesce((SELECT max(start) FROM phases WHERE start <= :start), :start)
      AND start < :end AND end > :start
    ORDER BY start LIMIT :limit
"""


def add(db: sqlite3.Connection, span: PhaseSpan) -> None:
    if not (is_time(span.start) and is_time(span.end)):
        return
    db.execute("DELETE FROM phases WHERE start = ?", (span.start,))
    if span.end > span.start:
        cut_out(db, span.start, span.end)
        _insert(db, span)


def cut_out(db: sqlite3.Connection, start: float, end: float) -> None:
    """Leave no span between two times. Only the spans at the two edges can reach beyond them."""
    query = "SELECT start, end, phase, stage FROM phases WHERE start < ? ORDER BY start DESC LIMIT 1"
    last = db.execute(query, (end,)).fetchone()
    if last is None or last[1] <= start:
        return
    db.execute("DELETE FROM phases WHERE start >= ? AND start < ?", (start, end))
    db.execute(
        "UPDATE phases SET end = :start WHERE start = (SELECT max(start) FROM phases WHERE start < :start) "
        "AND end > :start",
        {"start": start},
    )
    if last[1] > end:
        _insert(db, PhaseSpan(end, *last[1:]))


def stored(db: sqlite3.Connection, start: float, end: float, limit: int = -1) -> list[PhaseSpan]:
    rows = db.execute(_OVERLAPPING, {"start": start, "end": end, "limit": limit})
    return [PhaseSpan(first, last, sys.intern(phase), stage) for first, last, phase, stage in rows]  # type: ignore[arg-type]


def bounds(db: sqlite3.Connection, start: float, end: float) -> list[float]:
    query = "SELECT end FROM phases WHERE start < ? ORDER BY start DESC LIMIT 1"
    first = stored(db, start, end, limit=1)
    return [first[0].start, db.execute(query, (end,)).fetchone()[0]] if first else []


def read(databases: Sequence[sqlite3.Connection], start: float, end: float, exact: bool) -> list[PhaseSpan] | None:
    """Return the spans cut to the range; unless `exact`, None if they are too many. Later databases are newer."""
    spans: list[PhaseSpan] = []
    for db in databases:
        newer = stored(db, start, end, limit=-1 if exact else MAX_SPANS + 1)
        if newer:
            spans = [*_clip(spans, start, newer[0].start), *_clip(newer, start, end), *_clip(spans, newer[-1].end, end)]
        if not exact and max(len(newer), len(spans)) > MAX_SPANS:
            return None
    return spans


def from_samples(samples: list[Sample], step: int, end: float) -> list[PhaseSpan]:
    """Return spans that give each step the phase that filled most of it."""
    spans: list[PhaseSpan] = []
    for sample in samples:
        until = min((sample.time // step + 1) * step, end)
        if spans and spans[-1].phase == sample.phase and spans[-1].end >= sample.time:
            spans[-1] = replace(spans[-1], end=until)
        elif until > sample.time:
            spans.append(PhaseSpan(sample.time, until, sample.phase))
    return spans


def _clip(spans: list[PhaseSpan], start: float, end: float) -> Iterable[PhaseSpan]:
    for span in spans:
        if start <= span.start and span.end <= end:
            yield span
        elif max(span.start, start) < min(span.end, end):
            yield replace(span, start=max(span.start, start), end=min(span.end, end))


def _insert(db: sqlite3.Connection, span: PhaseSpan) -> None:
    db.execute("INSERT OR REPLACE INTO phases VALUES (?, ?, ?, ?)", (span.start, span.end, span.phase, span.stage))

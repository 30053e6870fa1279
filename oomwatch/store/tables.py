"""Whole batches into a database, and whole timelines out of one or several."""

import math
import sqlite3
from collections.abc import Sequence

from oomwatch.records.batch import Batch
from oomwatch.records.timeline import Timeline
from oomwatch.store import incidents, peaks, phases, samples, starts, steps, traces
from oomwatch.store.packing import dump, load
from oomwatch.store.schema import transaction
from oomwatch.store.series import BLOCK_SECONDS, MAX_TIME, align, is_time

ALL_SERIES = (samples.SAMPLES, peaks.PEAKS, traces.TRACES, steps.STEPS)
# Up to an hour, with room for the rounding of its edges, every phase, peak and trace is given.
EXACT_SECONDS = 3600 + 2 * BLOCK_SECONDS


def write(db: sqlite3.Connection, batch: Batch, seal_at: float | None) -> None:
    with transaction(db):
        samples.SAMPLES.add(db, map(samples.to_row, batch.samples))
        peaks.PEAKS.add(db, map(peaks.to_row, batch.peaks))
        traces.TRACES.add(db, (traces.to_row(trace) for trace in batch.traces if trace.points))
        steps.STEPS.add(db, (steps.to_row(step) for step in batch.steps if is_time(step.time)))
        for span in batch.phases:
            phases.add(db, span)
        for report in batch.reports:
            incidents.add(db, report)
        for start in batch.starts:
            starts.add(db, start)
        for key, value in batch.memos.items():
            # A removed memo stays as null until the next pruning, so that it can hide one in an older database.
            db.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, dump(value)))
        if seal_at is not None:
            for series in ALL_SERIES:
                series.seal(db, seal_at)


def copy_lasting_records(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    # Memos come last: the log's cursor must never be ahead of the incidents.
    for id_ in incidents.ids(source):
        with transaction(target):
            incidents.copy(source, target, id_)
    with transaction(target):
        starts.copy(source, target)
    copy_memos(source, target)


def copy_memos(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    with transaction(target):
        for key, value in source.execute("SELECT key, value FROM memos"):
            target.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, dump(load(value))))


def copy_history(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Copy in small transactions, which keep the write-ahead log short. Copying again does no harm."""
    for series in ALL_SERIES:
        for rows in series.blocks(source, 1, -math.inf, math.inf):
            with transaction(target):
                series.merge_minute(target, align(rows[0][0], BLOCK_SECONDS), rows)
        with transaction(target):
            series.add(target, series.recent(source, -math.inf, math.inf))
    with transaction(target):
        for span in phases.stored(source, -math.inf, math.inf):
            phases.add(target, span)


def memo(databases: Sequence[sqlite3.Connection], key: str) -> str | None:
    for db in reversed(databases):
        if row := db.execute("SELECT value FROM memos WHERE key = ?", (key,)).fetchone():
            value: str | None = load(row[0])
            return value
    return None


def bounds(databases: Sequence[sqlite3.Connection], start: float, end: float) -> tuple[float, float] | None:
    """The part of a range that holds anything."""
    start, end = max(start, -MAX_TIME), min(end, MAX_TIME)
    if not start <= end:
        return None
    times = [time for db in databases for series in ALL_SERIES for time in series.bounds(db, math.floor(start), end)]
    times += [time for db in databases for time in phases.bounds(db, start, end)]
    return (max(start, min(times)), min(end, max(times) + 1)) if times else None


def timeline(databases: Sequence[sqlite3.Connection], start: float, end: float, max_samples: int) -> Timeline:
    result = Timeline(start, end, incidents=incidents.marks(databases, start, end))
    # The detail follows what is recorded, not what was asked for: a week's range over ten minutes is exact.
    first, last = bounds(databases, start, end) or (0, -1)
    exact = last - first <= EXACT_SECONDS
    if exact:
        result.traces = traces.read(databases, start, end)
    if first <= last:
        step = result.step_seconds = samples.choose_step(first, last, max_samples)
        result.samples = samples.read(databases, math.floor(first), math.floor(last) + 1, step)
        result.peaks = peaks.read(databases, first, last, exact)
        result.steps = steps.read(databases, first, last, step)
        spans = phases.read(databases, first, last, exact)
        result.phases = phases.from_samples(result.samples, step, last) if spans is None else spans
    return result

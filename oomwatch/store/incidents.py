"""Incidents with their own timelines. Where several databases are given, later ones hold the newer revisions."""

import heapq
import itertools
import math
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from oomwatch.records.codec import from_json, to_json
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import IncidentMark, Timeline, mark_of
from oomwatch.store import peaks, samples, steps, traces
from oomwatch.store.packing import dump, load, pack, unpack
from oomwatch.store.series import draining, is_time

T = TypeVar("T")
Databases = Sequence[sqlite3.Connection]

MAX_MARKS = 500


def add(db: sqlite3.Connection, report: PostMortem) -> None:
    incident = report.incident
    began, ended = (value if value is not None and is_time(value) else None for value in (incident.time, incident.end))
    known = db.execute("SELECT arrival, position, absorbed FROM incidents WHERE id = ?", (incident.id,)).fetchone()
    arrival, position, absorbed = known or (_next_arrival(db), time.time(), 0)
    position = position if began is None else began
    mark = replace(mark_of(incident), time=began, end=ended)
    db.execute(
        "INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (arrival, incident.id, position, began, ended, incident.fingerprint, absorbed, dump(to_json(mark))),
    )
    db.execute(
        "INSERT INTO reports VALUES (?, ?, ?) ON CONFLICT (arrival) "
        "DO UPDATE SET incident = excluded.incident, timeline = coalesce(excluded.timeline, timeline)",
        (arrival, pack(to_json(incident)), None if report.timeline is None else _pack_timeline(report.timeline)),
    )


def ids(db: sqlite3.Connection) -> list[str]:
    return [id_ for (id_,) in db.execute("SELECT id FROM incidents ORDER BY arrival")]


def copy(source: sqlite3.Connection, target: sqlite3.Connection, id_: str) -> None:
    """Copy an incident as it is stored, if `source` has it and it is whole."""
    entry = source.execute("SELECT * FROM incidents WHERE id = ?", (id_,)).fetchone()
    report = entry and source.execute("SELECT * FROM reports WHERE arrival = ?", entry[:1]).fetchone()
    if report:
        load(entry[-1])
        for blob in filter(None, report[1:]):
            unpack(blob)
        _delete(target, id_)
        target.execute("INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", entry)
        target.execute("INSERT OR REPLACE INTO reports VALUES (?, ?, ?)", report)


def _place(databases: Databases, id_: str) -> tuple[float, int] | None:
    """Where an incident stands in the order of `page`."""
    for db in reversed(databases):
        if row := db.execute("SELECT position, arrival FROM incidents WHERE id = ?", (id_,)).fetchone():
            return row[0], row[1]
    return None


def page(databases: Databases, limit: int, before: float | str | None) -> list[Incident]:
    """Newest first: before a time, or after the incident with that id."""
    bound = _place(databases, before) if isinstance(before, str) else (math.inf if before is None else before, 0)
    if bound is None:
        return []
    query = """SELECT position, arrival, id FROM incidents WHERE (position, arrival) < (?, ?)
               ORDER BY position DESC, arrival DESC"""
    newer_ids = [{id_ for newer in databases[index + 1 :] for id_ in ids(newer)} for index in range(len(databases))]
    with ExitStack() as stack:
        cursors = [stack.enter_context(closing(db.execute(query, bound))) for db in databases]
        rows = heapq.merge(*map(_without, cursors, newer_ids), reverse=True)
        found = (_column(databases, id_, "incident", _unpack_incident) for _, _, id_ in rows)
        return list(itertools.islice(filter(None, found), limit))


def report(databases: Databases, id_: str, with_timeline: bool) -> PostMortem | None:
    incident = _column(databases, id_, "incident", _unpack_incident)
    if incident is None:
        return None
    return PostMortem(incident, _column(databases, id_, "timeline", _unpack_timeline) if with_timeline else None)


def marks(databases: Databases, start: float, end: float) -> list[IncidentMark]:
    """Oldest first. An episode without an end lasts until the next incident: a killed daemon never closes it."""
    query = """SELECT id, mark FROM incidents WHERE position <= :end AND time IS NOT NULL AND (
                   position >= :start OR end >= :start
                   OR end IS NULL AND position = (SELECT max(position) FROM incidents WHERE position < :start)
               ) ORDER BY position DESC, arrival DESC LIMIT :limit"""
    bounds = {"start": start, "end": end, "limit": MAX_MARKS}
    by_id = {id_: mark for db in databases for id_, mark in db.execute(query, bounds).fetchall()[::-1]}
    found = (_if_understood(partial(from_json, IncidentMark), load(mark)) for mark in by_id.values())
    lasting = (mark for mark in found if mark and (mark.end or not mark.fatal or (mark.time or 0) >= start))
    return sorted(lasting, key=lambda mark: mark.time or 0)[-MAX_MARKS:]


def repeats(databases: Databases, fingerprint: str) -> tuple[int, float | None]:
    query = "SELECT id, absorbed, time FROM incidents WHERE fingerprint = ?"
    by_id = {row[0]: row for db in databases for row in db.execute(query, (fingerprint,))}
    times = (began for _, _, began in by_id.values() if began is not None)
    return sum(1 + absorbed for _, absorbed, _ in by_id.values()), min(times, default=None)


def size(db: sqlite3.Connection) -> int:
    query = "SELECT total(length(incident)) + total(length(timeline)) + 400 * count(*) FROM reports"
    return int(db.execute(query).fetchone()[0])


def drop_one(db: sqlite3.Connection) -> bool:
    """Remove the incident that says least, so that a crash loop can't push out the others. The last always stays."""
    count = db.execute("SELECT count(*) FROM incidents").fetchone()[0]
    if count < 2:
        return False
    victim = db.execute(
        """SELECT id, fingerprint, absorbed FROM (SELECT * FROM incidents ORDER BY arrival LIMIT ?) AS old
           WHERE fingerprint != ''
             AND arrival > (SELECT min(arrival) FROM incidents WHERE fingerprint = old.fingerprint)
             AND arrival < (SELECT max(arrival) FROM incidents WHERE fingerprint = old.fingerprint)
           LIMIT 1""",
        (count * 3 // 4,),
    ).fetchone()
    oldest = "SELECT id, fingerprint, absorbed FROM incidents ORDER BY arrival LIMIT 1"
    id_, fingerprint, absorbed = victim or db.execute(oldest).fetchone()
    _delete(db, id_)
    db.execute(
        "UPDATE incidents SET absorbed = absorbed + ? "
        "WHERE arrival = (SELECT min(arrival) FROM incidents WHERE fingerprint = ?)",
        (absorbed + 1, fingerprint),
    )
    return True


def _without(rows: Iterable[tuple[float, int, str]], unwanted: set[str]) -> Iterable[tuple[float, int, str]]:
    return (row for row in rows if row[2] not in unwanted)


def _delete(db: sqlite3.Connection, id_: str) -> None:
    db.execute("DELETE FROM reports WHERE arrival = (SELECT arrival FROM incidents WHERE id = ?)", (id_,))
    db.execute("DELETE FROM incidents WHERE id = ?", (id_,))


def _next_arrival(db: sqlite3.Connection) -> int:
    """Return a number that always rises. It follows the clock, so that it orders incidents across databases."""
    last: int = db.execute("SELECT coalesce(max(arrival), 0) FROM incidents").fetchone()[0]
    return max(time.time_ns(), last + 1)


def _column(databases: Databases, id_: str, column: str, read: Callable[[bytes], T]) -> T | None:
    query = f"SELECT {column} FROM reports WHERE arrival = (SELECT arrival FROM incidents WHERE id = ?)"
    for db in reversed(databases):
        row = db.execute(query, (id_,)).fetchone()
        if row and row[0] is not None:
            return _if_understood(read, row[0])
    return None


def _if_understood(read: Callable[[Any], T], stored: object) -> T | None:
    """Return None for an undamaged record that this version can't read, such as one with a later release's cause."""
    try:
        return read(stored)
    except ValueError:
        return None


def _unpack_incident(data: bytes) -> Incident:
    return from_json(Incident, unpack(data))


def _pack_timeline(timeline: Timeline) -> bytes:
    """As rows, which take a fraction of the memory of JSON objects."""
    return pack(
        {
            **to_json(replace(timeline, samples=[], peaks=[], traces=[], steps=[])),
            "samples": [samples.to_row(sample) for sample in timeline.samples],
            "peaks": [peaks.to_row(peak) for peak in timeline.peaks],
            "traces": [traces.to_row(trace) for trace in timeline.traces if trace.points],
            "steps": [steps.to_row(step) for step in timeline.steps],
        }
    )


def _unpack_timeline(data: bytes) -> Timeline:
    value = unpack(data)
    return replace(
        from_json(Timeline, value | {"samples": [], "peaks": [], "traces": [], "steps": []}),
        samples=[samples.from_row(row) for row in draining(value["samples"])],
        peaks=[peaks.from_row(row) for row in draining(value["peaks"])],
        traces=[traces.from_row(row) for row in draining(value["traces"])],
        steps=[steps.from_row(row) for row in draining(value.get("steps", []))],
    )

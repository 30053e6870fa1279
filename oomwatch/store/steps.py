"""The probe's steps as rows, thinned so that the largest stay, with their requests."""

import heapq
import itertools
import math
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from operator import attrgetter, itemgetter

from oomwatch.records.step import Request, Step
from oomwatch.store.series import BLOCK_SECONDS, Row, Series, align, draining

# A row is [its whole second, requests, *FIELDS]. Stored rows go by position, so new fields are appended.
FIELDS = ("phase", "working_bytes", "time", "gpu", "prefill_tokens", "decode_tokens", "uuid", "rank", "seconds", "work")
REQUESTS, PHASE, WORKING, TIME = 1, 2, 3, 4
# Requests are most of a step's size. So many steps of each phase keep them all, and the others only the costliest.
WHOLE_IN_A_MINUTE, WHOLE_IN_A_TIMELINE = 5, 25

_fields, _request_fields = attrgetter(*FIELDS), attrgetter(*(field.name for field in fields(Request)))


def to_row(step: Step) -> Row:
    return [math.floor(step.time), [_request_row(request) for request in step.requests], *_fields(step)]


def from_row(row: Row) -> Step:
    _, requests, *values = row
    interned = (sys.intern(value) if isinstance(value, str) else value for value in values)
    return Step(requests=[Request(*request) for request in requests], **dict(zip(FIELDS, interned, strict=False)))  # type: ignore[arg-type]


def largest(rows: Iterable[Row], step: int) -> Iterator[Row]:
    """The largest row of each phase in each step. `rows` are in order of time."""
    for _, group in itertools.groupby(rows, lambda row: align(row[0], step)):
        by_phase = {row[PHASE]: row for row in sorted(group, key=itemgetter(WORKING))}
        yield from sorted(by_phase.values(), key=itemgetter(0, TIME))


def with_fewer_requests(rows: Iterable[Row], whole: int) -> list[Row]:
    """Leave all requests to the `whole` largest rows of each phase. Only those are ever held whole."""
    kept: list[Row] = []
    heaps: dict[str, list[tuple[int, int]]] = {}
    for index, row in enumerate(rows):
        kept.append(row)
        heap = heaps.setdefault(row[PHASE], [])
        heapq.heappush(heap, (row[WORKING], index))
        if len(heap) > whole:
            _, least = heapq.heappop(heap)
            second, requests, *values = kept[least]
            kept[least] = [second, requests[:1], *values]
    return kept


STEPS = Series(
    "steps",
    key=itemgetter(PHASE),
    steps=(1, BLOCK_SECONDS, 600),
    summarise=lambda rows, step: list(largest(rows, step)),
    thin=lambda rows: with_fewer_requests(rows, WHOLE_IN_A_MINUTE),
    detail_table="step_blocks",
    summary_table="step_summaries",
)


def read(databases: Sequence[sqlite3.Connection], start: float, end: float, step: int) -> list[Step]:
    """From `start` to `end` inclusive."""
    first, last = math.floor(start), math.floor(end) + 1
    stored_step = max(stored for stored in STEPS.steps if step % stored == 0)
    parts: list[Iterable[Row]] = []
    for db in databases:
        if stored_step == 1:
            # A minute's largest steps outlast the others.
            parts.append(
                itertools.chain.from_iterable(STEPS.blocks(db, BLOCK_SECONDS, align(first, BLOCK_SECONDS), last))
            )
        parts += [STEPS.sealed(db, first, last, stored_step), STEPS.recent(db, first, last)]
    rows = (row for row in heapq.merge(*parts, key=itemgetter(0)) if start <= row[TIME] <= end)
    return [from_row(row) for row in draining(with_fewer_requests(largest(rows, step), WHOLE_IN_A_TIMELINE))]


def _request_row(request: Request) -> Row:
    """Without the unset options at its end."""
    row = list(_request_fields(request))
    while row[-1] is None:
        row.pop()
    return row

"""Samples as rows, and merged into longer steps without losing an extreme."""

import heapq
import itertools
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from oomwatch.records.timeline import SUMMED, GpuSample, Sample, total_seconds
from oomwatch.store.series import Row, Series, align

# A row is [time, phase, GPUs, *FIGURES]. A merged row has seconds by phase in place of the phase.
# Stored rows go by position, so new fields are appended.
FIGURES = (
    "prefill_share",
    "kv_usage",
    "running",
    "waiting",
    "host_bytes",
    "host_limit_bytes",
    "weights_bytes",
    "kv_pool_bytes",
    "prefill_seconds",
    "decode_seconds",
)
GPU_FIELDS = ("gpu", "uuid", "min_bytes", "max_bytes", "total_bytes", "other_bytes")
ROUND_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300)
COARSEST_STEP = 600

_figures, _gpu_fields, _time = attrgetter(*FIGURES), attrgetter(*GPU_FIELDS), itemgetter(0)


def to_row(sample: Sample) -> Row:
    return [sample.time, sample.phase, [_gpu_fields(gpu) for gpu in sample.gpus], *_figures(sample)]


def from_row(row: Row) -> Sample:
    time, phase, gpus, *figures = row
    return Sample(
        time=time,
        phase=sys.intern(phase if isinstance(phase, str) else max(phase, key=phase.get)),  # type: ignore[arg-type]
        # One string a GPU instead of one a row: they would be a third of a timeline's memory.
        gpus=[GpuSample(index, sys.intern(uuid), *sizes) for index, uuid, *sizes in gpus],
        **dict(zip(FIGURES, figures, strict=False)),
    )


def merge(rows: Iterable[Row], step: int) -> Iterator[Row]:
    """One row for each step that has any. `rows` are in order of time."""
    for start, group in itertools.groupby(rows, lambda row: align(row[0], step)):
        _, phases, gpus, *figures = itertools.zip_longest(*group)
        merged = (
            total_seconds(values) if name in SUMMED else _extreme(max, values)
            for name, values in zip(FIGURES, figures, strict=False)
        )
        yield [start, _seconds_by_phase(phases), _merge_gpus(gpus), *merged]


SAMPLES = Series("samples", steps=(1, 10, 60, COARSEST_STEP), summarise=lambda rows, step: list(merge(rows, step)))


def choose_step(start: float, end: float, max_samples: int) -> int:
    """The shortest round step at which the range has at most `max_samples`."""
    least = int((end - start) / max_samples / COARSEST_STEP) + 1
    steps = itertools.chain(ROUND_STEPS, (COARSEST_STEP * (least + 2**power - 1) for power in range(64)))
    return next((step for step in steps if align(end, step) - align(start, step) < max_samples * step), 2**63)


def read(databases: Sequence[sqlite3.Connection], start: int, end: int, step: int) -> list[Sample]:
    """The seconds from `start` up to `end`, in steps. Later databases hold the newer rows."""
    stored_step = max(stored for stored in SAMPLES.steps if step % stored == 0)
    parts = [
        part
        for db in databases
        for part in (SAMPLES.sealed(db, start, end, stored_step), SAMPLES.recent(db, start, end))
    ]
    rows = heapq.merge(*parts, key=_time)
    steps = (list(same)[-1] for _, same in itertools.groupby(rows, _time)) if step == 1 else merge(rows, step)
    found = [from_row(row) for row in steps]
    if found:
        found[0].time = max(found[0].time, start)
    return found


def _seconds_by_phase(phases: Iterable[str | dict[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for entry in phases:
        for phase, seconds in [(entry, 1)] if isinstance(entry, str) else entry.items():
            total[phase] = total.get(phase, 0) + seconds
    return total


def _merge_gpus(gpu_lists: Iterable[list[Row]]) -> list[Row]:
    by_uuid: dict[str, list[Row]] = {}
    for gpu in itertools.chain.from_iterable(gpu_lists):
        by_uuid.setdefault(gpu[1], []).append(gpu)
    merged: list[Row] = []
    for uuid, readings in by_uuid.items():
        indexes, _, least, *others = itertools.zip_longest(*readings)
        merged.append([indexes[-1], uuid, _extreme(min, least), *(_extreme(max, values) for values in others)])
    return merged


def _extreme(pick: Callable[..., Any], values: Sequence[Any]) -> Any:
    if None in values:
        return pick((value for value in values if value is not None), default=None)
    return pick(values)

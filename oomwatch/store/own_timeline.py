"""The timeline that an incident keeps for itself. Rows take a fraction of the memory of JSON objects."""

from collections.abc import Iterator
from dataclasses import replace

from oomwatch.records.codec import from_json, to_json
from oomwatch.records.timeline import Timeline
from oomwatch.store import peaks, samples, traces
from oomwatch.store.packing import pack, unpack
from oomwatch.store.series import Row


def pack_timeline(timeline: Timeline) -> bytes:
    return pack(
        {
            **to_json(replace(timeline, samples=[], peaks=[], traces=[])),
            "samples": [samples.to_row(sample) for sample in timeline.samples],
            "peaks": [peaks.to_row(peak) for peak in timeline.peaks],
            "traces": [traces.to_row(trace) for trace in timeline.traces if trace.points],
        }
    )


def unpack_timeline(data: bytes) -> Timeline:
    """Raises ValueError where it has words that this version doesn't know."""
    value = unpack(data)
    return replace(
        from_json(Timeline, value | {"samples": [], "peaks": [], "traces": []}),
        samples=[samples.from_row(row) for row in _draining(value["samples"])],
        peaks=[peaks.from_row(row) for row in _draining(value["peaks"])],
        traces=[traces.from_row(row) for row in _draining(value["traces"])],
    )


def _draining(rows: list[Row]) -> Iterator[Row]:
    """Lets go of each row as it is used."""
    rows.reverse()
    while rows:
        yield rows.pop()

"""Time that survives a jump of the wall clock.

The analysis runs on a steady clock, so that no jump opens or closes anything. Records get the wall clock's time as
they leave it, so that they line up with logs and dashboards.
"""

import time
from dataclasses import replace

from oomwatch.records.batch import Batch
from oomwatch.records.incident import Incident
from oomwatch.records.start import Start

# Smaller differences are left alone: whole-second samples would only collide.
JUMP_SECONDS = 2


class SteadyClock:
    """Unix time as of its creation, moving at a steady rate from there."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        # What the wall clock is ahead by, in whole seconds.
        self.skew = 0

    def now(self) -> float:
        return time.monotonic() + self._offset

    def follow_wall(self) -> bool:
        """Return whether the wall clock has jumped."""
        before, wall, after = self.now(), time.time(), self.now()
        # A thread that was held up between the readings proves nothing.
        if after - before > 0.1 or abs(wall - after - self.skew) < JUMP_SECONDS:
            return False
        self.skew = round(wall - after)
        return True


def shift_timeline(batch: Batch, seconds: int) -> Batch:
    if not seconds:
        return batch
    return replace(
        batch,
        samples=[replace(sample, time=sample.time + seconds) for sample in batch.samples],
        phases=[replace(span, start=span.start + seconds, end=span.end + seconds) for span in batch.phases],
        peaks=[replace(peak, time=peak.time + seconds) for peak in batch.peaks],
        steps=[replace(step, time=step.time + seconds) for step in batch.steps],
        traces=[replace(trace, points=[(at + seconds, used) for at, used in trace.points]) for trace in batch.traces],
        starts=[_shift_start(start, seconds) for start in batch.starts],
    )


def _shift_start(start: Start, seconds: int) -> Start:
    peak = start.worst_peak and replace(start.worst_peak, time=_shifted(start.worst_peak.time, seconds))
    return replace(start, time=_shifted(start.time, seconds), end=_shifted(start.end, seconds), worst_peak=peak)


def shift_incident(incident: Incident, seconds: int) -> Incident:
    events = [replace(event, time=_shifted(event.time, seconds)) for event in incident.events]
    return replace(incident, time=_shifted(incident.time, seconds), end=_shifted(incident.end, seconds), events=events)


def _shifted(at: float | None, seconds: int) -> float | None:
    return None if at is None else at + seconds

"""Telling a creep from a staircase that has levelled off."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from oomwatch.records.case import Trend
from oomwatch.records.units import MIB

CREEP_WINDOWS = (300, 1800, 3 * 3600, 24 * 3600)
PARTS = 5
LEAST_GROWTH_BYTES = 128 * MIB
# A slope says little about a time much further away than it was measured over.
FARTHEST_FORECAST_WINDOWS = 50
# The work isn't steady if the batches at the end are this much larger than at the start.
STEADY_WORK = 1.25


@dataclass(slots=True)
class _Point:
    time: float
    least_bytes: float
    most_running: int


class Series:
    """A day of one figure, in two resolutions. Each point keeps its least value, so spikes are no growth."""

    def __init__(self) -> None:
        self._fine: deque[_Point] = deque(maxlen=190)
        self._coarse: deque[_Point] = deque(maxlen=150)

    def add(self, time: float, used_bytes: float, running: int = 0) -> None:
        for points, seconds in ((self._fine, 10), (self._coarse, 600)):
            if points and time - points[-1].time < seconds:
                last = points[-1]
                last.least_bytes, last.most_running = min(last.least_bytes, used_bytes), max(last.most_running, running)
            else:
                points.append(_Point(time, used_bytes, running))

    def trend(
        self,
        what: Literal["gpu", "host", "shm", "neighbour"],
        gpu: int | None,
        now: float,
        room: float | None,
        windows: tuple[int, ...] = CREEP_WINDOWS,
    ) -> Trend | None:
        """Return the trend over the shortest window in which use rose from each part to the next, and hardly slowed."""
        for window in windows:
            points = self._fine if window <= 1800 else self._coarse
            rate = _steady_rate([point for point in points if point.time > now - window], now - window, window)
            if rate is None:
                continue
            seconds_to_limit = None if room is None else max(0.0, room) / rate
            if (seconds_to_limit or 0) <= FARTHEST_FORECAST_WINDOWS * window:
                return Trend(what, rate, window, gpu, seconds_to_limit)
        return None


def _steady_rate(points: list[_Point], start: float, window: float) -> float | None:
    parts: list[list[_Point]] = [[] for _ in range(PARTS)]
    for point in points:
        parts[min(PARTS - 1, int((point.time - start) / window * PARTS))].append(point)
    if not all(parts):
        return None
    floors = [min(part, key=lambda point: point.least_bytes) for part in parts]
    total = floors[-1].least_bytes - floors[0].least_bytes
    gains = [later.least_bytes - earlier.least_bytes for earlier, later in pairwise(floors)]
    mean_gain = total / len(gains)
    if total < LEAST_GROWTH_BYTES or min(gains) < mean_gain / 4 or gains[-1] < max(mean_gain, gains[0]) / 2:
        return None
    first_batch, last_batch = (max(point.most_running for point in part) for part in (parts[0], parts[-1]))
    if last_batch > STEADY_WORK * first_batch + 1:
        return None
    return total / (floors[-1].time - floors[0].time)

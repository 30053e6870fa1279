"""The maximum over a sliding window."""

from collections import deque

from oomwatch.records.snapshot import PEAK_WINDOW_SECONDS


class WindowMaximum:
    """Reading it changes nothing, so any number of scrapers see the same peak."""

    def __init__(self) -> None:
        # Falling values: one that a later one exceeds can never be the maximum again.
        self._readings: deque[tuple[float, float]] = deque()

    def add(self, time: float, value: float) -> None:
        while self._readings and self._readings[-1][1] <= value:
            self._readings.pop()
        self._readings.append((time, value))
        while self._readings[0][0] < time - PEAK_WINDOW_SECONDS:
            self._readings.popleft()

    def at(self, now: float) -> float | None:
        return next((value for time, value in self._readings if time >= now - PEAK_WINDOW_SECONDS), None)

    def bytes_at(self, now: float) -> int | None:
        value = self.at(now)
        return None if value is None else int(value)

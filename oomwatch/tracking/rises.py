"""Finding rises in a series of readings."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Rise:
    start: float
    base: float
    top_time: float
    top: float
    # The reading just before `start`. What lies between `base` and this crept up.
    foot: float

    @property
    def size(self) -> float:
        return self.top - self.base


class RiseFinder:
    """A rise begins `least_rise` above the lowest reading since the last one.

    It is over when it has gained little for `rest_seconds`, has lasted `longest_seconds`, or has fallen by `fall`.
    """

    def __init__(self, least_rise: float, rest_seconds: float, longest_seconds: float, fall: float = math.inf) -> None:
        self._least_rise, self._fall = least_rise, fall
        self._rest_seconds, self._longest_seconds = rest_seconds, longest_seconds
        self._base = self._latest = math.inf
        # The one under way.
        self.rise: Rise | None = None
        self._gained_at = 0.0

    def add(self, time: float, value: float, notable: bool = False) -> Rise | None:
        """Return a rise that has ended. A `notable` reading begins or tops one, however little it rose."""
        ended = self.settle(time)
        if notable and self.rise and value <= self.rise.top:
            ended = self.finish()
        foot, self._latest = min(self._latest, value), value
        rise = self.rise
        if rise is None:
            self._base = min(self._base, value)
            if notable or value - self._base >= self._least_rise:
                self.rise, self._gained_at = Rise(time, self._base, time, value, foot), time
        elif value > rise.top:
            if value - rise.top >= self._least_rise / 4:
                self._gained_at = time
            rise.top_time, rise.top = time, value
        elif rise.top - value >= min(self._fall, rise.top):
            return self.finish()
        return ended

    def settle(self, now: float) -> Rise | None:
        if self.rise and (
            now - self._gained_at >= self._rest_seconds or now - self.rise.start >= self._longest_seconds
        ):
            return self.finish()
        return None

    def finish(self) -> Rise | None:
        rise, self.rise, self._base = self.rise, None, self._latest
        return rise

    def forget(self) -> None:
        """Readings stopped. A difference across the gap belongs to no known moment, so it is no rise."""
        self._latest = math.inf
        if self.rise is None:
            self._base = math.inf

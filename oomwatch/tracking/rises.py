"""Finding rises in a series of readings."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Climb:
    start: float
    base: float
    top_time: float
    top: float

    @property
    def rise(self) -> float:
        return self.top - self.base


class ClimbFinder:
    """A climb begins `least_rise` above the lowest reading since the last one.

    It is over when it has gained little for `rest_seconds`, has lasted `longest_seconds`, or has fallen by `fall`.
    """

    def __init__(self, least_rise: float, rest_seconds: float, longest_seconds: float, fall: float = math.inf) -> None:
        self._least_rise, self._fall = least_rise, fall
        self._rest_seconds, self._longest_seconds = rest_seconds, longest_seconds
        self._base = self._latest = math.inf
        self._climb: Climb | None = None
        self._gained_at = 0.0

    def add(self, time: float, value: float, notable: bool = False) -> Climb | None:
        """Return a climb that has ended. A `notable` reading begins or tops one, however little it rose."""
        ended = self.settle(time)
        if notable and self._climb and value <= self._climb.top:
            ended = self.finish()
        self._latest = value
        climb = self._climb
        if climb is None:
            self._base = min(self._base, value)
            if notable or value - self._base >= self._least_rise:
                self._climb, self._gained_at = Climb(time, self._base, time, value), time
        elif value > climb.top:
            if value - climb.top >= self._least_rise / 4:
                self._gained_at = time
            climb.top_time, climb.top = time, value
        elif climb.top - value >= min(self._fall, climb.top):
            return self.finish()
        return ended

    def settle(self, now: float) -> Climb | None:
        if self._climb and (
            now - self._gained_at >= self._rest_seconds or now - self._climb.start >= self._longest_seconds
        ):
            return self.finish()
        return None

    def finish(self) -> Climb | None:
        climb, self._climb, self._base = self._climb, None, self._latest
        return climb

    def forget(self) -> None:
        """Readings stopped. A difference across the gap belongs to no known moment, so it is no climb."""
        self._latest = math.inf
        if self._climb is None:
            self._base = math.inf

"""A place in a container's log.

The API can resume only from a whole second, lines may share a time, and standard output and error may be slightly
out of order. So a reader asks for a little too much, and skips up to the last line that it had.
"""

import json
import time
from dataclasses import dataclass

from oomwatch.records.codec import from_json, to_json
from oomwatch.sources.kubernetes.formats import NANOSECONDS


@dataclass(slots=True)
class Position:
    run: str
    # The last line's time in nanoseconds, and how many lines in a row had it.
    stamp: int = 0
    repeats: int = 0
    # The latest time of any line so far.
    newest: int = 0

    def advance(self, stamp: int) -> None:
        self.repeats = self.repeats + 1 if stamp == self.stamp else 1
        self.stamp, self.newest = stamp, max(stamp, self.newest)

    def since(self) -> str | None:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.stamp // NANOSECONDS - 1)) if self.repeats else None

    def encode(self) -> str:
        return json.dumps(to_json(self))

    @staticmethod
    def decode(cursor: str | None) -> "Position | None":
        """None also for another source's cursor."""
        try:
            return from_json(Position, json.loads(cursor or ""))
        except ValueError:
            return None


class Overlap:
    """Tells which lines at the start of a reading lie before a position."""

    def __init__(self, position: Position) -> None:
        self._stamp, self._left, self._newest = position.stamp, position.repeats, position.newest
        # The position's own line has come by, or there is none. If it never does, this may be another file.
        self.confirmed = position.repeats == 0

    def covers(self, stamp: int) -> bool:
        """Call once for each line, in order."""
        if self._left <= 0 or stamp > self._newest:
            self._left = 0
            return False
        if stamp == self._stamp:
            self._left -= 1
            self.confirmed = True
        return True

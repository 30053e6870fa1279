"""Tells the old lines that `journalctl -f` and `docker logs -f` replay first from the new ones that follow.

A stamp with a zone tells a line's age. Other stamps don't, but in a replay the log's clock runs faster than ours.
So there, the replay is over once the writer has kept us waiting.
"""

import itertools
import re
from typing import Literal, NamedTuple

from oomwatch.sources.log_stamps import Stamp, stamp_of

# `repeated`: this daemon has had it. `seen`: an earlier daemon has.
Age = Literal["repeated", "seen", "old", "new"]

# A replay is over after this much waiting, less half of the time that its stamps went forward meanwhile.
WAIT_SECONDS = 1.0
# A line takes less than this from vLLM to us, and is less than this out of order.
LAG_SECONDS = 3.0
# A writer's first lines are looked for in so much of each end of what was read.
KEPT_BYTES, FIRST_LINES = 64 * 1024, 4


class Mark(NamedTuple):
    """A place in a log that is known again in any replay: the latest stamp, and the count of lines since its first."""

    time: float = 0
    lines: int = 0

    @classmethod
    def from_cursor(cls, cursor: str | None) -> "Mark | None":
        """None where the cursor is missing or is another source's."""
        match = re.fullmatch(r"pipe:(\d{1,12}\.\d{1,9}):(\d{1,18})", cursor or "")
        return cls(float(match[1]), int(match[2])) if match else None

    @property
    def cursor(self) -> str:
        return f"pipe:{self.time:.7f}:{self.lines}"


class History:
    def __init__(self, cursor: str | None, now: float) -> None:
        self._seen = Mark.from_cursor(cursor) or Mark()
        # The end of what this daemon has had.
        self._read = Mark()
        self._started, self._was_live = now, False
        self._first_stamped: bytes | None = None
        self._head = self._tail = b""
        self.begin_replay(now)

    @property
    def cursor(self) -> str:
        return (self._read if self._was_live else max(self._read, self._seen)).cursor

    @property
    def read_until(self) -> float | None:
        """The time of the last line that this daemon has had."""
        return self._read.time or None

    def begin_replay(self, now: float) -> None:
        """A new writer has come."""
        self._replaying, self._began, self._waited = True, now, 0.0
        self._here, self._exact, self._has_stamps = Mark(), False, False

    def note_wait(self, seconds: float) -> None:
        """The pipe was empty for so long. A writer may be slow to begin, so only a wait after a line counts."""
        self._waited += seconds if self._here.lines else 0
        if self._waited >= WAIT_SECONDS and not self._exact:
            self._replaying = False

    def sort(self, block: bytes, now: float) -> list[tuple[Age, bytes]]:
        """Split whole lines into stretches of one age."""
        lines = block.split(b"\n")[:-1]
        if lines and not self._here.lines and not self._are_known(lines, now):
            # This writer goes on where the last one stopped, unless its first stamp says otherwise.
            self._here = self._read
        self._head += block[: KEPT_BYTES - len(self._head)]
        self._tail = (self._tail + block)[-KEPT_BYTES:]
        groups = itertools.groupby(lines, lambda line: self._age(line, now))
        return [(age, b"\n".join(group) + b"\n") for age, group in groups]

    def _are_known(self, lines: list[bytes], now: float) -> bool:
        """One line without a stamp says too little: every traceback begins alike."""
        first = b"\n".join(lines[: 1 if stamp_of(lines[0], now) else FIRST_LINES])
        return first in self._head or first in self._tail

    def _age(self, line: bytes, now: float) -> Age:
        stamp = stamp_of(line, now)
        # The journal and Docker stamp every line. Among vLLM's own stamps, one with a zone is some library's.
        if stamp and (not stamp.exact or self._exact or not self._has_stamps):
            self._follow(stamp, line, now)
        here = self._here = Mark(self._here.time, self._here.lines + 1)
        if self._replaying and here <= self._read:
            return "repeated"
        self._read = here
        # What a later writer adds has happened during this watch, and belongs to the runs that are being followed.
        if self._replaying and not self._was_live:
            return "seen" if here <= self._seen else "old"
        self._was_live = True
        return "new"

    def _follow(self, stamp: Stamp, line: bytes, now: float) -> None:
        if self._has_stamps and self._starts_over(stamp, line, now):
            self.begin_replay(now)
        self._first_stamped = self._first_stamped or line
        if stamp.exact:
            is_recent = stamp.time >= max(self._started, self._began - LAG_SECONDS)
            is_new = stamp.time >= self._began or (is_recent and stamp.time > self._read.time)
        else:
            is_unread = stamp.time > max(self._read, self._seen).time
            is_new = not self._has_stamps and is_unread and stamp.is_near(now, LAG_SECONDS)
        self._replaying &= not is_new
        is_first = not self._has_stamps or stamp.exact != self._exact
        if stamp.time > self._here.time or (is_first and stamp.time < self._here.time):
            self._waited = max(0, self._waited - abs(stamp.time - self._here.time) / 2)
            self._here = Mark(stamp.time)
        self._exact, self._has_stamps = stamp.exact, True

    def _starts_over(self, stamp: Stamp, line: bytes, now: float) -> bool:
        """A loop around `docker logs -f` keeps the pipe open, and replays at every turn."""
        if stamp.exact and stamp.time < min(self._here.time, now) - LAG_SECONDS:
            return True
        return stamp.time < self._here.time and line == self._first_stamped

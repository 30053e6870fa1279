"""Backs off when the driver is slow: a call holds a lock that vLLM's own calls may be waiting for."""

import time
from collections import deque

# The greatest share of the time that one kind of reading may spend in the driver.
DUTY = 0.1


class Pace:
    """A reading counts as slow only if several in a row are: one may have been unlucky with the scheduler."""

    def __init__(self, least_seconds: float, most_seconds: float) -> None:
        self.interval = self._least = least_seconds
        self._most = most_seconds
        self.quick_seconds = least_seconds * DUTY
        self._slow: deque[float] = deque(maxlen=3)
        # The last reading was slow. Until one is, the hot loop may skip `begin` and `end`.
        self.suspicious = False
        self._others_before = 0.0

    def begin(self) -> None:
        self._others_before = _other_threads_time()

    def end(self, seconds: float) -> None:
        """Waiting for the interpreter, while our other threads had it, is not the driver's doing."""
        if self.suspicious:
            seconds -= _other_threads_time() - self._others_before
            self._slow.append(seconds)
        self.suspicious = seconds > self.quick_seconds
        if not self.suspicious:
            self._slow.clear()
            self.interval = self._least
        elif len(self._slow) == self._slow.maxlen:
            self.interval = min(self._most, min(self._slow) / DUTY)


def _other_threads_time() -> float:
    return time.process_time() - time.thread_time()

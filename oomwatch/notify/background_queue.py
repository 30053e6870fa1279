"""Work that must never hold up its caller, and streams that may be closed or blocked."""

import io
import os
import select
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TextIO

MAX_JOBS = 100


class BackgroundQueue:
    """Runs jobs in order on a thread that lives only while there are any. When it is full, the oldest is dropped."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._name = name
        self._on_error = on_error
        self._jobs: dict[Hashable, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._working = False

    @property
    def backlog(self) -> int:
        return len(self._jobs)

    def put(self, key: Hashable, job: Callable[[], None]) -> None:
        """A job replaces a waiting one with the same key."""
        with self._changed:
            self._jobs[key] = job
            if len(self._jobs) > MAX_JOBS:
                del self._jobs[next(iter(self._jobs))]
            if not self._working:
                with suppress(RuntimeError):  # no thread to be had now: the job waits for the next one
                    threading.Thread(target=self._work, name=self._name, daemon=True).start()
                    self._working = True

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._working, timeout)

    def _work(self) -> None:
        while job := self._take():
            try:
                job()
            except Exception as error:
                self._on_error(error)

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            if self._jobs:
                return self._jobs.pop(next(iter(self._jobs)))
            self._working = False
            self._changed.notify_all()
            return None


def write_whole(stream: TextIO, text: str) -> None:
    """Write the text in one piece, where the stream allows. A closed stream is ignored."""
    if isinstance(stream, io.StringIO):
        stream.write(text)
        return
    # Past Python's buffer: a write blocked in there would hold its lock against every other thread, and the exit.
    data = memoryview(text.encode(stream.encoding, "backslashreplace"))
    with suppress(OSError, ValueError):
        while data:
            try:
                data = data[os.write(stream.fileno(), data) :]
            except BlockingIOError:
                select.select([], [stream], [])


def same_file(first: TextIO, second: TextIO) -> bool:
    with suppress(OSError, ValueError):
        return first is second or os.path.sameopenfile(first.fileno(), second.fileno())
    return False

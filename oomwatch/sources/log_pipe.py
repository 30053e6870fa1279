"""Reads vLLM's log from a pipe. A thread of its own empties the pipe, so that a busy analysis never holds vLLM up."""

import contextlib
import fcntl
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from oomwatch.engine.logs.blocks import LineBlocks
from oomwatch.engine.logs.exports import with_text_messages
from oomwatch.records.observation import LogChunk
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.log_history import History
from oomwatch.sources.source import Clock, Emit, Unavailable
from oomwatch.supervisor.backlog import BLOCK_BYTES, Backlog
from oomwatch.supervisor.channel import Kind

POLL_SECONDS = 0.25
MOST_NEW_BYTES = 4 * MIB
MOST_OLD_BLOCKS = 8


class Pipe(Protocol):
    def open(self, read_until: float | None) -> int:
        """Wait for the next writer, and return the descriptor to read. `read_until` is the last line's time."""

    def trouble(self, has_lines: bool) -> Unavailable | None:
        """Why no lines can come now. Any thread may ask."""


class LogPipeSource:
    name: SourceName = "log"
    deadline_seconds = 4.0

    def __init__(self, pipe: Pipe, cursor: str | None, clock: Clock, on_drop: Callable[[float], None]) -> None:
        self._pipe, self._clock, self._on_drop = pipe, clock, on_drop
        self._history = History(cursor, time.time())
        self._changed = threading.Condition()
        # Old lines are never dropped: their writer only replays a stored log, and can wait. They precede all new ones.
        self._old: deque[tuple[bytes, bool, str | None]] = deque()
        self._new, self._new_cursor = Backlog(MOST_NEW_BYTES), self._history.cursor
        self._has_lines = False
        self._reader = threading.Thread(target=self._read_writers, name="log-pipe", daemon=True)
        self._reader.start()

    def poll(self, emit: Emit) -> float:
        trouble = self._pipe.trouble(self._has_lines)
        with self._changed:
            self._changed.wait_for(lambda: self._old or self._new.messages, POLL_SECONDS)
            old = self._old.popleft() if self._old else None
            new = self._new.messages.pop(0) if self._new.messages and not old else None
            cursor = None if self._new.messages else self._new_cursor
            self._changed.notify_all()
        if old:
            emit(LogChunk(self._clock(), old[0], backlog=True, seen=old[1], cursor=old[2]))
        elif new and new.kind is Kind.DROPPED:
            self._on_drop(self._clock())
        elif new:
            emit(LogChunk(self._clock(), bytes(new.body), cursor=cursor))
        elif not self._reader.is_alive():
            raise Unavailable("internal error (the pipe's reader has ended)", "Report it, with oomwatch's own output.")
        elif trouble:
            raise trouble
        return 0

    def _read_writers(self) -> None:
        while True:
            descriptor = self._pipe.open(self._history.read_until)
            # Room for a burst that comes while this thread waits for its turn. A socket has its own.
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, MIB)
            self._history.begin_replay(time.time())
            self._read_to_end(descriptor)

    def _read_to_end(self, descriptor: int) -> None:
        blocks, readable = LineBlocks(), select.poll()
        readable.register(descriptor, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                if not readable.poll(0):
                    began = time.monotonic()
                    readable.poll()
                    self._history.note_wait(time.monotonic() - began)
                with contextlib.suppress(BlockingIOError):
                    if not (data := os.read(descriptor, BLOCK_BYTES)):
                        break
                    for block in blocks.split(data):
                        self._hand_over(block)
        self._hand_over(blocks.flush())

    def _hand_over(self, block: bytes) -> None:
        stretches = self._history.sort(with_text_messages(block), time.time())
        with self._changed:
            for number, (age, lines) in enumerate(stretches, start=1):
                self._has_lines = True
                if age == "new":
                    self._new.add(Kind.OUTPUT, lines)
                    self._new_cursor = self._history.cursor
                elif age != "repeated":
                    self._changed.wait_for(lambda: len(self._old) < MOST_OLD_BLOCKS)
                    self._old.append((lines, age == "seen", self._history.cursor if number == len(stretches) else None))
                self._changed.notify_all()

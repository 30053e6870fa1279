"""The supervisor's side of the watcher process. Nothing here waits for it while vLLM runs."""

import contextlib
import json
import os
import sys
import threading
from collections import deque

from oomwatch.records.units import KIB, MIB
from oomwatch.supervisor.channel import Kind, encode
from oomwatch.supervisor.output import Outlet, Pump, write_all
from oomwatch.supervisor.spawn import spawn

# Past this, the oldest output is dropped for the watcher; the fatal error is in the newest.
MOST_QUEUED_BYTES = 2 * MIB
# Kept for a restarted watcher, which needs the start-up lines for its ledger.
START_UP_BYTES = 512 * KIB
# Not `-m`: that would look for modules in the working directory first.
ENTRY = "import sys; sys.path[:] = sys.argv[1:]; from oomwatch.daemon.supervised import main; sys.exit(main())"


class Watcher:
    def __init__(self, outlets: tuple[Outlet, Outlet]) -> None:
        self.pid: int | None = None
        self.pumps: list[Pump] = []
        self._outlets = outlets
        self._queue: deque[tuple[Kind, bytes]] = deque()
        self._queued_bytes = 0
        self._start_up = bytearray()
        self._changed = threading.Condition()
        self._generation = 0

    def start(self, settings: dict[str, object]) -> None:
        for pump in self.pumps:
            pump.drain(0)
        reader, writer = os.pipe()
        try:
            argv = [sys.executable, "-c", ENTRY, *sys.path]
            self.pid, self.pumps = spawn(argv, os.environ, self._outlets, stdin=reader)
        except OSError:
            os.close(writer)
            raise
        finally:
            os.close(reader)
        with self._changed:
            self._generation += 1
            self._changed.notify_all()
            greeting = encode(Kind.SETTINGS, json.dumps(settings).encode())
            greeting += encode(Kind.OLD_OUTPUT, bytes(self._start_up)) if self._start_up else b""
        threading.Thread(target=self._feed, args=(writer, greeting, self._generation), name="feed", daemon=True).start()

    def note_exit(self) -> None:
        with self._changed:
            self.pid = None
            self._generation += 1
            self._changed.notify_all()

    def send(self, kind: Kind, body: bytes = b"") -> None:
        with self._changed:
            self._queue.append((kind, body))
            self._queued_bytes += len(body)
            while self._queued_bytes > MOST_QUEUED_BYTES:
                self._queued_bytes -= len(self._queue.popleft()[1])
            self._changed.notify_all()

    def _feed(self, fd: int, greeting: bytes, generation: int) -> None:
        with contextlib.suppress(OSError):
            write_all(fd, greeting)
            while message := self._next(generation):
                write_all(fd, encode(*message))
                if message[0] is Kind.EXITED:
                    break
        os.close(fd)

    def _next(self, generation: int) -> tuple[Kind, bytes] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or generation != self._generation)
            if generation != self._generation:
                return None
            kind, body = self._queue.popleft()
            self._queued_bytes -= len(body)
            if kind is Kind.OUTPUT and len(self._start_up) < START_UP_BYTES:
                self._start_up += body
            return kind, body

"""The supervisor's side of the watcher process. Nothing here waits for it while vLLM runs."""

import contextlib
import json
import os
import sys
import threading

from oomwatch.records.units import MIB
from oomwatch.supervisor.backlog import Backlog, Message
from oomwatch.supervisor.channel import Kind, encode
from oomwatch.supervisor.output import Outlet, Pump
from oomwatch.supervisor.spawn import spawn

MOST_WAITING_BYTES = 2 * MIB
# Kept for a restarted watcher: it needs the start-up lines for its ledger, and a failure that is still unreported.
MOST_SENT_BYTES = MIB
# Not `-m`: that would look for modules in the working directory first.
ENTRY = "import sys; sys.path[:] = sys.argv[1:]; from oomwatch.daemon.supervised import main; sys.exit(main())"


class Watcher:
    def __init__(self, outlets: tuple[Outlet, Outlet]) -> None:
        self.pid: int | None = None
        self.pumps: list[Pump] = []
        self._outlets = outlets
        self._backlog, self._sent = Backlog(MOST_WAITING_BYTES), Backlog(MOST_SENT_BYTES)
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
            greeting += b"".join(encode(Kind.OLD_OUTPUT, each.body) for each in self._sent.messages)
        threading.Thread(target=self._feed, args=(writer, greeting, self._generation), name="feed", daemon=True).start()

    def note_exit(self) -> None:
        with self._changed:
            self.pid = None
            self._generation += 1
            self._changed.notify_all()

    def send(self, kind: Kind, body: bytes = b"") -> None:
        with self._changed:
            self._backlog.add(kind, body)
            self._changed.notify_all()

    def _feed(self, fd: int, greeting: bytes, generation: int) -> None:
        with contextlib.suppress(OSError), open(fd, "wb") as pipe:
            pipe.write(greeting)
            pipe.flush()
            while message := self._next(generation):
                try:
                    pipe.write(encode(message.kind, message.body))
                    pipe.flush()
                except OSError:
                    # The watcher has died, so the next one gets it.
                    with self._changed:
                        self._backlog.messages.insert(0, message)
                    raise
                if message.kind is Kind.OUTPUT:
                    self._sent.add(Kind.OUTPUT, message.body)
                if message.kind is Kind.EXITED:
                    break

    def _next(self, generation: int) -> Message | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog.messages or generation != self._generation)
            return self._backlog.messages.pop(0) if generation == self._generation else None

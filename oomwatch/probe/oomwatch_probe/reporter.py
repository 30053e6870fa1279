"""What one worker tells the daemon, and the guard that keeps the probe's errors from vLLM."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from .link import Link, Message
from .meter import Meter

FLUSH_SECONDS = 0.5
# An engine's other ranks take the same steps as its first, and each report costs the daemon time.
OTHER_RANKS_FLUSH_SECONDS = 1
STATE_SECONDS = 3


class Unsupported(Exception):
    """This vLLM can't be probed, for the reason in the text."""


class Reporter:
    """It holds no reference to the worker, whose GPU memory must be freed when a job drops its engine."""

    def __init__(self, address: str) -> None:
        self.meter: Meter | None = None
        self.worker: Message = {}
        self._link = Link(address)
        self._on = True
        # Repeated, for a daemon that starts later.
        self._state: tuple[str, Message] = ("loading", {})
        self._state_due = 0.0
        self._dropped = 0
        self._closed = threading.Event()

    def safely(self, action: Callable[..., object], *arguments: Any) -> None:
        """All of the probe's work passes through here. Its first error turns it off."""
        if self._on:
            try:
                action(*arguments)
            except Exception as error:
                self._turn_off(error)

    def start(self) -> None:
        threading.Thread(target=self._run, name="oomwatch-probe", daemon=True).start()

    def close(self) -> None:
        self.safely(self.flush, True)
        self._closed.set()

    def announce(self, memory: Message) -> None:
        self._state, self._state_due = ("start", {"worker": self.worker, "memory": memory}), 0

    def report_failure(self, error: Exception) -> None:
        """An OOM is sent at once: the worker has only moments left."""
        if self.meter and (oom := self.meter.fail(error)):
            self.flush(True)
            self._link.send("oom", {"worker": self.worker, **oom})

    def flush(self, final: bool = False) -> None:
        self._send_state()
        if self.meter and (fold := self.meter.take_fold(final)):
            steps = {"worker": self.worker, "dropped": self._dropped, **fold.describe()}
            if not self._link.send("steps", steps):
                self._dropped += fold.count

    def _send_state(self) -> None:
        if monotonic() >= self._state_due or not self._link.connected:
            self._state_due = monotonic() + STATE_SECONDS
            self._link.send(*self._state)

    def _run(self) -> None:
        while not self._closed.wait(OTHER_RANKS_FLUSH_SECONDS if self.worker.get("rank") else FLUSH_SECONDS):
            self.safely(self.flush)
            if not self._on:
                with contextlib.suppress(Exception):
                    self._send_state()
        self._link.close()

    def _turn_off(self, error: Exception) -> None:
        self._on = False
        with contextlib.suppress(Exception):
            # Only these errors' texts are sure to hold nothing of a request.
            reason = str(error) if isinstance(error, Unsupported) else type(error).__name__
            if isinstance(error, (AttributeError, ImportError)):
                reason += f": {error}"
            self._state, self._state_due = ("off", {"reason": reason}), 0
            print(f"oomwatch: the probe turned itself off ({reason}); vLLM goes on", file=sys.stderr, flush=True)
        with contextlib.suppress(Exception):
            self._send_state()

"""The kinds of pipe that a log comes through, and how each gets its next writer."""

import contextlib
import os
import select
import stat
import subprocess
import threading
import time
from dataclasses import replace

from oomwatch.sources.log_pipe import POLL_SECONDS
from oomwatch.sources.source import Unavailable

RETRY_SECONDS = 5


class OneWriter:
    """Standard input, or a shell's `<(...)`. Its descriptor is shared with others, so its flags are left alone."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        self._opened = self._ended = False

    def open(self, read_until: float | None) -> int:
        self._opened, self._ended = True, self._opened
        if self._ended:
            threading.Event().wait()
        return self._descriptor

    def trouble(self, has_lines: bool) -> Unavailable | None:
        remedy = "Start both again. `docker logs -f` ends with its container, so run it in a loop."
        reason = f"the program that wrote to {self._name} has ended"
        return Unavailable(reason, remedy, retry_seconds=0) if self._ended else None


class NamedPipe:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        remedy = f"Send vLLM's log there, as in: docker logs -f -t NAME >{path} 2>&1"
        self._no_writer = Unavailable(f"nothing has been written to {path}", remedy, "waiting", 0)
        self._trouble: Unavailable | None = self._no_writer

    def open(self, read_until: float | None) -> int:
        while True:
            try:
                # Opened again and again, since the pipe may be made anew. A writer always finds a reader.
                descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            except OSError as error:
                remedy = "Check the path, and that oomwatch's user may read it."
                self._trouble = Unavailable(f"can't open {self._path}: {error.strerror}", remedy, retry_seconds=0)
                time.sleep(POLL_SECONDS)
                continue
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor, self._trouble = descriptor, self._no_writer
            if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                self._trouble = Unavailable(f"{self._path} is no longer a pipe", "Restart oomwatch.", retry_seconds=0)
                time.sleep(POLL_SECONDS)
            elif select.select([descriptor], [], [], POLL_SECONDS)[0]:
                reason = f"the program that wrote to {self._path} has ended"
                self._trouble, self._no_writer = None, replace(self._no_writer, reason=reason, state="down")
                return descriptor

    def trouble(self, has_lines: bool) -> Unavailable | None:
        return self._trouble


class Journal:
    """A systemd unit's lines since the machine started, with systemd's own about it. journalctl ends when we do."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._child: subprocess.Popen[bytes] | None = None
        self._trouble: Unavailable | None = None

    def open(self, read_until: float | None) -> int:
        # Without --all, a line with a progress bar is left out.
        command = ["journalctl", "--follow", "--boot", "--no-tail", "--all", "--quiet", "--output=short-iso-precise"]
        command += [f"--unit={self._unit}", *([f"--since=@{int(read_until)}"] if read_until else [])]
        if self._child:
            with self._child as ended:
                reason = f"journalctl ended with status {ended.wait()}"
            self._pause(reason, "Its message is in oomwatch's output. oomwatch starts it again.")
        while True:
            with contextlib.suppress(OSError):
                self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
                assert self._child.stdout
                self._trouble = None
                return self._child.stdout.fileno()
            self._pause("can't run journalctl", "Put it on oomwatch's PATH, or give --log.")

    def trouble(self, has_lines: bool) -> Unavailable | None:
        remedy = "Check the unit's name, and that oomwatch's user is in the group systemd-journal."
        silent = Unavailable(f"the journal shows no line of {self._unit}", remedy, "waiting", 0)
        return self._trouble or (None if has_lines else silent)

    def _pause(self, reason: str, remedy: str) -> None:
        self._trouble = Unavailable(reason, remedy, retry_seconds=0)
        time.sleep(RETRY_SECONDS)

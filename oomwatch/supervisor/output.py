"""Passing children's output on. A reader that has gone away never reaches the child as an error."""

import contextlib
import fcntl
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Callable

CHUNK_BYTES = 65536
LONGEST_LINE_BYTES = 1 << 20
# A grandchild that outlives vLLM may hold the pipe open, and even keep writing.
QUIET_SECONDS = 0.3
LINGER_SECONDS = 3


class Outlet:
    """One of our own output streams, shared by vLLM and the watcher."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._lock = threading.Lock()
        self._mid_line = False

    def write(self, data: bytes, own_line: bool = False) -> None:
        with self._lock, contextlib.suppress(OSError):
            write_all(self.fd, b"\n" + data if own_line and self._mid_line else data)
            self._mid_line = not data.endswith(b"\n")

    def take_over(self, reader: int) -> None:
        """A process that the command left running keeps its output when we are gone, as it would without us."""
        actions = [
            (os.POSIX_SPAWN_DUP2, reader, 0),
            (os.POSIX_SPAWN_DUP2, self.fd, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        with contextlib.suppress(OSError):
            os.posix_spawnp("cat", ["cat"], os.environ, file_actions=actions)

    def open_channel(self) -> tuple[int, int]:
        """The ends to read and to write. In front of a terminal, the child gets one too, with its colours and bars."""
        if os.isatty(self.fd):
            with contextlib.suppress(OSError, termios.error):
                reader, writer = os.openpty()
                tty.setraw(writer)
                fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(self.fd, termios.TIOCGWINSZ, bytes(8)))
                return reader, writer
        return os.pipe()


def open_outlets() -> tuple[Outlet, Outlet]:
    """Standard output and error: the same object where both go to one place, which keeps their order."""
    out = Outlet(1)
    return out, out if os.path.sameopenfile(1, 2) else Outlet(2)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Pump:
    """Reads a child's stream on its own thread: `outlet` gets it as it comes, `on_lines` in whole lines."""

    def __init__(self, fd: int, on_lines: Callable[[bytes], None], outlet: Outlet | None) -> None:
        self._fd, self._on_lines, self._outlet = fd, on_lines, outlet
        self._ended, self._end = os.pipe()
        self._thread = threading.Thread(target=self._run, name="pump", daemon=True)
        self._thread.start()

    def drain(self, timeout: float | None = None) -> bool:
        """The child has ended. Return whether all that it wrote has been passed on."""
        if self._end >= 0:
            os.close(self._end)
            self._end = -1
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        partial, lingered, closed = b"", 0.0, False
        while lingered < LINGER_SECONDS:
            ended = self._ended in select.select([self._fd, self._ended], [], [])[0]
            waited_from = time.monotonic()
            if ended and not select.select([self._fd], [], [], QUIET_SECONDS)[0]:
                break
            # Only waiting for the writer counts, so a slow reader loses nothing.
            lingered += max(0.01, time.monotonic() - waited_from) if ended else 0
            data = self._read()
            if closed := not data:
                break
            partial += data
            # A progress bar, which names the load's stage, ends its line only when it is done.
            line_end = max(partial.rfind(b"\n"), partial.rfind(b"\r", 0, -1) if self._outlet else -1)
            cut = len(partial) if len(partial) > LONGEST_LINE_BYTES else line_end + 1
            if cut:
                self._on_lines(partial[:cut])
                partial = partial[cut:]
            if self._outlet:
                self._outlet.write(data)
        if partial:
            self._on_lines(partial + b"\n")
        if self._outlet and not closed:
            self._outlet.take_over(self._fd)
        os.close(self._fd)
        os.close(self._ended)

    def _read(self) -> bytes:
        try:
            return os.read(self._fd, CHUNK_BYTES)
        except OSError:
            # How a terminal says that its last writer has left.
            return b""

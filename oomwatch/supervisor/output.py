"""Passing children's output on. A reader that has gone away never reaches the child as an error."""

import contextlib
import fcntl
import os
import select
import signal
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
    """One of our own output streams, shared by vLLM and the watcher. Only its own thread ever writes to it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.unsent = bytearray()
        # A pipe that a process which outlives the command still writes to.
        self.left_open: int | None = None
        self._room: float = CHUNK_BYTES
        self._changed = threading.Condition()
        self._mid_line = False
        threading.Thread(target=self._send, name="outlet", daemon=True).start()

    def write(self, data: bytes, own_line: bool = False, wait: bool = True) -> None:
        """With `wait`, a slow reader holds up the caller, as it would hold up vLLM without us."""
        with self._changed:
            self._changed.wait_for(lambda: not wait or len(self.unsent) < self._room)
            self.unsent += b"\n" + data if own_line and self._mid_line else data
            self._mid_line = not data.endswith(b"\n")
            self._changed.notify_all()

    def make_room(self, size: float) -> None:
        """From now on, hold up writers only when `size` bytes are waiting for the reader."""
        with self._changed:
            self._room = size
            self._changed.notify_all()

    def hand_over(self) -> None:
        """Leave to a `cat` what the reader hasn't taken, and what a process that was left running still writes."""
        if not self.unsent and self.left_open is None:
            return
        with self._changed, contextlib.suppress(OSError), open(os.memfd_create("unsent", 0), "wb", 0) as unsent:
            unsent.write(self.unsent)
            self.unsent.clear()
            argv = ["cat", f"/dev/fd/{unsent.fileno()}"]
            actions = [(os.POSIX_SPAWN_DUP2, self.fd, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
            if self.left_open is not None:
                argv.append("-")
                actions.append((os.POSIX_SPAWN_DUP2, self.left_open, 0))
            os.posix_spawnp("cat", argv, os.environ, file_actions=actions, setsigmask=[], setsigdef=[signal.SIGPIPE])

    def open_channel(self) -> tuple[int, int]:
        """The ends to read and to write. In front of a terminal, the child gets one too, with its colours and bars."""
        if os.isatty(self.fd):
            with contextlib.suppress(OSError, termios.error):
                reader, writer = os.openpty()
                tty.setraw(writer)
                fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(self.fd, termios.TIOCGWINSZ, bytes(8)))
                return reader, writer
        return os.pipe()

    def _send(self) -> None:
        # A pipe takes PIPE_BUF bytes whole or not at all, so `unsent` is exact even while a write is stuck.
        size = LONGEST_LINE_BYTES if os.path.isfile(self.fd) else select.PIPE_BUF
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.unsent)
                piece = self.unsent[:size]
            try:
                sent = os.write(self.fd, piece)
            except BlockingIOError:
                select.select([], [self.fd], [])
                continue
            except OSError:
                sent = len(piece)
            with self._changed:
                del self.unsent[:sent]
                if len(self.unsent) < self._room:
                    self._changed.notify_all()


class Pump:
    """Reads a child's stream on its own thread: `outlet` gets it as it comes, `on_lines` in whole lines."""

    def __init__(self, fd: int, on_lines: Callable[[bytes], None], outlet: Outlet | None) -> None:
        self._fd, self._on_lines, self._outlet = fd, on_lines, outlet
        self._ended = False
        self._thread = threading.Thread(target=self._run, name="pump", daemon=True)
        self._thread.start()

    def drain(self, timeout: float | None = None) -> None:
        """The child has ended. Wait until all that it wrote has been read."""
        self._ended = True
        self._thread.join(timeout)

    def _run(self) -> None:
        partial, lingered, closed = b"", 0.0, False
        while lingered < LINGER_SECONDS:
            ended, waited_from = self._ended, time.monotonic()
            if not select.select([self._fd], [], [], QUIET_SECONDS)[0]:
                if ended:
                    break
                continue
            # Each read counts, which also bounds the bytes that a grandchild's flood leaves with the outlet.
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
            self._outlet.left_open = self._fd
        else:
            os.close(self._fd)

    def _read(self) -> bytes:
        try:
            return os.read(self._fd, CHUNK_BYTES)
        except OSError:
            # How a terminal says that its last writer has left.
            return b""

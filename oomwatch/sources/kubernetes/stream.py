"""An open log response, read without blocking."""

import queue
import re
import threading
from typing import Literal

import urllib3

from oomwatch.engine.logs.blocks import LineBlocks
from oomwatch.records.units import KIB
from oomwatch.sources.kubernetes.formats import parse_nanoseconds

PIECE_BYTES = 64 * KIB
MAX_QUEUED_PIECES = 16

# The kubelet's last words where the node is out of inotify instances or watches (ReadLogs in cri-client's logs.go).
# They come after all that the log holds, so they may be joined to a line that the container has left open.
_CANNOT_FOLLOW = re.compile(rb'(failed to (?:create fsnotify watcher|watch \w+ "[^"]*"): [ -~]{1,200})\n')

Ending = Literal["complete", "broken", "cannot follow"]


class LogStream:
    """A read that times out spoils the response, so a thread of its own waits on it."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self.ending: Ending | None = None
        # Why the kubelet can't follow the log, in its words.
        self.complaint = ""
        self._unfinished = b""
        self._pieces: queue.Queue[bytes | Ending] = queue.Queue(MAX_QUEUED_PIECES)
        self._closed = threading.Event()
        self._blocks = LineBlocks()
        threading.Thread(target=self._pump, args=(response,), name="oomwatch-pod-log", daemon=True).start()

    def take_lines(self) -> list[tuple[int, bytes]]:
        """Whole lines that have arrived, each with its time in nanoseconds."""
        blocks: list[bytes] = []
        for _ in range(self._pieces.qsize()):
            piece = self._pieces.get_nowait()
            if isinstance(piece, bytes):
                blocks += self._blocks.split(piece)
            else:
                self._end(piece)
        return _stamped_lines(b"".join(blocks))

    def take_unfinished(self) -> list[tuple[int, bytes]]:
        """A last line without a newline."""
        return _stamped_lines(self._unfinished)

    def close(self) -> None:
        self._closed.set()
        # Make room, in case the thread is waiting for some.
        for _ in range(self._pieces.qsize()):
            self._pieces.get_nowait()

    def _end(self, ending: Ending) -> None:
        self.ending, self._unfinished = ending, self._blocks.flush()
        if complaint := _CANNOT_FOLLOW.search(self._unfinished[-KIB:]):
            self.ending, self.complaint = "cannot follow", complaint[1].decode(errors="replace")

    def _pump(self, response: urllib3.BaseHTTPResponse) -> None:
        ending: Ending = "broken"
        try:
            while not self._closed.is_set() and (piece := response.read1(PIECE_BYTES)):
                self._pieces.put(piece)
            ending = "complete"
        except (urllib3.exceptions.HTTPError, OSError):
            pass
        finally:
            response.close()
            self._pieces.put(ending)


def _stamped_lines(block: bytes) -> list[tuple[int, bytes]]:
    """A line that has no time is left out. It is the kubelet's own, such as its notice that a log is gone."""
    lines = []
    for line in block.split(b"\n"):
        stamp, space, text = line.partition(b" ")
        if space and (nanoseconds := parse_nanoseconds(stamp[:40].decode("latin-1"))) is not None:
            lines.append((nanoseconds, text + b"\n"))
    return lines

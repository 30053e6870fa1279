"""An open log response, read without blocking."""

import queue
import threading
from typing import Literal

import urllib3

from oomwatch.records.units import KIB, MIB
from oomwatch.sources.kubernetes.formats import parse_nanoseconds

PIECE_BYTES = 64 * KIB
MAX_QUEUED_PIECES = 16
# vLLM's scheduler dump is one line, and can run to megabytes. The rest of a longer line is dropped.
MAX_LINE_BYTES = 4 * MIB

Ending = Literal["complete", "broken"]


class LogStream:
    """A read that times out spoils the response, so a thread of its own waits on it."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self.ending: Ending | None = None
        self._pieces: queue.Queue[bytes | Ending] = queue.Queue(MAX_QUEUED_PIECES)
        self._closed = threading.Event()
        self._unfinished = bytearray()
        threading.Thread(target=self._pump, args=(response,), name="oomwatch-pod-log", daemon=True).start()

    def take_lines(self) -> list[tuple[int, bytes]]:
        """Whole lines that have arrived, each with its time in nanoseconds."""
        lines: list[bytes] = []
        for _ in range(self._pieces.qsize()):
            piece = self._pieces.get_nowait()
            if isinstance(piece, bytes):
                lines += self._split(piece)
            else:
                self.ending = piece
        return [stamped for line in lines if (stamped := _without_stamp(line))]

    def take_unfinished(self) -> list[tuple[int, bytes]]:
        """A last line without a newline."""
        stamped = _without_stamp(bytes(self._unfinished))
        self._unfinished.clear()
        return [stamped] if stamped else []

    def close(self) -> None:
        self._closed.set()
        # Make room, in case the thread is waiting for some.
        for _ in range(self._pieces.qsize()):
            self._pieces.get_nowait()

    def _split(self, piece: bytes) -> list[bytes]:
        first, *others = piece.split(b"\n")
        self._unfinished += first[: MAX_LINE_BYTES - len(self._unfinished)]
        if not others:
            return []
        lines = [bytes(self._unfinished), *others[:-1]]
        self._unfinished = bytearray(others[-1])
        return lines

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


def _without_stamp(line: bytes) -> tuple[int, bytes] | None:
    """A line that has no time is the kubelet's own, such as its notice that a log is gone."""
    stamp, space, text = line.partition(b" ")
    nanoseconds = parse_nanoseconds(stamp[:40].decode("latin-1"))
    return (nanoseconds, text + b"\n") if space and nanoseconds is not None else None

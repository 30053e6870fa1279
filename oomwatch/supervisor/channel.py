"""Messages from the supervisor to its watcher process, and the watcher's answer in its exit status."""

import enum
import io
import struct
from collections.abc import Iterator

# The watcher's exit statuses, beside 0. Any other is a crash.
SERVER_FAILED = 10
REFUSED = 11

_HEADER = struct.Struct("!BI")


class Kind(enum.IntEnum):
    SETTINGS = 1
    OUTPUT = 2
    # Already given to a watcher that has since crashed.
    OLD_OUTPUT = 3
    STOP_REQUESTED = 4
    EXITED = 5
    # Output was left out here, since the watcher was too far behind.
    DROPPED = 6


def encode(kind: Kind, body: bytes | bytearray) -> bytes:
    return _HEADER.pack(kind, len(body)) + body


def read_messages(stream: io.BufferedIOBase) -> Iterator[tuple[Kind, bytes]]:
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        kind, length = _HEADER.unpack(header)
        yield Kind(kind), stream.read(length)

"""The socket to the daemon. Nothing here waits, and a message arrives whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

# Linux's `sun_path`, less its final zero.
_LONGEST_PATH = 107


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


@contextlib.contextmanager
def socket_name(address: str) -> Iterator[str]:
    """Yield the name to bind or connect to. An address is a path of any length, or `@` and a name that has no file."""
    if address.startswith("@"):
        yield "\0" + address[1:]
    elif len(os.fsencode(address)) <= _LONGEST_PATH:
        yield address
    else:
        folder = os.open(os.path.dirname(address), os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{os.path.basename(address)}"
        finally:
            os.close(folder)


class Link:
    def __init__(self, address: str) -> None:
        self._address = address
        self._socket: socket.socket | None = None
        # A collection can drop the worker, and so send its last steps, in a thread that holds this.
        self._lock = threading.RLock()

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def send(self, kind: str, body: Message) -> bool:
        """Return whether the message was taken. It connects first if it must."""
        data = json.dumps({"kind": kind, "time": time.monotonic(), **body}, separators=(",", ":")).encode()
        with self._lock:
            try:
                if self._socket is None:
                    self._socket = new_socket()
                    with socket_name(self._address) as name:
                        self._socket.connect(name)
                self._socket.send(data, socket.MSG_NOSIGNAL)
                return True
            except BlockingIOError:
                # The daemon is behind. If it was the connection that failed, the next send says so.
                return False
            except OSError:
                self.close()
                return False

    def close(self) -> None:
        closing, self._socket = self._socket, None
        if closing is not None:
            closing.close()

"""The real HTTP server over a real store, with a constructed snapshot in place of the daemon."""

import socket
from contextlib import contextmanager
from dataclasses import dataclass, field

from oomwatch.records.snapshot import Snapshot
from oomwatch.server.app import create_app
from oomwatch.server.listener import HttpServer, bind
from oomwatch.store.store import Store
from tests.support import reports


@dataclass
class StillBackend:
    store: Store
    present: Snapshot = field(default_factory=reports.snapshot)

    def snapshot(self):
        return self.present


@contextmanager
def serving(backend, token=None):
    """Yields the base URL."""
    sock = bind("127.0.0.1:0")
    server = HttpServer(create_app(backend, token), sock)
    server.start()
    try:
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"
    finally:
        server.stop()


def raw_client(url, sent=b""):
    """A connection that has sent `sent`, and takes in little until somebody reads from it."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    client.sendall(sent)
    return client


def request_for(path):
    return f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode()

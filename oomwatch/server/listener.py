"""The socket, and uvicorn on a thread of its own."""

import asyncio
import errno
import ipaddress
import os
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from oomwatch.records.errors import UserError
from oomwatch.records.units import KIB
from oomwatch.server.request_limits import RequestLimits

MAX_CONNECTIONS = 128
# For one request: to send it, to wait in its queue and to read the answer.
REQUEST_SECONDS = 60.0
# The kernel's buffers count against a container's memory limit, and would grow to megabytes for each slow client.
SEND_BUFFER_BYTES, RECEIVE_BUFFER_BYTES = 64 * KIB, 16 * KIB
# The sampler gives up the interpreter at every NVML call, and waits this long for it while a response is being
# built. At Python's 5 ms, one round of eight GPUs would outlast a spike.
SWITCH_SECONDS = 0.0005


def bind(listen: str) -> socket.socket:
    """Listen on HOST:PORT, [IPV6]:PORT or :PORT (every IPv4 address). Port 0 takes a free one."""
    host, colon, port = listen.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535) or "/" in host:
        raise UserError(f"--listen takes HOST:PORT, such as 127.0.0.1:9877, not {listen!r}")
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", int(port), type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
        sock = socket.create_server(address, family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=both)
    except ValueError:
        raise UserError(f"cannot listen on {listen}: that is no host name") from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        advice = "; choose another port with --listen" if error.errno in (errno.EADDRINUSE, errno.EACCES) else ""
        raise UserError(f"cannot listen on {listen}: {reason}{advice}") from None
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def is_loopback(sock: socket.socket) -> bool:
    address = ipaddress.ip_address(sock.getsockname()[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Connections(socket.socket):
    """A listening socket that drops stale connections.

    uvicorn waits for a request for ever, and at its own limit it turns new clients away, a liveness probe too.
    """

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=os.dup(listener.fileno()))
        # By client: its socket, and when it connected or last got a whole answer.
        self._open: dict[object, tuple[socket.socket, float]] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self.drop_stale(keep=MAX_CONNECTIONS - 1)
        self._open[address[:2]] = connection, time.monotonic()
        return connection, address

    def renew(self, client: object) -> None:
        if client in self._open:
            self._open[client] = self._open.pop(client)[0], time.monotonic()

    def drop(self, client: object) -> None:
        with suppress(KeyError, OSError):
            self._open.pop(client)[0].shutdown(socket.SHUT_RDWR)

    def drop_stale(self, keep: int) -> None:
        self._open = {client: entry for client, entry in self._open.items() if entry[0].fileno() >= 0}
        for client, (_, since) in list(self._open.items()):
            if len(self._open) > keep or time.monotonic() - since > REQUEST_SECONDS:
                self.drop(client)


class HttpServer:
    def __init__(self, app: ASGIApp, sock: socket.socket) -> None:
        self._socket, self._connections = sock, Connections(sock)
        self._limited = RequestLimits(app, self._connections.drop)
        self._stopping = Future[None]()
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            workers=1,
            backlog=MAX_CONNECTIONS,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[("cache-control", "no-store"), ("x-content-type-options", "nosniff")],
        )
        config.load()
        self._server = uvicorn.Server(config)
        # On asyncio's own loop, because uvloop would not call `Connections.accept`.
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="http", daemon=True)

    def start(self) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_SECONDS))
        self._thread.start()

    def stop(self) -> None:
        """Drop the clients rather than wait for them."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join(2)
        self._socket.close()

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._server.serve([self._connections]))
        stopping = asyncio.wrap_future(self._stopping)
        while not stopping.done():
            self._connections.drop_stale(keep=MAX_CONNECTIONS)
            await asyncio.wait([stopping], timeout=1)
        self._server.should_exit = True
        self._connections.drop_stale(keep=0)
        await serving

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._limited(scope, receive, send)
        self._connections.renew(scope["client"])

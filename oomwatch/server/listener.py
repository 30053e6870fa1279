"""The socket, and uvicorn on a thread of its own."""

import asyncio
import errno
import ipaddress
import socket
import sys
import threading
from concurrent.futures import Future
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from oomwatch.records.errors import UserError
from oomwatch.records.units import KIB
from oomwatch.server.request_limits import ABORT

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


class HttpServer:
    """uvicorn's protocol without its `Server`, which wakes ten times a second to see whether it should stop."""

    def __init__(self, app: ASGIApp, sock: socket.socket) -> None:
        self._config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            workers=1,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
        )
        self._config.load()
        self._socket = sock
        self._stopping: Future[None] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="http", daemon=True)

    def start(self) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_SECONDS))
        self._thread.start()

    def stop(self) -> None:
        """Drops the clients rather than waiting for them."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join(2)

    async def _serve(self) -> None:
        state = ServerState()
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self._config, state, app_state={}), sock=self._socket, backlog=MAX_CONNECTIONS
        )
        await asyncio.wrap_future(self._stopping)
        server.close()
        for connection in list(state.connections):
            connection.transport.abort()
        if state.tasks:
            await asyncio.wait(state.tasks)


class _Connection(H11Protocol):
    """Adds a deadline for each request, and a limit on connections that never turns a new one away."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        others = [other for other in self.connections if isinstance(other, _Connection)]
        if len(others) >= MAX_CONNECTIONS:
            stalest = min(others, key=lambda other: other._timer.when())
            self.connections.discard(stalest)
            stalest.transport.abort()
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)
        self.app_state = {**self.app_state, ABORT: transport.abort}
        self._timer = self.loop.call_later(REQUEST_SECONDS, transport.abort)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(REQUEST_SECONDS, self.transport.abort)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

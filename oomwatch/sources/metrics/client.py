"""One kept-alive HTTP connection, with a deadline on the whole answer and a limit on its size.

It goes straight to the server, whatever proxy the environment names, and follows no redirect.
"""

import http.client
import io
import socket
import time
from dataclasses import dataclass
from typing import Any

from urllib3 import make_headers
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, HTTPError, NewConnectionError, ReadTimeoutError

from oomwatch import __version__
from oomwatch.records.units import MIB, format_bytes
from oomwatch.sources.address import Address

# An engine adds about 60 KB to a scrape.
MAX_BODY_BYTES = 8 * MIB
READ_BYTES = MIB // 4


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    body: bytes


class NoAnswer(Exception):
    """Its text completes a sentence about the server."""

    def __init__(self, what: str, *, absent: bool = False, hung_up: bool = False) -> None:
        super().__init__(what)
        # Nothing listens there. A port forwarder with nothing behind it accepts, then hangs up.
        self.absent, self.hung_up = absent or hung_up, hung_up


class Client:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._headers = make_headers(user_agent=f"oomwatch/{__version__}", basic_auth=address.credentials)
        self._connection: HTTPConnection | None = None
        self._deadline = 0.0

    def get(self, path: str, seconds: float) -> Answer:
        self._deadline = time.monotonic() + seconds
        reused = self._connection is not None
        try:
            return self._get(path, seconds)
        except NoAnswer as error:
            # The server may close a kept connection at any time.
            if not (reused and error.hung_up):
                raise
        return self._get(path, seconds)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _get(self, path: str, seconds: float) -> Answer:
        try:
            return self._exchange(path)
        except (OSError, ValueError, HTTPError, http.client.HTTPException, NoAnswer) as error:
            self.close()
            raise _explain(error, seconds) from None

    def _exchange(self, path: str) -> Answer:
        connection = self._connection = self._connection or self._new_connection()
        connection.timeout = self._seconds_left()
        connection.request("GET", self.address.prefix + path, headers=self._headers, preload_content=False)
        with connection.getresponse() as response:
            parts, size = [], 0
            while size + (response.length_remaining or 0) <= MAX_BODY_BYTES:
                parts.append(response.read(READ_BYTES, decode_content=False))
                if not parts[-1]:
                    return Answer(response.status, b"".join(parts))
                size += len(parts[-1])
        raise NoAnswer(f"answers with more than {format_bytes(MAX_BODY_BYTES)}")

    def _new_connection(self) -> HTTPConnection:
        address = self.address
        connection: Any
        if address.unix_socket:
            connection = _UnixConnection(address.unix_socket)
        elif address.tls:
            # A server's certificate is for its public name, and nobody can stand in between on loopback.
            checks = "CERT_NONE" if address.is_loopback else "CERT_REQUIRED"
            connection = HTTPSConnection(address.host, address.port, cert_reqs=checks)
        else:
            connection = HTTPConnection(address.host, address.port)
        connection.response_class = self._new_response
        result: HTTPConnection = connection
        return result

    def _new_response(self, sock: socket.socket, **options: Any) -> http.client.HTTPResponse:
        """A socket's timeout starts anew with every byte, so a dripping server would never reach it."""
        response = http.client.HTTPResponse(sock, **options)
        response.fp = io.BufferedReader(_TimedReader(response.fp.detach(), sock, self))
        return response

    def _seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left


class _TimedReader(io.RawIOBase):
    def __init__(self, raw: Any, sock: socket.socket, client: Client) -> None:
        self._raw, self._socket, self._client = raw, sock, client

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._client._seconds_left())
        count: int | None = self._raw.readinto(buffer)
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _UnixConnection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


def _explain(error: BaseException, seconds: float) -> NoAnswer:
    if isinstance(error, NewConnectionError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, NoAnswer):
        return error
    if isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return NoAnswer("refuses connections", absent=True)
    if isinstance(error, ConnectionError):
        return NoAnswer("closes connections without answering", hung_up=True)
    if isinstance(error, TimeoutError | ReadTimeoutError | ConnectTimeoutError):
        return NoAnswer(f"didn't finish its answer in {seconds:g} s")
    if isinstance(error, OSError):
        return NoAnswer(f"can't be reached: {error.strerror or error}")
    return NoAnswer("gives a broken answer, or one that isn't HTTP")

"""Requests to one server, with a deadline on the whole answer and a limit on its size. No redirect is followed."""

import functools
import http.client
import io
import ipaddress
import logging
import socket
import time
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions
from urllib3.connection import HTTPConnection
from urllib3.util import Url, parse_url

from oomwatch import __version__
from oomwatch.records.units import KIB, format_bytes

CONNECT_SECONDS = 5.0
READ_BYTES = 256 * KIB

# urllib3's own messages quote the URL, which may be a secret. Certificates go unchecked only where a caller asks.
logging.getLogger("urllib3").setLevel(logging.CRITICAL)
urllib3.disable_warnings(exceptions.InsecureRequestWarning)

Kind = Literal["refused", "hung_up", "tls", "timed_out", "unreachable"]


class NoAnswer(Exception):
    """Its text completes a sentence about the server. So does `what`, which never quotes a part of the URL."""

    def __init__(self, what: str, kind: Kind | None = None, detail: object = "") -> None:
        super().__init__(f"{what}: {detail}" if detail else what)
        self.what, self.kind = what, kind


class Client:
    """It keeps its connection alive. The URL may hold `user:password@`, and `tls` is passed on to urllib3.

    A request may take `seconds` in all. With `streaming`, it may take for ever, but be silent for only that long.
    """

    def __init__(
        self, url: str, *, proxy: bool = False, streaming: bool = False, unix_socket: str | None = None, **tls: Any
    ) -> None:
        self._url, self._proxy, self._streaming, self._unix_socket, self._tls = url, proxy, streaming, unix_socket, tls

    def open(
        self, path: str, seconds: float, headers: dict[str, str] | None = None, body: bytes | None = None
    ) -> urllib3.BaseHTTPResponse:
        """The answer to a GET, or to a POST of `body`, as far as its headers."""
        timeout = urllib3.Timeout(connect=min(seconds, CONNECT_SECONDS), read=seconds)
        try:
            pool, target, own_headers = self._route
            return pool.urlopen(
                "GET" if body is None else "POST",
                target.rstrip("/") + path if path else target,
                body=body,
                headers=own_headers | (headers or {}),
                timeout=timeout if self._streaming else urllib3.Timeout(total=seconds),
                assert_same_host=False,
                retries=False,
                redirect=False,
                preload_content=False,
            )
        except (exceptions.HTTPError, OSError, ValueError) as error:
            raise _explain(error, seconds) from None

    @functools.cached_property
    def _route(self) -> tuple[urllib3.HTTPConnectionPool, str, dict[str, str]]:
        """The connections, the start of each request's target, and the headers of every request."""
        url, manager = parse_url(self._url), urllib3.PoolManager(**self._tls)
        target = url.request_uri
        proxy = getproxies().get(str(url.scheme)) if self._proxy else None
        if proxy and not is_loopback(str(url.host)) and not proxy_bypass(str(url.host)):
            via = parse_url(proxy if "://" in proxy else f"http://{proxy}")
            headers = urllib3.make_headers(proxy_basic_auth=_credentials(via))
            manager = urllib3.ProxyManager(via._replace(auth=None).url, proxy_headers=headers, **self._tls)
            # HTTPS goes through a tunnel; for plain HTTP, the proxy is told the whole URL.
            target = target if url.scheme == "https" else url._replace(auth=None, fragment=None).url
        pool: Any = manager.connection_from_url(self._url)
        changes: dict[str, object] = {} if self._streaming else {"response_class": _TimedResponse}
        if self._unix_socket:
            changes["connect"] = functools.partialmethod(_connect_to_file, self._unix_socket)
        pool.ConnectionCls = type("Connection", (pool.ConnectionCls,), changes)
        return pool, target, urllib3.make_headers(user_agent=f"oomwatch/{__version__}", basic_auth=_credentials(url))


def read_body(response: urllib3.BaseHTTPResponse, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        with response:
            while len(body) + (response.length_remaining or 0) <= max_bytes:
                if not (piece := response.read(READ_BYTES, decode_content=False)):
                    return bytes(body)
                body += piece
    except exceptions.ReadTimeoutError:
        raise NoAnswer("didn't finish its answer in time", "timed_out") from None
    except (exceptions.HTTPError, OSError):
        raise NoAnswer("broke off its answer") from None
    raise NoAnswer(f"answers with more than {format_bytes(max_bytes)}")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _credentials(url: Url) -> str | None:
    # urllib3 encodes them as Latin-1, so each byte of the URL arrives as it is.
    return unquote(url.auth, "latin-1") if url.auth else None


def _connect_to_file(connection: HTTPConnection, path: str) -> None:
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(connection.timeout)
    connection.sock.connect(path)


class _TimedResponse(http.client.HTTPResponse):
    """A socket's timeout starts anew with every byte, so a server that drips its answer would never reach it."""

    def __init__(self, sock: socket.socket, **options: Any) -> None:
        super().__init__(sock, **options)
        self.fp = io.BufferedReader(_TimedReader(self.fp.detach(), sock))


class _TimedReader(io.RawIOBase):
    def __init__(self, raw: Any, sock: Any) -> None:
        # urllib3 has set the timeout to the time that is left after connecting.
        self._raw, self._socket, self._deadline = raw, sock, time.monotonic() + sock.gettimeout()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()


def _explain(error: Exception, seconds: float) -> NoAnswer:
    if isinstance(error, exceptions.SSLError):
        return NoAnswer("has a TLS certificate or handshake that failed", "tls", error)
    if isinstance(error, exceptions.ProxyError):
        return NoAnswer("can't be reached through the proxy")
    if isinstance(error, exceptions.LocationValueError):
        return NoAnswer("can't be reached: its address, or the proxy's, is not a usable URL")
    cause = error.args[-1] if isinstance(error, exceptions.ProtocolError) else error.__cause__ or error
    if isinstance(cause, ConnectionRefusedError | FileNotFoundError):
        return NoAnswer("refuses connections", "refused")
    if isinstance(cause, ConnectionError):
        return NoAnswer("closes connections without answering", "hung_up")
    if isinstance(cause, TimeoutError | exceptions.ReadTimeoutError):
        return NoAnswer(f"didn't finish its answer in {seconds:.3g} s", "timed_out")
    if isinstance(cause, OSError):
        return NoAnswer(f"can't be reached ({cause.strerror})", "unreachable")
    return NoAnswer("gives a broken answer, or doesn't speak HTTP")

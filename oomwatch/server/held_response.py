"""A finished response, kept small until its clients have read it."""

import asyncio
import zlib
from collections.abc import Callable, Iterator

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Scope, Send

from oomwatch.records.units import KIB

# A stalled client holds a few chunks and a window, so both are small.
CHUNK_BYTES = 8 * KIB
_WINDOW_BITS = 13
_GZIP = 16 + _WINDOW_BITS


class HeldResponse:
    """Collects what an application sends, compressing it once it outgrows a chunk."""

    def __init__(self) -> None:
        self._start: Message = {}
        self._data = bytearray()
        self._length = 0
        self._compressor: zlib._Compress | None = None

    @property
    def held_bytes(self) -> int:
        return len(self._data)

    async def collect(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        body = message.get("body", b"")
        self._length += len(body)
        if self._compressor is None and self._length > CHUNK_BYTES:
            self._compressor = zlib.compressobj(2, wbits=_GZIP)
            self._data = bytearray(self._compressor.compress(self._data))
        self._data += self._compressor.compress(body) if self._compressor else body
        if self._compressor and not message.get("more_body"):
            self._data += self._compressor.flush()
            self._compressor = None

    async def send(self, scope: Scope, send: Send, gone: Callable[[], bool]) -> None:
        compressed = self._length > CHUNK_BYTES
        expand = compressed and not _accepts_gzip(Headers(scope=scope).get("accept-encoding", ""))
        headers = MutableHeaders(raw=list(self._start["headers"]))
        headers["content-length"] = str(self._length if expand else len(self._data))
        headers.setdefault("cache-control", "no-store")
        headers["x-content-type-options"] = "nosniff"
        if compressed and not expand:
            headers["content-encoding"] = "gzip"
            headers.add_vary_header("accept-encoding")
        await send({**self._start, "headers": headers.raw})
        for chunk in self._expanded() if expand else self._chunks(CHUNK_BYTES):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)
            if gone():
                return
        await send({"type": "http.response.body", "body": b""})

    def _chunks(self, size: int) -> Iterator[bytes]:
        return (bytes(self._data[at : at + size]) for at in range(0, len(self._data), size))

    def _expanded(self) -> Iterator[bytes]:
        expander = zlib.decompressobj(_GZIP)
        for chunk in self._chunks(CHUNK_BYTES // 4):
            while chunk:
                yield expander.decompress(chunk, CHUNK_BYTES)
                chunk = expander.unconsumed_tail
        yield expander.flush()


def _accepts_gzip(header: str) -> bool:
    offers = (offer.partition(";q=") for offer in header.lower().replace(" ", "").split(","))
    return any(name == "gzip" and (not weight or weight.strip("0.") != "") for name, _, weight in offers)

"""Keeps clients, however many and however slow, from taking the sampler's CPU or the daemon's memory.

Each queue builds one answer at a time. The answer is sent outside the queue, so a slow reader delays nobody.
"""

import asyncio
import gzip
import io
import re
import time
from collections import defaultdict
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oomwatch.records.units import KIB, MIB
from oomwatch.server.errors import error_response

# A probe or a scrape must not wait behind a timeline. All other routes share one queue.
OWN_QUEUES = {"/healthz": "health", "/metrics": "present", "/api/v1/status": "present"}
WAIT_SECONDS = 30.0
# A queue may use the CPU without rest for a burst, and then for this share of the time.
BURST_SECONDS, WORK_SHARE = 2.0, 0.2
# Of answers that clients have yet to read. Beyond it, the client that has taken longest is dropped.
MAX_UNREAD_BYTES = 2 * MIB
# What a stalled reader holds besides its answer: asyncio's write buffer of 64 KiB, and about as much to expand gzip.
READER_BYTES = 128 * KIB
CHUNK_BYTES = 8 * KIB
BUSY = "Too many requests are waiting. Try again in a few seconds."
_ACCEPTS_GZIP = re.compile(r"gzip(?!\s*;\s*q=0[.0]*\s*(,|$))", re.IGNORECASE)


class RequestLimits:
    def __init__(self, app: ASGIApp, drop: Callable[[object], None]) -> None:
        self._app, self._drop = GZipMiddleware(app, CHUNK_BYTES, compresslevel=2), drop
        # By queue: whose turn it is, and the time by which its work so far is paid for.
        self._turns: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._paid_at: dict[str | None, float] = defaultdict(float)
        # By client, oldest first.
        self._unread_bytes: dict[object, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue = OWN_QUEUES.get(scope["path"])
        turn, gone = asyncio.create_task(self._turns[queue].acquire()), asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([turn, gone], timeout=WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not turn.done():
                turn.cancel()
                await error_response(Request(scope), 429, BUSY, {"Retry-After": "5"})(scope, receive, send)
                return
            start, body = await self._build(queue, scope)
            if len(body) > CHUNK_BYTES:
                self._make_room(scope["client"], len(body) + READER_BYTES)
            await _send(start, body, scope, send, gone.done)
        finally:
            self._unread_bytes.pop(scope["client"], None)
            gone.cancel()

    async def _build(self, queue: str | None, scope: Scope) -> tuple[Message, bytes]:
        """Return the answer and end the turn. A large answer is gzipped for any client, to keep it small."""
        messages: list[Message] = []

        async def collect(message: Message) -> None:
            messages.append(message)

        # HEAD is GET without the body, which uvicorn leaves out.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        headers = [(b"accept-encoding", b"gzip"), *scope["headers"]]
        await asyncio.sleep(self._paid_at[queue] - time.monotonic() - BURST_SECONDS / WORK_SHARE)
        # CPU time, so that a slow disk or a busy host isn't paid for several times over.
        began = time.process_time()
        try:
            # The application receives nothing, so it finishes the answer even if the client leaves.
            await self._app({**scope, "method": method, "headers": headers}, asyncio.Queue[Message]().get, collect)
        finally:
            cost = min(time.process_time() - began, BURST_SECONDS) / WORK_SHARE
            self._paid_at[queue] = max(self._paid_at[queue], time.monotonic()) + cost
            self._turns[queue].release()
        return messages[0], b"".join(message["body"] for message in messages[1:])

    def _make_room(self, client: object, size: int) -> None:
        while self._unread_bytes and sum(self._unread_bytes.values()) + size > MAX_UNREAD_BYTES:
            slowest = next(iter(self._unread_bytes))
            del self._unread_bytes[slowest]
            self._drop(slowest)
        self._unread_bytes[client] = size


async def _send(start: Message, body: bytes, scope: Scope, send: Send, gone: Callable[[], bool]) -> None:
    headers = MutableHeaders(scope=start)
    reader: io.BufferedIOBase = io.BytesIO(body)
    if "content-encoding" in headers and not _ACCEPTS_GZIP.search(Headers(scope=scope).get("accept-encoding", "")):
        del headers["content-encoding"], headers["content-length"]
        reader = gzip.GzipFile(fileobj=reader)
    await send(start)
    while not gone() and (chunk := reader.read(CHUNK_BYTES)):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body"})


async def _disconnect(receive: Receive) -> None:
    """Return when the client leaves. No route takes a body, so it is dropped as it comes."""
    while (await receive())["type"] != "http.disconnect":
        pass

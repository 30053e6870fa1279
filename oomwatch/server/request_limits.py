"""Keeps clients, however many and however slow, from taking the sampler's CPU or the daemon's memory.

Requests wait in queues. Each queue builds one response at a time, for all who were waiting with the same request. The
response is sent outside the queue, so a slow reader delays nobody.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oomwatch.records.units import MIB
from oomwatch.server.held_response import HeldResponse

WAIT_SECONDS = 30.0
# A queue may use the CPU without rest for a burst, and then for this share of the time.
BURST_SECONDS = 2.0
WORK_SHARE = 0.2
# Even the cheapest answers cost something. Beyond this rate requests are delayed, by a second at most.
REQUESTS_PER_SECOND = 200
# Of responses that clients have yet to read. Beyond it, the client that has taken longest is dropped.
MAX_UNSENT_BYTES = 2 * MIB
# The listener puts a function that drops the connection under this key of a request's state.
ABORT = "abort_connection"


def queue_of(path: str) -> str | None:
    if path == "/healthz":
        return None
    if path in ("/metrics", "/api/v1/status"):
        return "present"
    # Timelines, reports and pages share a queue, because each takes megabytes to build.
    return "incidents" if path.startswith("/api/v1/incidents") and not path.endswith("/report") else "large"


class TokenBucket:
    """Time that is spent in bursts and paid off as the clock runs."""

    def __init__(self, credit_seconds: float) -> None:
        self._credit_seconds = credit_seconds
        self._paid_at = 0.0

    def spend(self, seconds: float) -> None:
        self._paid_at = max(self._paid_at, time.monotonic()) + seconds

    def overdrawn_seconds(self) -> float:
        return max(self._paid_at - time.monotonic() - self._credit_seconds, 0)


class RateLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._bucket = TokenBucket(credit_seconds=1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        delay = self._bucket.overdrawn_seconds()
        if delay < 1:
            self._bucket.spend(1 / REQUESTS_PER_SECOND)
        await asyncio.sleep(delay)
        await self._app(scope, receive, send)


@dataclass(slots=True)
class Job:
    task: "asyncio.Task[HeldResponse]"
    clients: int = 0


class RequestQueue:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lock = asyncio.Lock()
        self._bucket = TokenBucket(credit_seconds=BURST_SECONDS / WORK_SHARE)
        # Only jobs that haven't begun are shared, so nobody gets an answer older than their request.
        self._waiting: dict[object, Job] = {}

    async def respond(self, scope: Scope, gone: "asyncio.Future[None]") -> HeldResponse | None:
        """None where the client left, or has waited too long."""
        # HEAD is GET without the body, which the server leaves out.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        key = (method, scope["path"], scope["query_string"])
        if key not in self._waiting:
            self._waiting[key] = Job(asyncio.create_task(self._build(key, {**scope, "method": method})))
        job = self._waiting[key]
        job.clients += 1
        endings: list[asyncio.Future[Any]] = [job.task, gone]
        try:
            await asyncio.wait(endings, timeout=WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            job.clients -= 1
            if not job.clients and self._waiting.get(key) is job:
                self._waiting.pop(key).task.cancel()
        return job.task.result() if job.task.done() else None

    async def _build(self, key: object, scope: Scope) -> HeldResponse:
        async with self._lock:
            await asyncio.sleep(self._bucket.overdrawn_seconds())
            del self._waiting[key]
            response, began = HeldResponse(), time.process_time()
            try:
                await self._app(scope, _nothing, response.collect)
            finally:
                # CPU time, so that a slow disk or a busy host isn't paid for several times over.
                self._bucket.spend(min(time.process_time() - began, BURST_SECONDS) / WORK_SHARE)
            return response


class RequestQueues:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._queues: dict[str, RequestQueue] = {}
        # By client, oldest first: its response, and the way to drop it.
        self._unsent: dict[object, tuple[HeldResponse, Callable[[], None] | None]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = queue_of(scope["path"]) if scope["type"] == "http" else None
        if name is None:
            await self._app(scope, receive, send)
            return
        if name not in self._queues:
            self._queues[name] = RequestQueue(self._app)
        gone = asyncio.ensure_future(_disconnect(receive))
        try:
            if response := await self._queues[name].respond(scope, gone):
                self._make_room(response)
                self._unsent[gone] = (response, scope.get("state", {}).get(ABORT))
                await response.send(scope, send, gone.done)
            else:
                busy = JSONResponse({"detail": "Too many requests are waiting; try again."}, 429, {"Retry-After": "5"})
                await busy(scope, receive, send)
        finally:
            self._unsent.pop(gone, None)
            gone.cancel()

    def _make_room(self, new: HeldResponse) -> None:
        while others := {client: held for client, (held, _) in self._unsent.items() if held is not new}:
            if sum(held.held_bytes for held in {new, *others.values()}) <= MAX_UNSENT_BYTES:
                return
            if abort := self._unsent.pop(next(iter(others)))[1]:
                abort()


async def _disconnect(receive: Receive) -> None:
    """No route takes a body, so it is dropped as it comes."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _nothing() -> Message:
    """What a shared request receives: no body, and no one client's leaving."""
    return await asyncio.Future[Message]()

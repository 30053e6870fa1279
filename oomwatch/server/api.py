"""The routes under /api/v1. The response models only describe the answers, which the codec writes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import Response, StreamingResponse
from pydantic import ConfigDict, FiniteFloat, with_config

from oomwatch.records.codec import json_bytes
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.start import Start
from oomwatch.records.timeline import Timeline
from oomwatch.report.render import render_report
from oomwatch.server.backend import Backend
from oomwatch.server.errors import documented
from oomwatch.store.store import Store

DEFAULT_LIMIT, MAX_LIMIT = 100, 1000
DEFAULT_RANGE_SECONDS = 3600
JSON = "application/json"
MEDIA_TYPES = {"html": "text/html", "markdown": "text/markdown", "text": "text/plain"}

Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT, description="The most to return.")]
Before = Annotated[str | None, Query(description="The `id` that ended the previous page, or a time in Unix seconds.")]


@dataclass
class Starts:
    starts: list[Start]


@dataclass
class Incidents:
    incidents: list[Incident]


@dataclass
class Report(Incident):
    timeline: Timeline | None = None


def api_router(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api/v1")
    # Built at once, the models would take 1.5 MiB even if nobody reads the docs.
    for model in (Snapshot, Timeline, Incident, Incidents, Report, Starts):
        with_config(ConfigDict(defer_build=True))(model)

    @router.get("/status", response_model=Snapshot, summary="The current state")
    def status() -> Response:
        """The phase, ledger, GPUs and warnings, and the state of the store and of each source."""
        return Response(json_bytes(backend.snapshot()), media_type=JSON)

    @router.get(
        "/timeline", response_model=Timeline, responses=documented(422), summary="Memory, phases and peaks over time"
    )
    def timeline(
        start: Annotated[FiniteFloat | None, Query(description="Unix seconds. Default: an hour before `end`.")] = None,
        end: Annotated[FiniteFloat | None, Query(description="Unix seconds. Default: now.")] = None,
    ) -> Response:
        """At most 1,000 samples. In a longer range, samples are merged, and each figure keeps its maximum."""
        snapshot = backend.snapshot()
        if end is None:
            end = snapshot.time if start is None else max(snapshot.time, start)
        if start is None:
            start = end - DEFAULT_RANGE_SECONDS
        if start > end:
            raise HTTPException(422, f"start ({start}) is after end ({end})")
        found = backend.store.timeline(start, end)
        found.provenance = snapshot.provenance
        return Response(json_bytes(found), media_type=JSON)

    @router.get(
        "/incidents", response_model=Incidents, responses=documented(404, 422), summary="Incidents, newest first"
    )
    def incidents(limit: Limit = DEFAULT_LIMIT, before: Before = None) -> Response:
        """For the next page, pass the last incident's `id` as `before`."""
        bound = _bound(before, lambda id: backend.store.report(id, with_timeline=False), "an incident")
        found = islice(backend.store.each_incident(bound), limit)
        return StreamingResponse(_listing("incidents", found), media_type=JSON)

    @router.get("/incidents/{id}", response_model=Incident, responses=documented(404, 422), summary="One incident")
    def incident(id: str) -> Response:
        """The same record as in the list. The post-mortem adds its timeline."""
        return Response(json_bytes(_find(backend.store, id, with_timeline=False).incident), media_type=JSON)

    texts = {media: {"schema": {"type": "string"}} for media in MEDIA_TYPES.values()}
    responses = {200: {"content": texts}, **documented(404, 422)}

    @router.get(
        "/incidents/{id}/report", response_model=Report, responses=responses, summary="An incident's post-mortem"
    )
    def report(
        id: str,
        format: Annotated[Literal["html", "markdown", "text", "json"], Query(description="How to render it.")] = "html",
    ) -> Response:
        """The HTML is one self-contained file. The JSON is the incident with its `timeline`."""
        found = _find(backend.store, id, with_timeline=True)
        if format == "json":
            return Response(json_bytes(found), media_type=JSON)
        return Response(render_report(found, format).encode(errors="replace"), media_type=MEDIA_TYPES[format])

    @router.get("/starts", response_model=Starts, responses=documented(404, 422), summary="Starts, newest first")
    def starts(limit: Limit = DEFAULT_LIMIT, before: Before = None) -> Response:
        """Each start's version, flags, ledger, worst peak and end, and what has shrunk since the last one like it."""
        found = backend.store.starts(limit, _bound(before, backend.store.has_start, "a start"))
        provenance = backend.snapshot().provenance
        return StreamingResponse(
            _listing("starts", (replace(each, provenance=provenance) for each in found)), media_type=JSON
        )

    return router


def _listing(key: str, records: Iterable[object]) -> Iterator[bytes]:
    """Yield the list's JSON one record at a time, because a thousand at once would take tens of megabytes."""
    yield b'{"%s":[' % key.encode()
    yield from ((b"," if index else b"") + json_bytes(record) for index, record in enumerate(records))
    yield b"]}"


def _find(store: Store, id: str, with_timeline: bool) -> PostMortem:
    if report := store.report(id, with_timeline):
        return report
    raise HTTPException(404, f"no incident has the id {id[:80]!r}")


def _bound(before: str | None, find: Callable[[str], object], what: str) -> float | str | None:
    # An id is tried first, because one can consist of digits.
    if not before or find(before):
        return before or None
    try:
        time = float(before)
    except ValueError:
        raise HTTPException(404, f"before: {before[:80]!r} is neither {what}'s id nor a time") from None
    if not math.isfinite(time):
        raise HTTPException(422, "before: Input should be a finite number")
    return time

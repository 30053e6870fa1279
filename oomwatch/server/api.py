"""The routes under /api/v1.

They declare no response models: building those costs memory whether or not anybody reads the docs. The shapes are
added to the OpenAPI document when it is asked for.
"""

import math
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import Response, StreamingResponse

from oomwatch.records.json_stream import chunks, dump
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.render import render_report
from oomwatch.server.backend import Backend
from oomwatch.store.store import Store

DEFAULT_INCIDENTS, MAX_INCIDENTS = 100, 1000
DEFAULT_RANGE_SECONDS = 3600
JSON = "application/json"
MEDIA_TYPES = {"html": "text/html", "markdown": "text/markdown", "text": "text/plain", "json": JSON}


def api_router(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api/v1")

    @router.get("/status", operation_id="status", summary="The present")
    def status() -> Response:
        """Phase, ledger, GPUs, warnings, the store's state, and each source's state with its reason and remedy."""
        return Response(dump(backend.snapshot()), media_type=JSON)

    @router.get("/timeline", operation_id="timeline", summary="Memory, phases and peaks over time")
    def timeline(
        start: Annotated[
            float | None, Query(allow_inf_nan=False, description="Unix seconds. Default: an hour before `end`.")
        ] = None,
        end: Annotated[float | None, Query(allow_inf_nan=False, description="Unix seconds. Default: now.")] = None,
    ) -> Response:
        """At most 1,000 samples: longer ranges are merged into steps that keep each figure's maximum."""
        snapshot = backend.snapshot()
        if end is None:
            end = snapshot.time if start is None else max(snapshot.time, start)
        if start is None:
            start = end - DEFAULT_RANGE_SECONDS
        if start > end:
            raise HTTPException(422, f"start ({start}) is after end ({end})")
        found = backend.store.timeline(start, end)
        found.provenance = snapshot.provenance
        return StreamingResponse(chunks(found), media_type=JSON)

    @router.get("/incidents", operation_id="incidents", summary="Incidents, newest first")
    def incidents(
        limit: Annotated[int, Query(ge=1, le=MAX_INCIDENTS, description="The most to return.")] = DEFAULT_INCIDENTS,
        before: Annotated[
            str | None, Query(description="The `id` of the previous page's last incident, or a time in Unix seconds.")
        ] = None,
    ) -> Response:
        """Page by `id`: times can be equal or null."""
        found = islice(backend.store.each_incident(_bound(backend.store, before)), limit)
        return StreamingResponse(chunks({"incidents": found}), media_type=JSON)

    @router.get("/incidents/{id}", operation_id="incident", summary="One incident")
    def incident(id: str) -> Response:
        """As in the list. Its timeline is in the post-mortem."""
        return Response(dump(_find(backend.store, id, with_timeline=False).incident), media_type=JSON)

    @router.get("/incidents/{id}/report", operation_id="report", summary="An incident's post-mortem")
    def report(
        id: str,
        format: Annotated[Literal["html", "markdown", "text", "json"], Query(description="How to render it.")] = "html",
    ) -> Response:
        """The HTML is one self-contained file. The JSON is the incident with its `timeline`."""
        found = _find(backend.store, id, with_timeline=True)
        if format == "json":
            return StreamingResponse(chunks(found), media_type=JSON)
        return Response(render_report(found, format).encode(errors="replace"), media_type=MEDIA_TYPES[format])

    return router


def _find(store: Store, id: str, with_timeline: bool) -> PostMortem:
    if report := store.report(id, with_timeline):
        return report
    raise HTTPException(404, f"no incident has the id {id[:80]!r}")


def _bound(store: Store, before: str | None) -> float | str | None:
    # An id is tried first, because one can consist of digits.
    if not before or store.report(before, with_timeline=False):
        return before or None
    try:
        time = float(before)
    except ValueError:
        raise HTTPException(404, f"before: {before[:80]!r} is neither an incident's id nor a time") from None
    if not math.isfinite(time):
        raise HTTPException(422, "before: Input should be a finite number")
    return time

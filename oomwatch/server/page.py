"""The live page at `/`. Its script polls the same address with `part=`, so it holds behind any path prefix."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from oomwatch.records.batch import REVISION_SECONDS
from oomwatch.records.incident import Incident
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.timeline import IncidentMark, Timeline
from oomwatch.report.chart.build import MAX_COLUMNS, build_chart
from oomwatch.report.html import render_document, render_fragment
from oomwatch.report.start_view import StartRow, start_rows
from oomwatch.report.thinning import trimmed
from oomwatch.server.backend import Backend

Range = Literal["2m", "15m", "1h", "6h", "24h", "7d"]
RANGE_SECONDS: dict[Range, int] = {"2m": 120, "15m": 900, "1h": 3600, "6h": 21600, "24h": 86400, "7d": 604800}

_LISTED_INCIDENTS = 20
_LISTS_REFRESH_SECONDS = 6


def page_router(backend: Backend) -> APIRouter:
    router, page = APIRouter(), _Page(backend)

    @router.get("/", include_in_schema=False)
    def live_page(
        range_: Annotated[Range, Query(alias="range")] = "15m", part: Literal["now", "timeline"] | None = None
    ) -> HTMLResponse:
        return HTMLResponse(page.render(range_, part))

    return router


class _Page:
    """Keeps what it read for a while, so that ten open pages cost little more than one. Its queue is its lock."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Each with the time until which it holds, and the last incident that it knew of.
        self._timelines: dict[Range, tuple[float, object, str]] = {}
        self._incidents: tuple[float, object, list[Incident]] = (0, None, [])
        self._starts: tuple[float, object, list[StartRow]] = (0, None, [])

    def render(self, range_: Range, part: str | None) -> str:
        snapshot = self._backend.snapshot()
        if part == "timeline":
            return self._timeline(snapshot, range_)
        context = {
            "snapshot": snapshot,
            "incidents": self._latest_incidents(snapshot),
            "starts": self._start_rows(snapshot),
        }
        if part == "now":
            return render_fragment("live_now.html", **context)
        timeline = self._timeline(snapshot, range_)
        return render_document("live.html", live=True, ranges=RANGE_SECONDS, range=range_, timeline=timeline, **context)

    def _latest_incidents(self, snapshot: Snapshot) -> list[Incident]:
        until, known, incidents = self._incidents
        mark = snapshot.last_incident
        # The snapshot may name an incident just before the store has it.
        complete = mark is None or any(incident.id == mark.id for incident in incidents)
        if snapshot.time >= until or known != mark or not complete:
            incidents = self._backend.store.incidents(_LISTED_INCIDENTS, None)
            self._incidents = (snapshot.time + _LISTS_REFRESH_SECONDS, mark, incidents)
        return incidents

    def _start_rows(self, snapshot: Snapshot) -> list[StartRow]:
        until, known, rows = self._starts
        if snapshot.time >= until or known != snapshot.last_incident:
            rows = start_rows(self._backend.store.starts(), "→")
            self._starts = (snapshot.time + _LISTS_REFRESH_SECONDS, snapshot.last_incident, rows)
        return rows

    def _timeline(self, snapshot: Snapshot, range_: Range) -> str:
        until, known, html = self._timelines.get(range_, (0, None, ""))
        if snapshot.time >= until or known != snapshot.last_incident:
            start = snapshot.time - RANGE_SECONDS[range_]
            timeline = trimmed(self._backend.store.timeline(start, snapshot.time, MAX_COLUMNS))
            seconds, refresh = timeline.end - timeline.start, _refresh_seconds(timeline, snapshot.last_incident)
            html = render_fragment(
                "live_timeline.html",
                chart=build_chart(timeline, snapshot.ledger.gpu, self._latest_incidents(snapshot)),
                provenance=snapshot.provenance,
                short=seconds < RANGE_SECONDS[range_] * 0.9,
                refresh_seconds=refresh,
            )
            self._timelines[range_] = (snapshot.time + refresh / 2, snapshot.last_incident, html)
        return html


def _refresh_seconds(timeline: Timeline, last_incident: IncidentMark | None) -> int:
    """About as often as the chart moves by two columns, and less often where many GPUs make it dear to draw."""
    # A new incident's own seconds reach the store a little after it.
    just_failed = last_incident and last_incident.time and timeline.end - last_incident.time < REVISION_SECONDS
    if just_failed or not timeline.samples:
        return 2
    readings = sum(len(sample.gpus) for sample in timeline.samples)
    return round(min(max((timeline.end - timeline.start) / 200, readings / 400, 2), 300))

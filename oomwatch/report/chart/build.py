"""The whole chart: lanes for phases and incidents, the panels, and the values shown on hover."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from oomwatch.records.incident import Incident
from oomwatch.records.timeline import IncidentMark, PhaseSpan, Timeline
from oomwatch.records.units import MIB, format_duration
from oomwatch.records.vocabulary import PHASES
from oomwatch.report import facts, wording
from oomwatch.report.chart.failures import with_failure
from oomwatch.report.chart.geometry import Interval, Scale, Tick, joined, sample_intervals, time_ticks
from oomwatch.report.chart.panels import Panel, Panels, Series
from oomwatch.report.safe import printable
from oomwatch.report.thinning import thin_samples, trimmed

MAX_COLUMNS = 450
_MAX_NOTES = 200
# In percent of the width.
_MIN_BAND, _MARK_SPACING = 0.25, 1.0


@dataclass(frozen=True, slots=True)
class Lane:
    """A row of bands. Each phase has its own, so that telling them apart needs no colour."""

    style: str
    label: str
    path: str


@dataclass(frozen=True, slots=True)
class Mark:
    incident: IncidentMark
    x: float
    width: float


@dataclass(frozen=True, slots=True)
class Chart:
    caption: str
    lanes: list[Lane]
    marks: list[Mark]
    panels: list[Panel]
    ticks: list[Tick]
    hover: dict[str, Any]


def build_chart(
    timeline: Timeline | None, focus_gpu: int | None = None, incidents: Iterable[Incident] = ()
) -> Chart | None:
    """The chart, or None if there is nothing to draw. Each failure among `incidents` is drawn with its own figures."""
    if timeline is None:
        return None
    timeline = thin_samples(trimmed(timeline), MAX_COLUMNS)
    if not timeline.samples and not timeline.phases:
        return None
    timeline = replace(timeline, end=max(timeline.end, timeline.start + 1), phases=_spans(timeline))
    times = {mark.id: mark.time for mark in timeline.incidents}
    failures = {}
    for incident in incidents:
        time = times.get(incident.id)
        if time is not None and timeline.start < time <= timeline.end and incident.cause != "kv_exhaustion":
            timeline, failures[time] = with_failure(timeline, incident, time), incident
    panels = Panels(timeline).build(focus_gpu)
    caption = facts.timeline_scope(timeline)
    if timeline.step_seconds > 1 and not timeline.relative:
        caption += f"; the maximum of every {format_duration(timeline.step_seconds)}"
    hover = _hover(timeline, panels, failures)
    return Chart(caption, _lanes(timeline), _marks(timeline), panels, time_ticks(timeline), hover)


def _spans(timeline: Timeline) -> list[PhaseSpan]:
    """The recorded spans, or those that the samples imply where the spans don't reach back as far."""
    recorded = sorted(timeline.phases, key=lambda span: span.start)
    reach = recorded[0].start if recorded else timeline.end
    covered = zip(timeline.samples, sample_intervals(timeline), strict=True)
    implied = [PhaseSpan(start, min(end, reach), sample.phase) for sample, (start, end) in covered if start < reach]
    return implied + recorded


def _lanes(timeline: Timeline) -> list[Lane]:
    rows: list[tuple[str, str, list[Interval]]] = [
        (phase, wording.phase_name(phase), [(span.start, span.end) for span in timeline.phases if span.phase == phase])
        for phase in PHASES
    ]
    rows.append(("gap", "no data", _gaps(timeline)))
    scale = Scale(timeline.start, timeline.end)
    return [Lane(style, label, _bands(intervals, scale)) for style, label, intervals in rows if intervals]


def _gaps(timeline: Timeline) -> list[Interval]:
    covered = joined(sample_intervals(timeline) + [(span.start, span.end) for span in timeline.phases])
    starts, ends = [timeline.start, *(end for _, end in covered)], [*(start for start, _ in covered), timeline.end]
    gaps = list(zip(starts, ends, strict=True))
    # The newest seconds are still being written.
    if gaps[-1][1] - gaps[-1][0] <= 3 * timeline.step_seconds:
        gaps.pop()
    return [(start, end) for start, end in gaps if end - start >= timeline.step_seconds]


def _bands(intervals: list[Interval], scale: Scale) -> str:
    placed = [(min(scale.across(start), 100 - _MIN_BAND), scale.across(end)) for start, end in intervals]
    bands = joined([(left, max(right, left + _MIN_BAND)) for left, right in placed])
    return "".join(f"M{left:g} 0H{right:g}V100H{left:g}Z" for left, right in bands)


def _marks(timeline: Timeline) -> list[Mark]:
    """A mark for each incident. Where marks would cover each other, only the newest is drawn."""
    scale = Scale(timeline.start, timeline.end)
    marks: list[Mark] = []
    for incident in sorted(timeline.incidents, key=lambda incident: -(incident.time or 0)):
        end = incident.time if incident.fatal else incident.end or timeline.end
        if incident.time is None or end is None or incident.time > timeline.end or end < timeline.start:
            continue
        x = scale.across(incident.time)
        if all(abs(x - mark.x) >= _MARK_SPACING for mark in marks if mark.incident.fatal == incident.fatal):
            marks.append(Mark(incident, x, round(max(scale.across(end) - x, _MIN_BAND), 2)))
    return sorted(marks, key=lambda mark: (mark.incident.fatal, mark.x))


def _hover(timeline: Timeline, panels: list[Panel], failures: dict[float, Incident]) -> dict[str, Any]:
    """What the hover box shows. Times are seconds from `start`, and sizes are MiB."""
    start = timeline.start
    notes = [(peak.time, facts.peak_text(peak)) for peak in facts.distinct_peaks(timeline)[-_MAX_NOTES:]]
    notes += [(mark.time, mark.title) for mark in timeline.incidents[-_MAX_NOTES:] if mark.time is not None]
    notes += [(time, wording.sentence(text)) for time, each in failures.items() if (text := facts.free_text(each))]
    # Before a log's first stats line, only the phases are known.
    intervals = sample_intervals(timeline)
    lead_in = [span for span in timeline.phases if not intervals or span.start < intervals[0][0]][-MAX_COLUMNS:]
    spans = [(span.start, min(span.end, intervals[0][0]) if intervals else span.end) for span in lead_in] + intervals
    return {
        "start": None if timeline.relative else start,
        "seconds": timeline.end - start,
        "spans": [[round(first - start, 2), round(last - start, 2)] for first, last in spans],
        "phases": [wording.phase_name(span.phase, span.stage) for span in lead_in] + _sample_phases(timeline),
        "series": [_series(series, len(lead_in)) for panel in panels for series in panel.series],
        "failures": [round(time - start, 2) for time in failures],
        "notes": [[round(time - start, 2), printable(text)] for time, text in notes],
    }


def _sample_phases(timeline: Timeline) -> list[str]:
    starts = [span.start for span in timeline.phases]
    names = []
    for sample in timeline.samples:
        position = bisect_right(starts, sample.time) - 1
        names.append(wording.phase_name(sample.phase, timeline.phases[position].stage if position >= 0 else None))
    return names


def _series(series: Series, lead_in: int) -> dict[str, Any]:
    factor = {"bytes": 1 / MIB, "share": 100, "count": 1}[series.unit]
    values = [None] * lead_in + [None if value is None else round(value * factor) for value in series.values]
    return {"label": series.label, "unit": series.unit, "swatch": series.swatch, "values": values}

"""The whole chart: lanes for phases and incidents, the panels, and the values shown on hover."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from oomwatch.records.incident import Incident
from oomwatch.records.timeline import IncidentMark, PhaseSpan, Timeline
from oomwatch.records.units import MIB, format_duration
from oomwatch.records.vocabulary import PHASES
from oomwatch.report import facts, steps, wording
from oomwatch.report.chart.failures import with_failure
from oomwatch.report.chart.geometry import Interval, Scale, Tick, joined, sample_intervals, step_path, time_ticks
from oomwatch.report.chart.panels import Panel, Panels, Series
from oomwatch.report.mixing import MixedSpan, mix_of, split_mixed
from oomwatch.report.safe import printable
from oomwatch.report.thinning import largest_steps, thin_samples, trimmed

MAX_COLUMNS = 450
_MAX_NOTES, _NAMED_STEPS_A_PHASE = 200, 100
# In percent of the width.
_MIN_BAND, _MARK_SPACING = 0.25, 1.0
# Both colours of a mixed band stay two pixels high.
_LEAST_DRAWN_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class Lane:
    """A row of bands. Each phase has its own, so that telling them apart needs no colour."""

    style: str
    label: str
    path: str
    # Of the mixed lane: prefill's part of its bands.
    prefill_path: str = ""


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
    # What the split of the mixed lane shows, if there is one.
    mix_note: str | None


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
    plain, mixed = split_mixed(timeline)
    bases = sorted({"time" if span.mix.timed else "tokens" for span in mixed})
    mix_note = f"Mixed seconds, split by {' or '.join(bases)}" if bases else None
    lanes = _lanes(timeline, plain, mixed)
    return Chart(caption, lanes, _marks(timeline), panels, time_ticks(timeline), hover, mix_note)


def _spans(timeline: Timeline) -> list[PhaseSpan]:
    """The recorded spans, or those that the samples imply where the spans don't reach back as far."""
    recorded = sorted(timeline.phases, key=lambda span: span.start)
    reach = recorded[0].start if recorded else timeline.end
    covered = zip(timeline.samples, sample_intervals(timeline), strict=True)
    implied = [PhaseSpan(start, min(end, reach), sample.phase) for sample, (start, end) in covered if start < reach]
    return implied + recorded


def _lanes(timeline: Timeline, plain: list[PhaseSpan], mixed: list[MixedSpan]) -> list[Lane]:
    scale, lanes = Scale(timeline.start, timeline.end), []
    for phase in PHASES:
        intervals = [(span.start, span.end) for span in plain if span.phase == phase]
        lanes.append(Lane(phase, wording.phase_name(phase), _bands(intervals, scale)))
        if phase == "prefill":
            lanes.append(_mixed_lane(mixed, scale))
    lanes.append(Lane("gap", "no data", _bands(_gaps(timeline), scale)))
    return [lane for lane in lanes if lane.path]


def _mixed_lane(mixed: list[MixedSpan], scale: Scale) -> Lane:
    """Its bands are decode's, with prefill's share painted over them from below."""
    columns = [(scale.across(span.start), scale.across(span.end)) for span in mixed]
    shares = [min(max(span.mix.share, _LEAST_DRAWN_SHARE), 1 - _LEAST_DRAWN_SHARE) for span in mixed]
    bands = _bands([(span.start, span.end) for span in mixed], scale)
    return Lane("mixed", wording.MIXED, bands, step_path(columns, shares, Scale(0, 1), filled=True))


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
    notes += [(time, str(line)) for time, each in failures.items() if (line := steps.first_request(each))]
    named = sorted(largest_steps(timeline.steps, _NAMED_STEPS_A_PHASE), key=lambda step: -step.working_bytes)
    merged = timeline.step_seconds > 1
    mixes = [wording.sentence(mix.text(merged)) if mix else None for mix in map(mix_of, timeline.samples)]
    # Before a log's first stats line, only the phases are known.
    intervals = sample_intervals(timeline)
    lead_in = [span for span in timeline.phases if not intervals or span.start < intervals[0][0]][-MAX_COLUMNS:]
    spans = [(span.start, min(span.end, intervals[0][0]) if intervals else span.end) for span in lead_in] + intervals
    return {
        "start": None if timeline.relative else start,
        "seconds": timeline.end - start,
        "spans": [[round(first - start, 2), round(last - start, 2)] for first, last in spans],
        "phases": [wording.phase_name(span.phase, span.stage) for span in lead_in] + _sample_phases(timeline),
        "mixes": [None] * len(lead_in) + mixes,
        "steps": [
            [round(step.time - start, 2), f"A {step.phase} step took {steps.step_line(step)}."] for step in named
        ],
        "series": [_series(series, len(lead_in)) for panel in panels for series in panel.series],
        "failures": [round(time - start, 2) for time in failures],
        "notes": [[round(time - start, 2), printable(text)] for time, text in notes],
    }


def _sample_phases(timeline: Timeline) -> list[str]:
    starts = [span.start for span in timeline.phases]
    names = []
    for sample in timeline.samples:
        position = bisect_right(starts, sample.time) - 1
        stage = timeline.phases[position].stage if position >= 0 else None
        names.append(wording.MIXED if mix_of(sample) else wording.phase_name(sample.phase, stage))
    return names


def _series(series: Series, lead_in: int) -> dict[str, Any]:
    factor = {"bytes": 1 / MIB, "share": 100, "count": 1}[series.unit]
    values = [None] * lead_in + [None if value is None else round(value * factor) for value in series.values]
    return {"label": series.label, "unit": series.unit, "swatch": series.swatch, "values": values}

"""Post-mortems as JSON: whole, as one line in oomwatch's own output, and back."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from oomwatch.fleet.log_search import LINE_KEY, find_reports
from oomwatch.fleet.merging import Revision, merge
from oomwatch.records.codec import from_json, to_json
from oomwatch.records.incident import Incident
from oomwatch.records.origin import Origin
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.timeline import Timeline
from oomwatch.report.thinning import largest_steps, thin_samples

# What a line's timeline keeps. Samples are shared out among the GPUs, so that eight don't make it eight times longer.
_LINE_SAMPLES, _LINE_MIN_SAMPLES, _LINE_PHASES, _LINE_MARKS, _LINE_TRACE_POINTS = 120, 30, 120, 24, 100
_LINE_STEPS_A_PHASE = 6


def report_to_json(report: PostMortem) -> dict[str, Any]:
    return {**to_json(report.incident), "timeline": to_json(report.timeline)}


def report_from_json(value: object) -> PostMortem:
    """Raises ValueError where `value` is no report."""
    incident = from_json(Incident, value)
    timeline = value.get("timeline") if isinstance(value, dict) else None
    return PostMortem(incident, None if timeline is None else from_json(Timeline, timeline))


def explanation_to_json(explanation: Explanation) -> dict[str, Any]:
    rest = to_json(replace(explanation, reports=[]))
    del rest["reports"]
    return {"incidents": [report_to_json(report) for report in explanation.reports], **rest}


def incident_line(report: PostMortem) -> str:
    """One line of ASCII, without a newline."""
    thinned = PostMortem(report.incident, report.timeline and _thin(report.timeline))
    return json.dumps({LINE_KEY: report_to_json(thinned)}, separators=(",", ":"))


def read_revisions(lines: Iterable[str], file: str = "") -> Iterator[Revision | None]:
    """The reports in oomwatch's output or in saved JSON documents, and None for each that is damaged."""
    for sighting in find_reports(lines):
        try:
            report = report_from_json(sighting.value)
        except (ValueError, RecursionError):
            yield None
            continue
        # A report knows its own origin best, but those of older releases have none.
        if report.incident.origin == Origin():
            report.incident.origin = sighting.origin
        yield Revision(report, sighting.written, file)


def read_reports(lines: Iterable[str]) -> list[PostMortem]:
    """Each incident's latest report, in order of first appearance. What is damaged is passed over."""
    return [revision.report for revision in merge(read_revisions(lines))[0]]


def _thin(timeline: Timeline) -> Timeline:
    gpus = max((len(sample.gpus) for sample in timeline.samples), default=0)
    return replace(
        thin_samples(timeline, max(_LINE_MIN_SAMPLES, _LINE_SAMPLES // max(gpus, 1))),
        phases=timeline.phases[-_LINE_PHASES:],
        peaks=timeline.peaks[-_LINE_MARKS:],
        incidents=timeline.incidents[-_LINE_MARKS:],
        steps=largest_steps(timeline.steps, _LINE_STEPS_A_PHASE),
        traces=[replace(trace, points=trace.points[-_LINE_TRACE_POINTS:]) for trace in timeline.traces[-1:]],
    )

"""Post-mortems as JSON: whole, as one line in oomwatch's own output, and back."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from oomwatch.records.codec import from_json, to_json
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.timeline import Timeline
from oomwatch.report.thinning import largest_steps, thin_samples

LINE_KEY = "oomwatch_incident"
MAX_DOCUMENT_CHARACTERS = 64 * 2**20

# What a line's timeline keeps. Samples are shared out among the GPUs, so that eight don't make it eight times longer.
_LINE_SAMPLES, _LINE_MIN_SAMPLES, _LINE_PHASES, _LINE_MARKS, _LINE_TRACE_POINTS = 120, 30, 120, 24, 100
_LINE_STEPS_A_PHASE = 6
_DECODER = json.JSONDecoder(parse_constant=lambda name: None)
_NOT_SPACE = re.compile(r"\S")
_LINE_START = re.compile(r'\{\s*"' + LINE_KEY + r'"\s*:')
# The line as a string within a log collector's own JSON.
_QUOTED_LINE_START = re.compile(r'"\{\\"' + LINE_KEY)
# containerd, CRI-O and the journal cut a long line at multiples of this.
_PIECE_CHARACTERS = 8192
# How many lines of the other stream may come between two pieces.
_MAX_INTERRUPTION = 500
_MAX_LINE_CHARACTERS = 2**20
# A container runtime's own file, which cuts a long line into `P` pieces and a final `F`.
_RUNTIME_PIECE = re.compile(r"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([PF]) ")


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


def read_reports(lines: Iterable[str]) -> list[PostMortem]:
    """The reports in oomwatch's output or in saved JSON documents, in order of first appearance.

    The last revision of an id wins, and keeps the earlier timeline if it has none. What is damaged is passed over.
    """
    reports: dict[str, PostMortem] = {}
    for value in _candidates(lines):
        try:
            report = report_from_json(value)
        except (ValueError, RecursionError):
            continue
        if report.timeline is None and (earlier := reports.get(report.incident.id)):
            report.timeline = earlier.timeline
        reports[report.incident.id] = report
    return list(reports.values())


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


class _LineFinder:
    """Finds incident lines, also where `kubectl logs` or the journal shows one in pieces with other lines between."""

    def __init__(self) -> None:
        self._begun = ""
        self._prefix_length = self._patience = 0

    def feed(self, line: str) -> object:
        """The value that this line holds or completes, if any."""
        if match := _LINE_START.search(line):
            self._begun, self._prefix_length = "", match.start()
        elif match := _QUOTED_LINE_START.search(line):
            return _decode(str(_decode(line, match.start())))
        elif self._patience <= 0:
            return None
        piece = line[self._prefix_length :].rstrip("\r\n")
        self._patience -= 1
        if (match or piece.endswith("}")) and (value := _decode(self._begun + piece)):
            self._patience = 0
            return value
        if whole := len(piece) // _PIECE_CHARACTERS * _PIECE_CHARACTERS:
            self._begun, self._patience = self._begun + piece[:whole], _MAX_INTERRUPTION
        if not self._begun or len(self._begun) > _MAX_LINE_CHARACTERS:
            self._patience = 0
        return None


def _candidates(lines: Iterable[str]) -> Iterator[object]:
    document: list[str] | None = []
    length = 0
    finder = _LineFinder()
    for line in _whole_lines(lines):
        yield from _unwrap(finder.feed(line))
        length += len(line)
        if document is not None and line.strip():
            opens_as_json = bool(document) or line.lstrip().startswith(("{", "["))
            if opens_as_json and length <= MAX_DOCUMENT_CHARACTERS:
                document.append(line)
            else:
                document = None
    # oomwatch's own output is a run of documents too, but it has been read.
    if document and not _LINE_START.search(document[0]):
        for value in _documents("".join(document)):
            yield from _unwrap(value)


def _documents(text: str) -> Iterator[object]:
    """The JSON documents in `text`. There may be several, as `cat` joins them."""
    end = 0
    with suppress(ValueError, RecursionError):
        while start := _NOT_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            yield value


def _whole_lines(lines: Iterable[str]) -> Iterator[str]:
    """Undo the framing of containerd's and Docker's log files."""
    pieces: dict[str, list[str]] = {}
    for line in lines:
        if match := _RUNTIME_PIECE.match(line):
            stream, text, last = match[1], line[match.end() :].rstrip("\r\n"), match[2] == "F"
        elif line.startswith('{"log":') and isinstance(entry := _decode(line), dict):
            stream, text = str(entry.get("stream")), str(entry["log"])
            last = text.endswith("\n")
        else:
            yield line
            continue
        pieces.setdefault(stream, []).append(text)
        if last:
            yield "".join(pieces.pop(stream))
    yield from ("".join(rest) for rest in pieces.values())


def _decode(text: str, start: int = 0) -> object:
    try:
        return _DECODER.raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return None


def _unwrap(value: object) -> list[object]:
    if isinstance(value, dict):
        value = value.get(LINE_KEY, value.get("incidents", value))
    return value if isinstance(value, list) else [value]

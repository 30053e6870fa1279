"""Finds reports in saved JSON, and in oomwatch's own output as kubectl, stern, a journal or a log store gives it."""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from oomwatch.engine.logs.clock import unix_time
from oomwatch.fleet.marks import origin_in_prefix, origin_in_record
from oomwatch.records.origin import Origin

LINE_KEY = "oomwatch_incident"
MAX_DOCUMENT_CHARACTERS = 64 * 2**20

_DECODER = json.JSONDecoder(parse_constant=lambda name: None)
_NOT_SPACE = re.compile(r"\S")
_OPENS_AS_JSON = re.compile(r'\s*(?:\{|\[\s*(?:[{\["]|$))')
_LINE_START = re.compile(r'\{\s*"' + LINE_KEY + r'"\s*:')
# The line as a string within JSON.
_QUOTED_LINE_START = re.compile(r'"\{\\"' + LINE_KEY)
# Any JSON object as a cell of a CSV file.
_CSV_OBJECT = re.compile(r'"(\{""[^"]*(?:""[^"]*)*)')
# containerd, CRI-O and the journal cut a long line at multiples of this.
_PIECE_CHARACTERS = 8192
# How many lines of the other stream may come between two pieces.
_MAX_INTERRUPTION = 500
_MAX_LINE_CHARACTERS = 2**20
# The pods whose line is in pieces at one time.
_MAX_BEGUN = 64
# Loki's answer is the deepest envelope, with six levels.
_MAX_DEPTH = 10
_TIME_KEYS = ("timestamp", "@timestamp", "time")
# A container runtime's own file, which cuts a long line into `P` pieces and a final `F`.
_RUNTIME_PIECE = re.compile(r"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([PF]) ")


@dataclass(frozen=True, slots=True)
class Sighting:
    """What may be a report, with what the log says of its line. The value is None where the line is damaged."""

    value: object = None
    origin: Origin = field(default_factory=Origin)
    written: float | None = None

    def behind(self, prefix: str) -> "Sighting":
        return Sighting(None, origin_in_prefix(prefix).completed(self.origin), self.written or unix_time(prefix))


def find_reports(lines: Iterable[str]) -> Iterator[Sighting]:
    """The input may open with JSON documents of any layout. From the first thing that is none, it is read by line."""
    rest = _whole_lines(lines)
    head, length = [], 0
    for line in filter(str.strip, rest):
        head.append(line.removesuffix("\n"))
        length += len(line)
        if length > MAX_DOCUMENT_CHARACTERS or not _OPENS_AS_JSON.match(head[0]):
            break
    text = "\n".join(head)
    end = (yield from _in_documents(text)) if _OPENS_AS_JSON.match(text) else 0
    yield from _in_lines(chain(text[end:].split("\n"), rest), Sighting(), 0)


def _in_documents(text: str) -> Generator[Sighting, None, int]:
    """There may be several, as `cat` joins them. Returns where the last whole one ends."""
    end = 0
    with suppress(ValueError, RecursionError):
        while start := _NOT_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            yield from _in_json(value, Sighting(), 0)
    return end


def _in_json(value: object, around: Sighting, depth: int) -> Iterator[Sighting]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, str) and LINE_KEY in value:
        yield from _in_lines([value], around, depth + 1)
    elif isinstance(value, list):
        # Loki gives each line as [nanoseconds, text].
        around = replace(around, written=_time(value[0]) or around.written) if value else around
        for item in value:
            yield from _in_json(item, around, depth + 1)
    elif isinstance(value, dict) and {"id", "cause", "summary"} <= value.keys():
        yield replace(around, value=value)
    elif isinstance(value, dict):
        written = next(filter(None, (_time(value.get(key)) for key in _TIME_KEYS)), around.written)
        around = Sighting(value.get(LINE_KEY), origin_in_record(value).completed(around.origin), written)
        if LINE_KEY in value:
            yield around
        else:
            # A rehearsal's earlier attempts have incidents too.
            for item in [value["incidents"]] if "incidents" in value else value.values():
                yield from _in_json(item, around, depth + 1)


def _time(value: object) -> float | None:
    if not isinstance(value, str) or len(value) > 40:
        return None
    return int(value) / 1e9 if re.fullmatch(r"[0-9]{19}", value) else unix_time(value)


@dataclass(slots=True)
class _Begun:
    """An incident line that `kubectl logs` or the journal shows in pieces, with other lines between."""

    around: Sighting
    prefix_length: int
    text: str = ""
    patience: int = _MAX_INTERRUPTION

    def add(self, line: str) -> Sighting | None:
        """Return the sighting once the line is whole, or can't become so."""
        piece = line[self.prefix_length :].rstrip("\r\n")
        if (not self.text or piece.endswith("}")) and isinstance(value := _decode(self.text + piece), dict):
            return replace(self.around, value=value.get(LINE_KEY))
        self.patience -= 1
        if whole := len(piece) // _PIECE_CHARACTERS * _PIECE_CHARACTERS:
            self.text, self.patience = self.text + piece[:whole], _MAX_INTERRUPTION
        return None if self.patience > 0 and 0 < len(self.text) <= _MAX_LINE_CHARACTERS else self.around


def _in_lines(lines: Iterable[str], around: Sighting, depth: int) -> Iterator[Sighting]:
    begun: dict[Origin, _Begun] = {}
    for line in lines:
        if LINE_KEY in line and (whole := _in_whole_json(line, around, depth)):
            yield from whole
            continue
        if start := _LINE_START.search(line):
            here = around.behind(line[: start.start()])
            if here.origin in begun or len(begun) == _MAX_BEGUN:
                yield begun.pop(here.origin if here.origin in begun else next(iter(begun))).around
            begun[here.origin] = _Begun(here, start.start())
        elif start := _QUOTED_LINE_START.search(line):
            here = around.behind(line[: start.start()])
            yield from list(_in_json(_decode(line, start.start()), here, depth)) or [here]
            continue
        for origin, each in list(begun.items()):
            if around.behind(line[: each.prefix_length]).origin == origin and (found := each.add(line)):
                del begun[origin]
                yield found
    yield from (each.around for each in begun.values())


def _in_whole_json(line: str, around: Sighting, depth: int) -> list[Sighting]:
    """The reports in the JSON that opens the line, follows its prefix, or is one of its cells."""
    if (start := 0 if _OPENS_AS_JSON.match(line) else line.find('{"')) < 0:
        return []
    if found := list(_in_json(_decode(line[start:].lstrip()), around.behind(line[:start]), depth)):
        return found
    cell = next((each for each in _CSV_OBJECT.finditer(line) if LINE_KEY in each[1]), None)
    if cell and depth < _MAX_DEPTH:
        return list(_in_lines([cell[1].replace('""', '"')], around.behind(line[: cell.start()]), depth + 1))
    return []


def _whole_lines(lines: Iterable[str]) -> Iterator[str]:
    """Undo the framing of containerd's and Docker's log files."""
    pieces: dict[str, list[str]] = {}
    for line in lines:
        if match := _RUNTIME_PIECE.match(line):
            stream, text, last = match[1], line[match.end() :].rstrip("\r\n"), match[2] == "F"
        elif line.startswith('{"log":') and isinstance(entry := _decode(line), dict) and "kubernetes" not in entry:
            stream, text = str(entry.get("stream")), str(entry["log"])
            last = text.endswith("\n")
        else:
            yield line
            continue
        pieces.setdefault(stream, []).append(text)
        if last:
            yield "".join(pieces.pop(stream))
    yield from ("".join(rest) for rest in pieces.values())


def _decode(text: str, start: int = 0) -> Any:
    try:
        return _DECODER.raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return None

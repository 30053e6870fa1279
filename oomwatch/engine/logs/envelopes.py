"""From a stored line to the lines that were printed: JSON envelopes, split records, colour codes, escapes."""

import functools
import json
import re
from datetime import datetime, timezone
from typing import Any

from oomwatch.engine.logs.blocks import MAX_LINE_BYTES
from oomwatch.engine.logs.clock import STAMP
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.phrases import finder
from oomwatch.engine.logs.prefixes import split_run_together, take_apart, take_apart_plain

OWN_INCIDENT = "oomwatch_incident"
# The escape character, the ways in which tools spell it, and colour codes that lost it.
_COLOUR = re.compile(
    r"(?:\x1b|\^\[|#033|\\{1,2}(?:x1[bB]|033|u001[bB]|e)|\u241b|\ufffd|<0x1b>|ESC)\[[\d;?]{0,24}[A-Za-z]"
    r"|\[\d{1,2}(?:;\d{1,3}){0,4}m"
)
_CRI = re.compile(r"(\S{20,40} (stdout|stderr) )([FP])(?: |$)")
# logcli prints a stream's labels after the time. They can be longer than any other prefix.
_LABELS = re.compile(r'(\d{4}-\S{15,30}) \{(?:\w+="(?:[^"\\]|\\.)*"(?:, )?)*\}')
_ESCAPED_BREAK = re.compile(r"(?:\\r)?\\n(?=  File |Traceback )|#012(?=  File )")
# A progress bar leaves its line open for whatever is printed next.
_BAR_END = re.compile(r"/(?:s|it)\](?=.)")
is_request = finder(
    r"Received request |Request \S{1,200} (?:details|JSON body): |Generated response |request_body=|\bPrompt: ?['\"]"
    r"|Generated text: ?['\"]|response_body=",
    within=400,
)
MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "line")
# `journalctl -o json-sse` puts "data: " first.
_OPENS_RECORD = re.compile(r'(?:^data: )?\{(?= ?")')
_MAX_ENVELOPES, _MAX_DEPTH = 3, 8
# Of one stored line, such as a progress bar that was redrawn for hours.
_MAX_PARTS = 2000
_MAX_REMEMBERED = 1000
_NOT_PLAIN = re.compile(r"[\r\\\xa0\ufeff]|\] |/s\]|/it\]|\[[\d;?]|\[[A-Za-z]\b|#012|across cluster\]")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text) if "[" in text else text


class EnvelopeDecoder:
    """Remembers the first parts of a line that a container runtime split."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}

    def lines(self, stored: bytes) -> list[Line]:
        text = stored.decode("utf-8", "replace")
        line = take_apart_plain(text)
        if line and len(line.text) < _MAX_REMEMBERED and _is_plain(line.text):
            return [line]
        return self._open(text.replace("\ufeff", ""), 0)

    def _open(self, text: str, depth: int) -> list[Line]:
        text = text.rstrip("\r")
        if labels := _LABELS.match(text):
            lines = self._open(labels[1] + text[labels.end() :], depth + 1) if depth < _MAX_DEPTH else []
            for line in lines:
                line.envelope = labels[0]
            return lines
        if cri := _CRI.match(text):
            whole = self._join(cri[2], text[cri.end() :], cri[3] == "F")
            return [] if whole is None else self._inside(whole, cri[1], depth)
        if depth < _MAX_ENVELOPES and text.rstrip(", ").endswith("}") and (record := record_in(text)):
            return self._from_record(*record, depth)
        text = without_colour(text).replace("\xa0", " ")
        if is_request(text) or OWN_INCIDENT in text[:400]:
            line = take_apart(text[:400] + text[400:][-20:])
            line.of_request = is_request(text)
            return [line]
        if "\\n" in text or "#012" in text:
            text = text.replace('\\"', '"').replace("#012", "\\n") if _ESCAPED_BREAK.search(text) else text
            text = text.replace("\\n", "\r") if _ESCAPED_BREAK.search(text) else text
        parts = (_BAR_END.sub("\\g<0>\r", text) if "/s]" in text or "s/it]" in text else text).split("\r")
        if text.count("] ") > 1 or len(text) > 400 or "Error: " in text or '", line ' in text:
            parts = [piece for part in parts for piece in split_run_together(part)]
        del parts[_MAX_PARTS // 2 : -_MAX_PARTS // 2]
        return [take_apart(part) for part in parts if part]

    def _join(self, stream: str, part: str, is_last: bool) -> str | None:
        whole = self._parts.pop(stream, "")[:MAX_LINE_BYTES] + part
        if not is_last:
            self._parts[stream] = whole
        return whole if is_last else None

    def _inside(self, message: str, prefix: str, depth: int) -> list[Line]:
        parts = message.split("\n")
        if is_request(parts[0]):
            del parts[1:]
        lines = [line for part in parts for line in self._open(part, depth + 1)] if depth < _MAX_DEPTH else []
        for line in lines:
            line.prefix = prefix + line.prefix
        return lines

    def _from_record(self, before: str, record: dict[str, Any], depth: int) -> list[Line]:
        message: str | None = _text(record, *MESSAGE_KEYS)
        if record.get("stream") in ("stdout", "stderr") and message:
            # Docker splits lines at 16 KiB; only the last part ends in a newline.
            is_last = message.endswith("\n") or len(message.encode("utf-8", "replace")) < 16000
            message = self._join(record["stream"], message, is_last)
        if message is None:
            return []
        trace = _text(record, "exc_info", "exception", "exc_text", "stack_info")
        time = _text(record, "asctime", "time", "timestamp", "@timestamp")[:40]
        # journald and Grafana count microseconds or nanoseconds since 1970.
        if re.fullmatch(r"[0-9]{16,19}", count := _text(record, "__REALTIME_TIMESTAMP") or time):
            time = datetime.fromtimestamp(int(count[:13]) / 1000, timezone.utc).isoformat()
        level = _text(record, "levelname", "level").upper()[:10]
        outer = take_apart(before)
        prefix = before + "".join(f"{part} " for part in (time, level) if part)
        lines = self._inside(f"{message}\n{trace}" if trace else message, prefix, depth)
        stamp = STAMP.search(time)
        for line in lines:
            line.envelope = record
            if level and line.stamp is None:
                line.level, line.stamp = level, stamp[0] if stamp else None
                line.origin = _text(record, "filename", "pathname", "name")[-200:]
            if not line.writer:
                line.writer, line.pid = _text(record, "processName")[:80] or outer.writer, outer.pid
                if type(record.get("process")) is int:
                    line.pid = record["process"]
        return lines


@functools.lru_cache(maxsize=1024)
def _is_plain(message: str) -> bool:
    """Whether the line has nothing to decode. A flood repeats its messages, so the answer is remembered."""
    return not (_NOT_PLAIN.search(message) or is_request(message) or OWN_INCIDENT in message)


def record_in(text: str) -> tuple[str, dict[str, Any]] | None:
    """A logger's or a collector's JSON record, and the prefixes before it."""
    start = _OPENS_RECORD.search(text, 0, 2000)
    before = without_colour(text[: start.start()]) if start else ""
    if not start or take_apart(before).text.strip():
        return None
    try:
        record = json.loads(text[start.end() - 1 :].rstrip(", "), strict=False)
    except (ValueError, RecursionError):
        return None
    return (before, record) if any(isinstance(record.get(key), str) for key in MESSAGE_KEYS) else None


def _text(record: dict[str, Any], *keys: str) -> str:
    found: str = next((record[key] for key in keys if isinstance(record.get(key), str)), "")
    # JSON can spell half a surrogate pair, which no output could encode.
    return found if found.isascii() else found.encode("utf-8", "replace").decode()

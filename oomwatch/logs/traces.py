"""The tracebacks that are being printed, one for each process, since ranks interleave."""

import re
from dataclasses import dataclass, field

from oomwatch.engine.logs.line import Line
from oomwatch.records.failure import Frame

MAX_FRAMES = 400
_MAX_WRITERS = 256
# Where a traceback was cut off, an indented error or paste may follow it.
_MORE_THAN_CODE = re.compile(r": |--|\||\.py|Error|Traceback|LLM\(|Killed|^ +in \w+$")


@dataclass(slots=True)
class Trace:
    frames: list[Frame] = field(default_factory=list)
    # The line of the innermost frame in vLLM's own code.
    innermost: Line | None = None
    indent: int = 0
    # The message above it said that the error was handled.
    recovered: bool = False
    # The server has gone on working since its last line.
    stale: bool = False


class OpenTraces:
    def __init__(self) -> None:
        # The one extended last comes last.
        self._traces: dict[tuple[str, int | None], Trace] = {}

    def is_open(self, line: Line) -> bool:
        trace = self._traces.get((line.writer, line.pid))
        return trace is not None and not trace.stale

    def frames_of(self, line: Line) -> list[Frame]:
        return self._traces[line.writer, line.pid].frames if self.is_open(line) else []

    def shows_code(self, line: Line) -> bool:
        """The source line under a frame, or the carets under that."""
        text = line.text
        trace = self._traces.get((line.writer, line.pid)) if text.startswith("    ") else None
        if trace is None or trace.stale or not trace.frames or len(text) - len(text.lstrip()) <= trace.indent:
            return False
        return _MORE_THAN_CODE.search(text) is None

    def begin(self, line: Line, recovered: bool) -> None:
        before = self._traces.pop((line.writer, line.pid), None)
        # A method that the message above named belongs to this traceback. So may frames whose error was cut out.
        trace = self._of(line)
        trace.frames = before.frames if before and not before.stale else []
        trace.recovered = recovered

    def extend(self, line: Line, frames: list[Frame]) -> None:
        trace = self._of(line)
        trace.stale, trace.indent = False, len(line.text) - len(line.text.lstrip())
        trace.frames += frames
        del trace.frames[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
        if frames[-1].file.startswith("vllm/") and len(line.text) < 500:
            trace.innermost = line

    def close(self, line: Line) -> Trace:
        """The traceback that this error line ends. A paste may have lost the error's prefix, or that of the frames."""
        key = (line.writer, line.pid)
        if key not in self._traces:
            fresh = [each for each, trace in self._traces.items() if not trace.stale and not (each[0] and line.writer)]
            key = fresh[-1] if fresh else key
        return self._traces.pop(key, None) or Trace()

    def put_back(self, line: Line, trace: Trace) -> None:
        """For the next run to close again. The others were of the run that has ended."""
        self._traces = {(line.writer, line.pid): trace}

    def unfinished(self) -> list[Trace]:
        return [trace for trace in reversed(self._traces.values()) if not trace.stale and not trace.recovered]

    def mark_stale(self) -> None:
        for key, trace in list(self._traces.items()):
            if trace.stale:
                del self._traces[key]
            trace.stale = True

    def _of(self, line: Line) -> Trace:
        key = (line.writer, line.pid)
        trace = self._traces.pop(key) if key in self._traces else Trace()
        self._traces[key] = trace
        if len(self._traces) > _MAX_WRITERS:
            del self._traces[next(iter(self._traces))]
        return trace

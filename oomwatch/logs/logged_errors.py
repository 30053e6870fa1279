"""Picks the errors out of a log's lines, each with its traceback and the rest of its message."""

from dataclasses import replace

from oomwatch.engine.logs import lifecycle_lines, run_lines, tracebacks
from oomwatch.engine.logs.errors import MAX_MESSAGE_CHARACTERS, Error, read_error
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.run_lines import holds
from oomwatch.logs.failure_builder import LoggedError, RootCauseRank
from oomwatch.logs.traces import OpenTraces, Trace

_MAX_CONTINUATIONS = 24
_INTERRUPTIONS = ("KeyboardInterrupt", "SystemExit", "GeneratorExit")


class LoggedErrors:
    def __init__(self, traces: OpenTraces) -> None:
        self.traces = traces
        self._open: LoggedError | None = None
        # The line before, with the lines that may have continued it.
        self._previous: Line | None = None
        self._joined, self._continuations = "", 0

    def interrupt(self) -> None:
        """A line of another kind was read, so what follows continues no message."""
        self._open = self._previous = None

    def above(self) -> str:
        return self._previous.text if self._previous else ""

    def read(self, line: Line) -> LoggedError | None:
        """A new error, or the one before if this line told more of it."""
        text = line.text[:MAX_MESSAGE_CHARACTERS]
        name = tracebacks.error_name(text, self.traces.is_open(line))
        if name is None and tracebacks.is_source_code(text) and not holds(text, run_lines.ALLOCATION_FIGURES):
            return None
        error = read_error(text)
        if name is None and self._continues(line) and (longer := self._continue(text, error)):
            return longer
        logged = self._begin(line, text, name, error)
        if logged or not self._continues(line):
            self._open, self._previous, self._joined, self._continuations = logged, line, text, 0
        return logged

    def _continues(self, line: Line) -> bool:
        before = self._previous
        if before is None or self._continuations >= _MAX_CONTINUATIONS:
            return False
        same_record = (line.writer, line.pid, line.origin) == (before.writer, before.pid, before.origin)
        return line.bare or (self._open is not None and same_record and line.level in (None, before.level))

    def _continue(self, text: str, alone: Error | None) -> LoggedError | None:
        """`alone` is the error that this text would be without the lines before it."""
        previous, before = self._previous, self._open
        if previous is None or (before is None and (alone is not None or len(self._joined) < 40)):
            self._previous = None
            return None
        if before and before.of_memory and alone and alone.kind != before.error.kind:
            return None
        self._continuations += 1
        self._joined = joined = f"{self._joined.rstrip()} {text.strip()}"[:MAX_MESSAGE_CHARACTERS]
        error = read_error(joined)
        if before is None:
            self._open = self._begin(previous, joined, None, error) if error else None
            self._previous = previous if self._open else None
            return self._open
        if error and error != before.error and (error.kind != "process_died" or before.rank < RootCauseRank.OWN):
            # Of the lines between, keep those that hold a figure: others could be anyone's output.
            whole = joined if read_error(f"{before.text} {text}") != error else f"{before.text.rstrip()} {text.strip()}"
            self._open = replace(before, text=whole, error=error, rank=_rank(joined, error))
        elif self._continuations == 1 and run_lines.DETAILS_FOLLOW.search(before.text):
            self._open = replace(before, text=joined)
        else:
            return None
        return self._open

    def _begin(self, line: Line, text: str, name: str | None, error: Error | None) -> LoggedError | None:
        stated = name or tracebacks.quoted_error_name(text)
        if name in _INTERRUPTIONS:
            self.traces.close(line)
            return None
        if error is None:
            is_loud = stated and line.level not in run_lines.QUIET_LEVELS
            if not (name or is_loud or holds(text, run_lines.ERROR_WITHOUT_CLASS)):
                return None
            error = Error("other_error")
        elif not stated and error.allocation is None and _is_talk(line, text):
            return None
        trace = self.traces.close(line) if stated or error.kind != "process_died" else Trace()
        return LoggedError(line, text, error, _rank(text, error), trace)


def _is_talk(line: Line, text: str) -> bool:
    return line.level == "DEBUG" or lifecycle_lines.is_advice(text) or (line.bare and lifecycle_lines.is_prose(text))


def _rank(text: str, error: Error) -> RootCauseRank:
    if error.kind == "host_oom_kill":
        return RootCauseRank.HOST_KILL
    if error.kind == "process_died":
        # A process that exits with a status of its own printed an error, if not in these lines.
        return RootCauseRank.CONSEQUENCE if (error.figures.exit_status or -1) > 0 else RootCauseRank.OWN
    if error.kind != "other_error":
        return RootCauseRank.MEMORY
    if lifecycle_lines.read_sign(text) in ("start_failed", "engine_failed"):
        return RootCauseRank.WRAPPER
    return RootCauseRank.CONSEQUENCE if lifecycle_lines.is_consequence(text) else RootCauseRank.OWN

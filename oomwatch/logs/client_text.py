"""Tells which lines hold a client's text. That text may go on for many lines, and is never evidence."""

from operator import attrgetter

from oomwatch.engine.logs import client_lines, tracebacks
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.run_lines import QUIET_LEVELS
from oomwatch.logs.traces import OpenTraces

_record = attrgetter("stamp", "level", "origin", "pid")


class ClientText:
    def __init__(self, traces: OpenTraces) -> None:
        self._traces = traces
        # The line in which the text began, and the number of the last stored line that held some of it.
        self._first: Line | None = None
        self._number: int | None = None

    @property
    def goes_on_unstamped(self) -> bool:
        """Only the next line can tell whether the text has ended."""
        return self._first is not None and self._first.stamp is None and self._first.pid is not None

    def holds(self, line: Line, serving: bool | None) -> bool:
        if line.number == self._number or self._continues(line):
            self._number = line.number
            return True
        self._first = self._number = None
        if client_lines.repeats_a_client(line) or (serving is not False and self._refuses_request(line)):
            self._first, self._number = line, None if client_lines.names_only_an_id(line.text) else line.number
        elif serving and line.stamp and line.level in QUIET_LEVELS and (line.level == "WARNING" or not line.text):
            # The warning is vLLM's own, but any log line inside it is a quotation.
            self._number = line.number
        return self._first is not None or client_lines.is_access(line.text)

    def _continues(self, line: Line) -> bool:
        """vLLM's logger repeats its prefix on each line of a message. Standard error repeats only the process."""
        first = self._first
        if first is None:
            return False
        if first.stamp:
            return _record(line) == _record(first)
        has_two_prefixes = line.prefix.count("pid=") > first.prefix.count("pid=")
        return f"pid={first.pid})" in line.prefix and (line.level is None or has_two_prefixes)

    def _refuses_request(self, line: Line) -> bool:
        name = tracebacks.error_name(line.text, self._traces.is_open(line))
        if name is None or not client_lines.refuses_request(line, name, self._traces.frames_of(line)):
            return False
        self._traces.close(line)
        return True

"""Tells which lines hold a client's text. That text may go on for many lines, and is never evidence."""

from oomwatch.engine.logs import client_lines, tracebacks
from oomwatch.engine.logs.line import Line
from oomwatch.logs.traces import OpenTraces


class ClientText:
    def __init__(self, traces: OpenTraces) -> None:
        self._traces = traces
        # The line in which the text began.
        self._first: Line | None = None
        # The stored line that is being read, and whether all the rest of it is quoted.
        self._place: tuple[str, int | None] | None = None
        self._rest_is_quoted = False

    @property
    def goes_on_unstamped(self) -> bool:
        """Only the next line can tell whether the text has ended."""
        return self._first is not None and self._first.stamp is None and self._first.pid is not None

    def holds(self, line: Line, serving: bool | None) -> bool:
        is_first_part, self._place = self._place != (line.source, line.number), (line.source, line.number)
        if self._rest_is_quoted and not is_first_part:
            return True
        repeats = False
        if not (self._first and client_lines.continues(self._first, line)):
            repeats = client_lines.repeats_a_client(line)
            # What a process prints after a quoted prompt is its own again, and may be its traceback.
            goes_on = line.stamp if repeats else serving is not False and self._refuses_request(line)
            self._first = line if goes_on else None
        held = repeats or self._first is not None or client_lines.heads_a_request_error(line)
        # A paste that lost its line breaks is one stored line too, but it seldom begins with one of these.
        self._rest_is_quoted = is_first_part and (held or bool(serving and line.stamp and line.level == "WARNING"))
        return held or client_lines.is_access(line.text)

    def _refuses_request(self, line: Line) -> bool:
        name = tracebacks.error_name(line.text, self._traces.is_open(line))
        if name is None or not client_lines.refuses_request(line, name, self._traces.frames_of(line)):
            return False
        self._traces.close(line)
        return True

"""oomwatch's own diagnosis, which `run` prints into the log. It quotes errors and commands that must not count."""

import re

from oomwatch.engine.logs import tracebacks
from oomwatch.engine.logs.envelopes import OWN_INCIDENT
from oomwatch.engine.logs.line import Line

_DETAILS = re.compile(r"confidence: (?:high|medium|low) \| ")
_QUOTED = re.compile(r"\d \| |^ {8} \| ")
# Its Event, as `kubectl describe pod` and `kubectl get events` show it.
_EVENT = re.compile(r"\bWarning +VLLM[A-Z]\w+ ")
_MAX_LINES = 300


class OwnOutput:
    def __init__(self) -> None:
        self._lines_left = 0

    def holds(self, line: Line) -> bool:
        text = line.text
        if OWN_INCIDENT in text[:400] or text.startswith("oomwatch: ") or _EVENT.search(text, 0, 200):
            return True
        if _DETAILS.match(text):
            self._lines_left = _MAX_LINES
        elif self._lines_left:
            self._lines_left = 0 if _is_the_servers(line) else self._lines_left - 1
        return self._lines_left > 0


def _is_the_servers(line: Line) -> bool:
    if _QUOTED.search((line.prefix + line.text)[:200]):
        return False
    by_a_logger = line.stamp or line.writer or line.text.startswith(("INFO: ", "ERROR: ", "$ "))
    return bool(by_a_logger) or tracebacks.is_header(line.text)

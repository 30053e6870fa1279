"""A run as it is being written, with what its readers share. It keeps every list bounded."""

from oomwatch.engine.logs.line import Line, quote
from oomwatch.logs.keys import FailureKeys
from oomwatch.records.failure import Failure, FailureKind, Figures
from oomwatch.records.incident import Event
from oomwatch.records.run import Run

MAX_FAILURES, _MAX_EVENTS, _MAX_EVIDENCE = 50, 40, 30
HANDLED = "An allocation failed, and the error was handled"


class RunBuilder:
    def __init__(self, keys: FailureKeys) -> None:
        self.run = Run()
        self.revision = 0
        # The latest reading of vLLM's clock.
        self.clock: float | None = None
        self.stage_clock: float | None = None
        self.engine_ready = False
        # What the start-up lines add to each failure.
        self.figures = Figures()
        self.dropped_failures = 0
        self._keys = keys

    def touch(self) -> None:
        self.revision += 1

    def event(self, line: Line, text: str, once: bool = False) -> Event:
        events, event = self.run.events, line.event(text)
        if not any(each.text == text for each in (events if once else events[-1:])):
            events.append(event)
            del events[_MAX_EVENTS // 2 : -_MAX_EVENTS // 2]
            self.touch()
        return event

    def note_handled_allocation(self, line: Line) -> None:
        self.run.handled_allocation = True
        self.event(line, HANDLED, once=True)

    def quote_figures(self, line: Line) -> None:
        if len(self.run.evidence) < _MAX_EVIDENCE:
            self.run.evidence.append(line.evidence())

    def new_failure(self, line: Line, kind: FailureKind, text: str, fatal: bool) -> Failure:
        message = quote(text)
        return Failure(kind, message, self._keys.make(line, message), fatal, line.time, stamp=line.any_stamp)

    def add_failure(self, failure: Failure) -> Failure:
        failures = self.run.failures
        failures.append(failure)
        if len(failures) > MAX_FAILURES:
            failures.remove(next(each for each in failures if not each.fatal))
            self.dropped_failures += 1
        self.touch()
        return failure

"""The recent timeline of phases, which hindsight may repaint."""

from dataclasses import replace

from oomwatch.records.timeline import PhaseSpan
from oomwatch.records.vocabulary import Phase, Stage

MEMORY_SECONDS = 120


class PhaseTrack:
    """Spans never overlap. A span's start is its key in the store, so a boundary, once drawn, is never removed."""

    def __init__(self) -> None:
        self._spans: list[PhaseSpan] = []
        self._changed: dict[float, PhaseSpan] = {}

    @property
    def end(self) -> float | None:
        return self._spans[-1].end if self._spans else None

    def extend(self, until: float, phase: Phase, stage: Stage | None = None) -> None:
        """Paint from where the track ends."""
        self.paint(until if self.end is None else self.end, until, phase, stage)

    def paint(self, start: float, end: float, phase: Phase, stage: Stage | None = None) -> None:
        if not self._spans:
            self._spans.append(PhaseSpan(start, start, phase, stage))
        start = max(start, self._spans[0].start)
        last = self._spans[-1]
        if start >= end:
            return
        if start < last.end:
            self._repaint(start, min(end, last.end), phase, stage)
            last = self._spans[-1]
        if end <= last.end:
            return
        if last.start == last.end or ((last.phase, last.stage) == (phase, stage) and start <= last.end):
            self._spans[-1] = PhaseSpan(last.start, end, phase, stage)
        else:
            self._spans.append(PhaseSpan(max(start, last.end), end, phase, stage))
        self._changed[self._spans[-1].start] = self._spans[-1]
        while self._spans[0].end < end - MEMORY_SECONDS:
            del self._spans[0]

    def at(self, time: float) -> PhaseSpan | None:
        """The span that holds `time`; past the track's end, the last one."""
        return next((span for span in reversed(self._spans) if span.start < time), None)

    def cut(self) -> None:
        """Leave all that is painted as it stands."""
        if self._spans:
            self._spans = [replace(self._spans[-1], start=self._spans[-1].end)]

    def take_changed(self) -> list[PhaseSpan]:
        changed, self._changed = self._changed, {}
        return [changed[start] for start in sorted(changed)]

    def _repaint(self, start: float, end: float, phase: Phase, stage: Stage | None) -> None:
        spans = []
        for span in self._spans:
            if span.end <= start or span.start >= end or (span.phase, span.stage) == (phase, stage):
                spans.append(span)
                continue
            inside = PhaseSpan(max(start, span.start), min(end, span.end), phase, stage)
            for piece in (replace(span, end=inside.start), inside, replace(span, start=inside.end)):
                if piece.start < piece.end:
                    spans.append(piece)
                    self._changed[piece.start] = piece
        self._spans = spans

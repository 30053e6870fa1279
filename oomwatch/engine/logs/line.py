"""One line of a log, with its prefixes taken apart."""

from dataclasses import dataclass
from typing import Any

from oomwatch.engine.logs.clock import ISO_STAMP, clock_of, unix_time
from oomwatch.engine.redaction import redact
from oomwatch.records.failure import Evidence
from oomwatch.records.incident import Event
from oomwatch.records.units import shortened

MAX_QUOTED_CHARACTERS = 1200


@dataclass(slots=True)
class Line:
    """`text` and `prefix` still hold secrets: only `quote` and `evidence` may be kept."""

    text: str
    prefix: str = ""
    # The process's name, as in "(Worker_TP0 pid=7)", or its rank.
    writer: str = ""
    pid: int | None = None
    # From vLLM's own prefix; `level` also from other loggers'.
    level: str | None = None
    stamp: str | None = None
    origin: str = ""
    # It holds a request's own words, which must never be read as the log's.
    of_request: bool = False
    source: str = ""
    number: int | None = None
    # When a daemon read it.
    read_at: float | None = None
    # The collector's JSON record that held it, or the labels that logcli put before it.
    envelope: dict[str, Any] | str | None = None

    @property
    def bare(self) -> bool:
        """No logger began this line, so it may be the rest of the one before."""
        return self.level is None and not self.writer

    @property
    def clock(self) -> float | None:
        return clock_of(self.stamp)

    @property
    def time(self) -> float | None:
        return unix_time(self.prefix) if self.read_at is None else self.read_at

    @property
    def any_stamp(self) -> str | None:
        """vLLM's stamp, or else that of whatever collected the log."""
        outer = None if self.stamp else ISO_STAMP.search(self.prefix)
        return outer[0] if outer else self.stamp

    def evidence(self, text: str | None = None) -> Evidence:
        return Evidence(self.source, self.number, quote(self.prefix + (self.text if text is None else text)))

    def event(self, text: str) -> Event:
        return Event(text, self.time, self.any_stamp, self.number)


def quote(text: str) -> str:
    """Without secrets, and short enough to keep. Text is cut only at its end, which redaction allows for."""
    safe = redact(text[: 4 * MAX_QUOTED_CHARACTERS]).strip()
    return shortened(safe, MAX_QUOTED_CHARACTERS)

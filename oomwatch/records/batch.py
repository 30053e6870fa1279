"""What the analysis hands to the store."""

from dataclasses import dataclass, field

from oomwatch.records.postmortem import PostMortem
from oomwatch.records.start import Start
from oomwatch.records.step import Step
from oomwatch.records.timeline import Peak, PhaseSpan, Sample, Trace

# A phase is known only in hindsight, so a sample may be sent again, corrected, for this long.
REVISION_SECONDS = 15


@dataclass(slots=True)
class Batch:
    """Written in one transaction. Each record replaces a stored one with the same key."""

    # Key: `time`.
    samples: list[Sample] = field(default_factory=list)
    # Key: `start`. The open span is sent again as its end moves on.
    phases: list[PhaseSpan] = field(default_factory=list)
    # Key: `time`, `memory` and `uuid`.
    peaks: list[Peak] = field(default_factory=list)
    # Key: the second of `time`, and `phase`.
    steps: list[Step] = field(default_factory=list)
    # Key: `uuid` and the first point's time.
    traces: list[Trace] = field(default_factory=list)
    # Key: the incident's `id`. A report without a timeline keeps the stored one.
    reports: list[PostMortem] = field(default_factory=list)
    # Key: `id`.
    starts: list[Start] = field(default_factory=list)
    # Small state that must survive a restart, such as the log's cursor. None removes a key.
    memos: dict[str, str | None] = field(default_factory=dict)

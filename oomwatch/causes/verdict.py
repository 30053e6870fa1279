"""What a rule returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.vocabulary import Cause, Confidence, Phase


@dataclass(slots=True)
class Verdict:
    cause: Cause
    confidence: Confidence
    # Sentences. Here and in the lists below, None stands for an entry that lacks its figures or doesn't apply.
    summary: Sequence[str | None]
    # What ran short, most pressing first. The advice follows from these.
    shortages: Sequence[Shortage | None] = ()
    gaps: Sequence[Gap | None] = ()
    # The title's first words, where "Out of GPU memory" is wrong.
    headline: str | None = None
    # Where the verdict settles what the frames and the log left open.
    phase: Phase | None = None

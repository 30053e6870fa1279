"""What `rehearse` sends, and what it found."""

from dataclasses import dataclass, field

from oomwatch.records.incident import Fix
from oomwatch.records.ledger import Ledger
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.vocabulary import Cause, Phase


@dataclass(slots=True)
class LoadResult:
    name: str
    # What was sent: "4 prompts of 8,191 tokens".
    description: str
    # None where it was not sent or didn't end; `note` says why.
    survived: bool | None
    # Of its largest step, or of the failure.
    phase: Phase | None = None
    working_bytes: int | None = None
    # What was left at its peak.
    headroom_bytes: int | None = None
    seconds: float | None = None
    note: str | None = None


@dataclass(slots=True)
class Attempt:
    """One start of the server."""

    command: str
    survived: bool | None
    cause: Cause | None = None
    phase: Phase | None = None
    # The load under which it failed.
    load: str | None = None
    # The fix of the attempt before, which led to this command.
    fix: Fix | None = None
    # The file with vLLM's own output.
    log: str | None = None


@dataclass(slots=True)
class Rehearsal:
    """All but `attempts` describes the last attempt."""

    # None where it is too close to call.
    survived: bool | None
    simulated: bool
    # In the user's own spelling, without what the rehearsal added.
    command: str
    # One line.
    summary: str
    ledger: Ledger = field(default_factory=Ledger)
    loads: list[LoadResult] = field(default_factory=list)
    # In JSON, `incidents`.
    reports: list[PostMortem] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    # All changes from the user's command to `command`, once that has survived.
    fix: Fix | None = None
    gpu_name: str | None = None
    version: str | None = None
    # What the result doesn't cover.
    notes: list[str] = field(default_factory=list)

"""One start of a server, as it is kept."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from oomwatch.records.incident import Comparison
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import Ledger
from oomwatch.records.vocabulary import Cause, Phase, Provenance

# `unknown`: it is over, or its log is, and nothing showed how it ended.
Outcome = Literal["loading", "serving", "stopped", "failed", "unknown"]

MOST_STARTS = 100


@dataclass(frozen=True, slots=True)
class WorstPeak:
    """The most that was in use on the ledger's GPU."""

    used_bytes: int
    time: float | None = None
    phase: Phase = "unknown"


@dataclass(frozen=True, slots=True)
class Identity:
    """What a later daemon knows a start by."""

    pid: int | None = None
    # The API server's `process_start_time_seconds`.
    process_start_time: float | None = None
    # The log's clock, as printed, where the start began and where it began to serve.
    stamps: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Start:
    id: str
    # A later start has a higher one.
    number: int
    time: float | None = None
    stamp: str | None = None
    # Those of `launch`.
    version: str | None = None
    flags: dict[str, str] = field(default_factory=dict)
    served: bool = False
    outcome: Outcome = "loading"
    # None while it runs, and where its end wasn't watched.
    end: float | None = None
    # Of the incident that ended it.
    incident_id: str | None = None
    cause: Cause | None = None
    ledger: Ledger = field(default_factory=Ledger)
    worst_peak: WorstPeak | None = None
    comparison: Comparison | None = None
    launch: Launch = field(default_factory=Launch)
    gpu_name: str | None = None
    memory: StartupMemory = field(default_factory=StartupMemory)
    # It compiled the model, and so found no compile cache. None without its log.
    compiled: bool | None = None
    # What was free, and what other processes held, when it became ready and before its first request.
    ready_free_bytes: int | None = None
    ready_other_bytes: int | None = None
    identity: Identity = field(default_factory=Identity)
    provenance: Provenance = "real"

    @property
    def setup(self) -> str:
        """Equal across plain restarts of one command."""
        return repr((self.launch.model, self.version, sorted(self.flags.items())))


def least_telling(starts: Sequence[tuple[str, bool]]) -> int | None:
    """Return the index of the start to drop first. Each is its `setup` and `served`, oldest first.

    The middle of a loop goes first, and then starts that never served. The newest and the last that served stay.
    """
    for commonest, count in Counter(starts).most_common(1):
        if count > 2:
            return starts.index(commonest, starts.index(commonest) + 1)
    last_served = max((index for index, (_, served) in enumerate(starts) if served), default=None)
    older = [index for index in range(len(starts) - 1) if index != last_served]
    return min(older, key=lambda index: starts[index][1], default=None)

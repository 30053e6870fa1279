"""A verdict, with its evidence and advice."""

from dataclasses import dataclass, field
from typing import Literal

from oomwatch.records.failure import Evidence, FailedStep
from oomwatch.records.launch import ContainerCommand, Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.origin import Elsewhere, Origin, Replica
from oomwatch.records.step import AllocatorState, Request
from oomwatch.records.vocabulary import Cause, Confidence, Phase, Provenance, Stage, WarningKind

Value = str | int | float | bool | None
# In a replay command, these stand for flags that weren't seen, and for input that was no file.
UNSEEN_FLAGS, UNSAVED_INPUT = "YOUR_FLAGS", "YOUR_FILE"


@dataclass(frozen=True, slots=True)
class Change:
    # "--a-flag", "env:NAME" or "action:free_gpu".
    name: str
    from_: Value = field(default=None, metadata={"alias": "from"})
    # None for an action, and where only the direction is known.
    to: Value = None
    direction: Literal["up", "down", "set", "unset"] | None = None


@dataclass(slots=True)
class Fix:
    # To be made together.
    changes: list[Change]
    why: str
    cost: str
    # The corrected command line, for a POSIX shell. For a script that embeds vLLM, the changed `LLM(...)`.
    command: str | None = None
    # `restart`: the changed command survived a rehearsal. `model`: it passes every check of the memory model.
    checked: Literal["restart", "model"] | None = None
    # The same for Kubernetes.
    container: ContainerCommand | None = None


@dataclass(frozen=True, slots=True)
class Avoid:
    """A tempting change that would do nothing, or harm, here."""

    change: str
    why: str


@dataclass(frozen=True, slots=True)
class Gap:
    """Something that wasn't observed, and how to get it next time."""

    what: str
    remedy: str


@dataclass(frozen=True, slots=True)
class Event:
    text: str
    time: float | None = None
    # The log's clock as printed, and the line.
    stamp: str | None = None
    line: int | None = None


@dataclass(slots=True)
class Impact:
    running: int | None = None
    waiting: int | None = None
    preemptions: int | None = None
    # Until it served again; None while it hasn't.
    down_seconds: float | None = None
    kv_usage: float | None = None
    # On the ledger's GPU, as the error gave it.
    free_bytes: int | None = None


@dataclass(slots=True)
class Repeat:
    # Incidents with this fingerprint so far, this one included.
    count: int = 1
    first_time: float | None = None
    # Since the last start that reached serving.
    changed_flags: list[Change] = field(default_factory=list)


@dataclass(slots=True)
class Comparison:
    """A start, set against the last one that served the same model on the same kind of GPU."""

    # The earlier start's.
    start_id: str
    changes: list[Change] = field(default_factory=list)
    # None where it hasn't shrunk, or where that can't be told.
    pool_loss_bytes: int | None = None
    headroom_loss_bytes: int | None = None
    # By the ledger's field, what the parts that both starts measured have gained.
    grown_bytes: dict[str, int] = field(default_factory=dict)
    # None where nothing has shrunk.
    summary: str | None = None
    # None too where that was to be expected, as after a lower utilization.
    advice: str | None = None


@dataclass(slots=True)
class Incident:
    id: str
    cause: Cause
    phase: Phase
    confidence: Confidence
    # One line: "Out of GPU memory during load (sampler warm-up), GPUs 0 and 1".
    title: str
    # A few sentences with the arithmetic.
    summary: str
    fatal: bool = True
    stage: Stage | None = None
    time: float | None = None
    # Equal to `time` for a failure; None while an episode lasts.
    end: float | None = None
    stamp: str | None = None
    # Equal across repeats of one failure.
    fingerprint: str = ""
    evidence: list[Evidence] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    # Best first.
    fixes: list[Fix] = field(default_factory=list)
    avoid: list[Avoid] = field(default_factory=list)
    not_observed: list[Gap] = field(default_factory=list)
    impact: Impact = field(default_factory=Impact)
    events: list[Event] = field(default_factory=list)
    repeat: Repeat = field(default_factory=Repeat)
    launch: Launch = field(default_factory=Launch)
    gpus: list[GpuState] = field(default_factory=list)
    host: HostState | None = None
    provenance: Provenance = "real"
    # The requests of the fatal step, those that cost most memory first, and its counts.
    requests: list[Request] = field(default_factory=list)
    step: FailedStep | None = None
    # From the probe: the worker that failed first, and its allocator at that moment.
    rank: int | None = None
    # With data parallelism, each engine has ranks of its own.
    engine: int | None = None
    allocator: AllocatorState | None = None
    # The `oomwatch rehearse` command that reproduces it, for a POSIX shell.
    replay: str | None = None
    origin: Origin = field(default_factory=Origin)
    replica: Replica | None = None
    # Its start's, where the pool or the headroom had shrunk.
    comparison: Comparison | None = None
    # Set where this node saw only what followed from a failure on another.
    elsewhere: Elsewhere | None = None


@dataclass(frozen=True, slots=True)
class Forecast:
    """A warning of a failure that hasn't happened yet."""

    kind: WarningKind
    summary: str
    advice: str
    gpu: int | None = None
    seconds_to_limit: float | None = None

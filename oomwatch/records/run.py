"""One run of a server, as its log tells it."""

from dataclasses import dataclass, field

from oomwatch.records.failure import Evidence, Failure
from oomwatch.records.incident import Event
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.observation import Termination
from oomwatch.records.origin import Origin
from oomwatch.records.stall import WaitNotice
from oomwatch.records.vocabulary import Stage


@dataclass(frozen=True, slots=True)
class StatsLine:
    """One of vLLM's periodic throughput lines."""

    # Seconds on the log's own clock: good for differences only.
    clock: float | None
    prompt_tokens_per_second: float | None
    generated_tokens_per_second: float | None
    workload: Workload
    engine: str = ""


@dataclass(frozen=True, slots=True)
class Step:
    """One line of `--enable-logging-iteration-details`, written when the step ended."""

    prompt_tokens: int
    generated_tokens: int
    seconds: float


@dataclass(slots=True)
class Run:
    """Every list is bounded, however long the log."""

    launch: Launch = field(default_factory=Launch)
    memory: StartupMemory = field(default_factory=StartupMemory)
    stage: Stage | None = None
    # It compiled the model, rather than load it from the compile cache.
    compiled: bool = False
    # It printed the API server's banner.
    is_server: bool = False
    # True once it has served; False while start-up lines are all there is; None where the log doesn't say.
    serving: bool | None = None
    # How it was told to stop, where no failure came before that.
    stop_reason: str | None = None
    # Its start failed, or it shut down after a failure. Work that the log shows later is another server's.
    shown_over: bool = False
    failures: list[Failure] = field(default_factory=list)
    # The lines that `memory` was read from.
    evidence: list[Evidence] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # Two of `events`: its first start-up line, and the line that shows it serving after that.
    started: Event | None = None
    served: Event | None = None
    # An allocation failed, and the error was handled.
    handled_allocation: bool = False
    stats: list[StatsLine] = field(default_factory=list)
    # The latest, of those between its start-up and its failure.
    wait_notice: WaitNotice | None = None
    paused: bool = False
    # From `nvidia-smi` and `kubectl describe` output pasted beside the log.
    gpus: list[GpuState] = field(default_factory=list)
    host: HostState | None = None
    termination: Termination | None = None
    origin: Origin = field(default_factory=Origin)
    # The line of `termination`, or else the next start of a server that never stopped. It is a failure only if
    # tracking judges so.
    end: Failure | None = None
    # The line that shows its group's leader to be gone. It is a failure only on a node that isn't the leader.
    lost_leader: Failure | None = None

    @property
    def stopping(self) -> bool:
        return self.stop_reason is not None

    @property
    def fatal_failure(self) -> Failure | None:
        return next((failure for failure in self.failures if failure.fatal), None)

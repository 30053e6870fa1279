"""An engine that has work and makes no progress: facts without a verdict."""

from dataclasses import dataclass, field

from oomwatch.records.failure import Evidence
from oomwatch.records.observation import Member


@dataclass(frozen=True, slots=True)
class WaitNotice:
    """vLLM's line that it has waited for one of its processes. It is repeated for as long as the wait lasts."""

    evidence: Evidence
    engine: int
    # How long it has waited, and the time from one such line to the next.
    seconds: float
    every_seconds: float
    # On the log's own clock, and when a daemon read it.
    clock: float | None = None
    time: float | None = None


@dataclass(frozen=True, slots=True)
class StallSigns:
    """What the processes, the GPUs and the probe show. Each is empty where its source is missing."""

    stopped: list[Member] = field(default_factory=list)
    uninterruptible: list[Member] = field(default_factory=list)
    # Those that keep a CPU core busy.
    busy: list[Member] = field(default_factory=list)
    compiler: Member | None = None
    # Whether the processes that run the model are busy. None where they aren't in view.
    computing: bool | None = None
    # By GPU, from 0 to 1.
    utilization: dict[int, float] = field(default_factory=dict)
    xids: list[int] = field(default_factory=list)
    # Ranks whose probe has fallen silent while others still report.
    silent_ranks: list[int] = field(default_factory=list)
    # Whether the last steps that the probe reported computed a prompt.
    probed_prefill: bool | None = None
    # The rank that ran out of GPU memory, and has taken no step since.
    failed_rank: int | None = None


@dataclass(frozen=True, slots=True)
class Stall:
    seconds: float
    # As of the last step. Requests that came later reach no gauge.
    running: int = 0
    waiting: int = 0
    # The data-parallel engines that stand still, unless all do.
    engines: list[int] = field(default_factory=list)
    # Requests that have ended since the last step, so without an answer.
    abandoned: int = 0
    # The API server has answered no scrape since the stall began.
    api_silent: bool = False
    on_several_nodes: bool = False
    notice: WaitNotice | None = None
    signs: StallSigns = field(default_factory=StallSigns)

"""Everything that the rules may know about one failure, live or from a log."""

from dataclasses import dataclass, field
from typing import Literal

from oomwatch.records.failure import Evidence, Failure
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.probe import ProbeFindings
from oomwatch.records.shape import ModelShape
from oomwatch.records.stall import Stall
from oomwatch.records.vocabulary import Phase

# `shm` is the use of /dev/shm. `outside` is what vLLM's cgroup holds beside vLLM's processes.
GrowthKind = Literal["anonymous", "shared", "shm", "outside"]


@dataclass(frozen=True, slots=True)
class HostCache:
    """Host memory that vLLM fills up to a set size. Each process that has an anonymous one has its own."""

    name: str
    flag: str
    size_bytes: int
    kind: Literal["anonymous", "shared"]


@dataclass(frozen=True, slots=True)
class Growth:
    """One part of a rise in host memory."""

    kind: GrowthKind
    process: str | None
    held_bytes: int
    # The cache that accounts for it, with what that holds and what it can still take.
    cache: HostCache | None = None
    cached_bytes: int = 0
    unfilled_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Trend:
    """Use that has kept rising under steady work. A staircase that levelled off is no trend."""

    what: Literal["gpu", "host", "shm", "neighbour"]
    bytes_per_second: float
    over_seconds: float
    gpu: int | None = None
    seconds_to_limit: float | None = None
    # For the host and /dev/shm: what grew, the most first.
    growth: tuple[Growth, ...] = ()


@dataclass(slots=True)
class Case:
    failure: Failure
    launch: Launch = field(default_factory=Launch)
    memory: StartupMemory = field(default_factory=StartupMemory)
    memory_evidence: list[Evidence] = field(default_factory=list)
    shape: ModelShape | None = None
    # vLLM's GPUs just before the failure, tightest first. From a pasted `nvidia-smi`, their moment is unknown.
    gpus: list[GpuState] = field(default_factory=list)
    # How many GPUs vLLM could use: its own, and the idle ones that it can see. None where they weren't counted.
    usable_gpus: int | None = None
    host: HostState | None = None
    # It lasted until the failure.
    stall: Stall | None = None
    # Whether a daemon saw it happen. The fields below are filled only then.
    live: bool = False
    # The timeline's phase just before. It trails the work, so the log's account of the fatal step wins.
    phase: Phase | None = None
    # The greatest use of `gpus[0]` in this run.
    peak_used_bytes: int | None = None
    trends: list[Trend] = field(default_factory=list)
    log_followed: bool = True
    probe: ProbeFindings | None = None
    # By phase, what the steps added to the use of `gpus[0]` since it began to serve.
    step_rise_bytes: dict[Phase, int] = field(default_factory=dict)

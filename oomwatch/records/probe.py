"""What the probe sends from inside a worker. Times are on the daemon's steady clock."""

from dataclasses import dataclass, field

from oomwatch.records.launch import StartupMemory
from oomwatch.records.step import AllocatorState, StepReading, StepWork


@dataclass(frozen=True, slots=True)
class Worker:
    # As the worker sees it, which in a container may be another number than the daemon sees.
    pid: int
    # Among the workers of its engine, and its engine's among the data-parallel ones.
    rank: int = 0
    engine: int = 0
    # CUDA's index in the worker, and the GPU's UUID as NVML spells it.
    device: int = 0
    uuid: str | None = None


@dataclass(frozen=True, slots=True)
class ProbeStart:
    """A worker has warmed up. It says so again every 2 to 5 s, which tells the daemon that the probe is still on."""

    time: float
    worker: Worker
    memory: StartupMemory


@dataclass(frozen=True, slots=True)
class ProbeSteps:
    """One worker's steps from the first's `start` to the last's end, once or twice a second. Idle, it sends none."""

    time: float
    worker: Worker
    start: float
    count: int
    # In steps that computed a prompt, and in the others.
    prefill_seconds: float
    decode_seconds: float
    # The least that PyTorch kept allocated between two steps, and the most that it had reserved for steps:
    # what is free in the pools of CUDA graphs is left out.
    resident_bytes: int
    reserved_bytes: int
    # The step with the highest peak, for each kind of work.
    largest: list[StepReading] = field(default_factory=list)
    # Steps since the worker began whose figures the daemon couldn't take.
    dropped: int = 0
    # Of all `count` steps.
    prefill_tokens: int = 0
    decode_tokens: int = 0


@dataclass(frozen=True, slots=True)
class ProbeOom:
    """A step ran out of GPU memory."""

    time: float
    worker: Worker
    # Its peaks are those that it reached before the failure. Its work is what failed.
    step: StepReading
    # The error's own text.
    message: str = ""
    # None where the failure was outside PyTorch's allocator.
    requested_bytes: int | None = None
    free_bytes: int | None = None
    allocator: AllocatorState | None = None


@dataclass(frozen=True, slots=True)
class ProbeFindings:
    """What the probe saw of one start, on its tightest GPU."""

    # The step with the highest peak so far, for each kind of work. A failed step is not among them.
    largest: dict[StepWork, StepReading] = field(default_factory=dict)
    oom: ProbeOom | None = None
    # The most that PyTorch had reserved, less what stays allocated now. It frees the unused part before it fails.
    cache_bytes: int = 0

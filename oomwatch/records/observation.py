"""What sources hand to the analysis. `time` is the daemon's steady clock at the moment of reading."""

from dataclasses import dataclass, field, replace
from typing import Literal

from oomwatch.records.launch import ContainerCommand
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps
from oomwatch.records.vocabulary import SourceName


@dataclass(frozen=True, slots=True)
class GpuUse:
    """One watched GPU's use, sent only when it differs from the previous reading."""

    time: float
    uuid: str
    used_bytes: int


@dataclass(frozen=True, slots=True)
class GpuSurvey:
    """All GPUs with their processes, about once a second. It also vouches that use not sent is unchanged."""

    time: float
    gpus: list[GpuState]
    driver: str | None = None


@dataclass(frozen=True, slots=True)
class Xid:
    time: float
    uuid: str
    code: int


@dataclass(frozen=True, slots=True)
class EngineMetrics:
    """One engine's figures. Counters are totals since it started."""

    engine: str = "0"
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    prompt_tokens: float | None = None
    # Prompt tokens really computed, without cache hits. Older releases lack it.
    computed_prompt_tokens: float | None = None
    generation_tokens: float | None = None
    # In tokens, also where vLLM counts blocks.
    prefix_queries: float | None = None
    prefix_hits: float | None = None
    preemptions: float | None = None
    finished_requests: float | None = None
    asleep: bool = False
    # The count and the sum of `time_to_first_token_seconds`.
    first_tokens: float | None = None
    first_token_seconds: float | None = None
    # Images, audio and video that were looked up in the multimodal processor cache.
    media_cache_queries: float | None = None
    # Those of `waiting` that wait for something other than room, such as a KV transfer. Older releases lack it.
    deferred: int | None = None


@dataclass(frozen=True, slots=True)
class ApiCalls:
    """The calls that have ended without an error since the API server started. It counts them without the engine."""

    # Also those whose client gave up.
    inference: float = 0
    pauses: float = 0
    resumes: float = 0
    # How long the inference calls took, all together.
    inference_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Scrape:
    time: float
    engines: list[EngineMetrics]
    model: str | None = None
    version: str | None = None
    generation: Literal["V0", "V1"] | None = None
    # The labels of `cache_config_info` that are read, without those that are "None".
    cache_config: dict[str, str] = field(default_factory=dict)
    # The API server's `process_start_time_seconds`: it changes with a restart.
    started: float | None = None
    # False where `/health` says that the engine is dead although the server answers.
    healthy: bool = True
    calls: ApiCalls = ApiCalls()


@dataclass(frozen=True, slots=True)
class ScrapeFailed:
    time: float
    # Nothing listens, as during load and after exit; rather than a slow or wrong answer.
    refused: bool
    timed_out: bool = False
    # Its name isn't found, or no route leads there.
    unreachable: bool = False


@dataclass(frozen=True, slots=True)
class Member:
    """One process of vLLM's tree. Only the loss of an engine or a worker is the server's death."""

    pid: int
    name: str
    role: Literal["server", "engine", "worker", "helper"]


@dataclass(frozen=True, slots=True)
class ProcessState:
    pid: int
    # Since it started, in all its threads.
    cpu_seconds: float
    # `stopped`: by a signal or a debugger. `uninterruptible`: it sleeps in the kernel, as in a call to a driver.
    blocked: Literal["stopped", "uninterruptible"] | None = None


@dataclass(frozen=True, slots=True)
class ProcessSurvey:
    """About once a second. `pid` is None while there is no vLLM; `host` then holds what is still readable."""

    time: float
    pid: int | None
    age_seconds: float | None = None
    # Unredacted: the analysis removes secrets before it keeps anything.
    argv: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)
    members: list[Member] = field(default_factory=list)
    host: HostState = field(default_factory=HostState)
    # The command as the user typed it, where `argv` is as the kernel shows it. Unredacted too.
    typed: list[str] | None = None
    # Of the members.
    states: list[ProcessState] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ProcessExit:
    time: float
    member: Member
    # The exit status, or minus the signal; None where only a parent could have read it.
    status: int | None = None
    # The cgroup's count of OOM kills rose with this exit.
    oom_killed: bool = False
    # Somebody asked it to stop.
    requested: bool = False


@dataclass(frozen=True, slots=True)
class StopRequest:
    """vLLM's parent passed on a signal to stop, so the exits that follow are expected."""

    time: float


@dataclass(frozen=True, slots=True)
class LogChunk:
    """Log bytes in order. A chunk may end inside a line."""

    time: float
    data: bytes
    # Written before the daemon started, so `time` says nothing of when.
    backlog: bool = False
    # Already read by an earlier daemon: good for the ledger, but not to be reported again.
    seen: bool = False
    # Opaque. Given back to the source after a restart, it marks everything up to this chunk's end as seen.
    cursor: str | None = None


@dataclass(frozen=True, slots=True)
class Termination:
    """How a container's previous run ended, as Kubernetes tells it."""

    # Equal for every report of this one termination, across restarts of the daemon too.
    key: str
    exit_code: int | None = None
    reason: str | None = None
    finished: float | None = None
    # The kubelet's event, where a failed start-up or liveness probe made it kill the container.
    probe_failure: str | None = None
    # The pod is being deleted.
    requested: bool = False


@dataclass(frozen=True, slots=True)
class PodSurvey:
    time: float
    # Unredacted, as in ProcessSurvey.
    argv: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)
    memory_limit_bytes: int | None = None
    running: bool = False
    restarts: int = 0
    termination: Termination | None = None
    container: ContainerCommand | None = None


@dataclass(frozen=True, slots=True)
class SourceState:
    """`off`: not configured, or absent from this machine. `waiting`: nothing to read yet, as expected."""

    source: SourceName
    state: Literal["up", "down", "waiting", "off"]
    reason: str | None = None
    remedy: str | None = None
    # Since its last good reading.
    age_seconds: float | None = None
    # How long its last reading took.
    read_seconds: float | None = None


Observation = (
    GpuUse
    | GpuSurvey
    | Xid
    | Scrape
    | ScrapeFailed
    | ProcessSurvey
    | ProcessExit
    | StopRequest
    | LogChunk
    | PodSurvey
    | ProbeStart
    | ProbeSteps
    | ProbeOom
)


def shifted(observation: Observation, seconds: float) -> Observation:
    """Return the same observation, made `seconds` later. The probe's have more times than one."""
    if isinstance(observation, ProbeSteps):
        largest = [replace(step, time=step.time + seconds) for step in observation.largest]
        observation = replace(observation, start=observation.start + seconds, largest=largest)
    elif isinstance(observation, ProbeOom):
        observation = replace(observation, step=replace(observation.step, time=observation.step.time + seconds))
    return replace(observation, time=observation.time + seconds)

"""What went wrong, as observed: facts without a verdict."""

from dataclasses import dataclass, field
from typing import Literal

from oomwatch.records.machine import Workload
from oomwatch.records.step import Request
from oomwatch.records.vocabulary import Stage

FailureKind = Literal[
    "gpu_allocation",  # any failed GPU allocation: PyTorch's, CUDA's, cuBLAS's, NCCL's, Triton's, the sleep allocator's
    "host_allocation",  # a failed allocation of host RAM: the CPU allocator, MemoryError, bad_alloc, pinning, mmap
    "host_oom_kill",  # the kernel, the cgroup, Kubernetes or Ray killed a process for host memory
    "swap_space_too_large",
    "shared_memory",  # /dev/shm
    "free_memory_check",  # less is free at start-up than the utilization asks for
    "profiling_disturbed",  # a neighbour's use changed during the memory profile
    "no_kv_blocks",
    "context_too_long",  # one request of max_model_len doesn't fit the pool
    "state_cache",  # max_num_seqs exceeds the Mamba blocks
    "kv_pressure",  # an episode of a full pool; fatal only where V0 ran out of swap space or blocks
    "process_died",  # with no error of its own
    "probe_kill",  # Kubernetes killed it after a failed probe
    "other_error",
]


@dataclass(frozen=True, slots=True)
class Evidence:
    # A file's name, or the name of a source.
    source: str
    line: int | None
    # As printed, without secrets.
    text: str


@dataclass(frozen=True, slots=True)
class Frame:
    # The path from the package on: "vllm/v1/worker/gpu_model_runner.py".
    file: str
    function: str


@dataclass(slots=True)
class Allocation:
    """The figures in a failed allocation's message, or in the start-up free-memory check."""

    gpu: int | None = None
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    # "this process has ... in use".
    process_bytes: int | None = None
    # "Process N has ... in use", as (pid, bytes). In a container one of them is the failing process itself.
    listed_processes: list[tuple[int, int]] = field(default_factory=list)
    torch_allocated_bytes: int | None = None
    torch_unallocated_bytes: int | None = None
    private_pool_bytes: int | None = None
    # PyTorch's memory-fraction cap.
    allowed_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class FailedStep:
    """The batch of the step that failed, from vLLM's scheduler dump or the probe."""

    prefill_requests: int = 0
    prefill_tokens: int = 0
    decode_requests: int = 0
    decode_tokens: int = 0
    longest_prompt_tokens: int | None = None
    longest_context_tokens: int | None = None
    prompt_logprobs: bool = False
    multimodal: bool = False
    # Those that cost most memory first.
    requests: list[Request] = field(default_factory=list)


@dataclass(slots=True)
class Figures:
    """Numbers that particular errors, or the lines beside them, print."""

    kv_needed_bytes: int | None = None
    kv_available_bytes: int | None = None
    # The longest context that fits: V1's estimate, or V0's pool size.
    fitting_tokens: int | None = None
    state_blocks: int | None = None
    warmup_requests: int | None = None
    multimodal_tokens: int | None = None
    # V0 announced the profile of an encoder-decoder model's pictures or audio.
    profiles_encoder: bool = False
    # For `kv_pressure`: the fewest requests that one engine ran at a full pool, with others waiting or preempted.
    fewest_running: int | None = None
    swap_bytes: int | None = None
    host_used_bytes: int | None = None
    host_limit_bytes: int | None = None
    shm_needed_bytes: int | None = None
    shm_free_bytes: int | None = None
    # The exit status, or minus the signal.
    exit_status: int | None = None
    # Where the only sign of a failure is that the server vanished so soon after it had worked.
    seconds_since_work: float | None = None


@dataclass(slots=True)
class Failure:
    """One failure, however many ranks and processes repeated it."""

    kind: FailureKind
    # The root error's own text, without secrets.
    message: str
    # Equal whenever the same log is read again, and different for each failure of a crash loop.
    key: str = ""
    fatal: bool = True
    time: float | None = None
    end: float | None = None
    # The log's clock, as printed.
    stamp: str | None = None
    # True: after the server had started. False: before. None: the lines around it don't say.
    serving: bool | None = None
    # The last start-up stage that the log's lines (not the frames) had entered.
    stage: Stage | None = None
    # Every GPU on which it was reported.
    gpus: list[int] = field(default_factory=list)
    allocation: Allocation | None = None
    # Of all its tracebacks, the root error's first; each outermost first. A method that an error names counts too.
    frames: list[Frame] = field(default_factory=list)
    # What the outer errors of the same failure said, such as "... when warming up sampler with 256 dummy requests".
    related: list[str] = field(default_factory=list)
    step: FailedStep | None = None
    # At the failure; for `kv_pressure`, one engine's counts at its longest queue, the fullest pool, all preemptions.
    workload: Workload | None = None
    figures: Figures = field(default_factory=Figures)
    evidence: list[Evidence] = field(default_factory=list)

"""The state of GPUs, the host and the request queue at one moment."""

from dataclasses import dataclass, field
from typing import Literal

# `leftover` is a vLLM process that belongs to no watched server; `unknown`, a PID that can't be placed.
Owner = Literal["vllm", "other", "leftover", "unknown"]


@dataclass(frozen=True, slots=True)
class GpuProcess:
    pid: int
    owner: Owner
    name: str | None = None
    used_bytes: int | None = None
    # It belongs to a living vLLM server other than the watched one.
    other_server: bool = False


@dataclass(slots=True)
class GpuState:
    """Sizes leave out what the driver reserves, so `total_bytes` is the total that CUDA reports."""

    gpu: int
    uuid: str | None = None
    name: str | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    # The split of `used_bytes`; None where the process list doesn't tell.
    vllm_bytes: int | None = None
    other_bytes: int | None = None
    unattributed_bytes: int | None = None
    utilization: float | None = None
    processes: list[GpuProcess] = field(default_factory=list)
    # Whether this GPU is vLLM's, or may be while it is not yet known which are.
    watched: bool = True
    # Why a figure is missing.
    note: str | None = None


@dataclass(frozen=True, slots=True)
class HostProcess:
    """The resident memory of one of vLLM's processes."""

    pid: int
    name: str
    anonymous_bytes: int | None = None
    file_bytes: int | None = None
    shared_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class StaleFile:
    """A file in /dev/shm that an earlier vLLM left, and that no process uses."""

    path: str
    size_bytes: int


@dataclass(slots=True)
class HostState:
    # What vLLM's processes hold and the kernel can't drop: their anonymous memory, and `shared_bytes`.
    tree_bytes: int | None = None
    cgroup_used_bytes: int | None = None
    cgroup_limit_bytes: int | None = None
    cgroup_oom_kills: int | None = None
    total_bytes: int | None = None
    available_bytes: int | None = None
    shm_used_bytes: int | None = None
    shm_total_bytes: int | None = None
    # By field name, why a figure is unknown.
    unknown: dict[str, str] = field(default_factory=dict)
    # The largest first, in both lists.
    processes: list[HostProcess] = field(default_factory=list)
    stale_files: list[StaleFile] = field(default_factory=list)
    # The shared memory of vLLM's processes, with each segment once.
    shared_bytes: int | None = None
    # The cgroup's use without any page cache.
    cgroup_unreclaimable_bytes: int | None = None
    # All stale files, also those that the list has no room for.
    stale_bytes: int | None = None

    @property
    def cgroup_held_bytes(self) -> int | None:
        """The cgroup's use, without any page cache where that is known."""
        return self.cgroup_unreclaimable_bytes or self.cgroup_used_bytes


@dataclass(slots=True)
class Workload:
    running: int | None = None
    waiting: int | None = None
    # 0 to 1, of the fullest engine.
    kv_usage: float | None = None
    preemptions: int | None = None

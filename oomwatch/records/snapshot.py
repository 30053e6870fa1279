"""The daemon's view of the present: what `/api/v1/status` and `/metrics` show."""

from dataclasses import dataclass, field

from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.observation import SourceState
from oomwatch.records.origin import Origin, Replica
from oomwatch.records.step import Step
from oomwatch.records.timeline import IncidentMark
from oomwatch.records.vocabulary import Cause, Phase, Provenance, Stage

# Peak figures hold the maximum of this long a window, so that no usual scrape interval misses one.
PEAK_WINDOW_SECONDS = 120


@dataclass(slots=True)
class GpuStatus:
    state: GpuState
    peak_bytes: int | None = None
    # What is left at the worst peak since vLLM started.
    headroom_bytes: int | None = None
    # What each phase has added to the high-water mark since vLLM started. Neighbours' rises are left out.
    rise_bytes: dict[Phase, int] = field(default_factory=dict)
    xid_errors: int = 0
    # From the probe: the largest working memory of each phase in the peak window, and what stays allocated.
    working_bytes: dict[Phase, int] = field(default_factory=dict)
    resident_bytes: int | None = None
    # What PyTorch holds, whether allocated or cached for its next steps.
    reserved_bytes: int | None = None
    # The part of the GPU that `--gpu-memory-utilization` claims for vLLM alone.
    budget_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class IncidentCount:
    """Since the daemon started."""

    cause: Cause
    fatal: bool
    count: int


@dataclass(frozen=True, slots=True)
class StorageState:
    # False while the disk refuses writes and records are kept in memory.
    writable: bool = True
    size_bytes: int | None = None
    reason: str | None = None
    remedy: str | None = None


@dataclass(slots=True)
class ProbeStatus:
    """The steps since vLLM started. Workers that take the same steps count once."""

    steps: int = 0
    dropped_steps: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0
    # The largest step of each phase.
    largest_steps: list[Step] = field(default_factory=list)


@dataclass(slots=True)
class Snapshot:
    time: float
    phase: Phase = "unknown"
    stage: Stage | None = None
    prefill_share: float | None = None
    launch: Launch = field(default_factory=Launch)
    ledger: Ledger = field(default_factory=Ledger)
    # vLLM's GPUs.
    gpus: list[GpuStatus] = field(default_factory=list)
    workload: Workload = field(default_factory=Workload)
    kv_peak_usage: float | None = None
    # An episode of KV exhaustion is open.
    kv_exhausted: bool = False
    host: HostState = field(default_factory=HostState)
    host_peak_bytes: int | None = None
    # Starts of vLLM seen after the first.
    restarts: int = 0
    warnings: list[Forecast] = field(default_factory=list)
    sources: list[SourceState] = field(default_factory=list)
    storage: StorageState = field(default_factory=StorageState)
    incident_counts: list[IncidentCount] = field(default_factory=list)
    last_incident: IncidentMark | None = None
    public_url: str | None = None
    provenance: Provenance = "real"
    # For a demo, what is being replayed.
    notice: str | None = None
    probe: ProbeStatus | None = None
    origin: Origin = field(default_factory=Origin)
    replica: Replica | None = None
    # False where it is no fault that nothing serves.
    should_serve: bool = True

"""What was seen around a failure, put together into its case and its incident. `explain` and the daemon share it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from oomwatch.causes.diagnosis import diagnose
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.logs.run_builder import HANDLED
from oomwatch.records.case import Case, Trend
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Event, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.shape import ModelShape
from oomwatch.records.stall import Stall
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.changes import changed_flags
from oomwatch.tracking.gpus import GpuInRun
from oomwatch.tracking.logged_stall import stall_until
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.visible_gpus import usable_gpus

ShapeOf = Callable[[str | None], ModelShape | None]
# PyTorch warns of a failed allocation, frees its cache and tries once more. Other ranks and a dump may print meanwhile.
_RETRY_SECONDS, _RETRY_LINES = 10, 300


@dataclass(frozen=True, slots=True)
class StateAtFailure:
    """Taken at the first sign, since a dying server soon frees everything."""

    # vLLM's GPUs, tightest first, and all of the machine's.
    gpus: list[GpuInRun] = field(default_factory=list)
    machine_gpus: list[GpuState] = field(default_factory=list)
    host: HostState | None = None
    workload: Workload | None = None
    phase: Phase | None = None
    trends: list[Trend] = field(default_factory=list)


def case_of(failure: Failure, server_run: ServerRun, at_failure: StateAtFailure, shape_of: ShapeOf) -> Case:
    launch, probe = server_run.launch(), server_run.probe
    oom = probe.oom_behind(failure.time or 0) if failure.kind == "gpu_allocation" else None
    # The GPU that ran out is the tightest, whatever NVML had shown.
    gpus = sorted(at_failure.gpus, key=lambda gpu: oom is not None and gpu.state.uuid != oom.worker.uuid)
    uuid = oom.worker.uuid if oom else gpus[0].state.uuid if gpus else None
    return Case(
        replace(failure, workload=_workload(failure, at_failure)),
        launch,
        server_run.memory(uuid),
        memory_evidence=list(server_run.run.evidence) if server_run.run else [],
        shape=shape_of(launch.model),
        gpus=[gpu.state for gpu in gpus],
        usable_gpus=usable_gpus(launch, at_failure.machine_gpus),
        host=at_failure.host,
        stall=_stall_before(failure, server_run),
        live=not server_run.historical,
        phase=at_failure.phase,
        peak_used_bytes=gpus[0].peak_used_bytes if gpus else None,
        trends=at_failure.trends,
        log_followed=server_run.run is not None,
        probe=probe.findings(uuid, failure.time or 0, oom),
        step_rise_bytes=gpus[0].step_rise_bytes if gpus else {},
    )


def _stall_before(failure: Failure, server_run: ServerRun) -> Stall | None:
    """After a rank's OOM the others wait for it, but that stall is no cause. Metrics know better than the log."""
    if not failure.fatal or failure.kind == "gpu_allocation" or failure.serving is False:
        return None
    run, seen = server_run.run, server_run.serving.stall
    if seen or server_run.scrape or run is None:
        return seen
    # A line from outside the run, such as the next start, comes an unknown time after the end.
    return stall_until(run, clock_of(failure.stamp) if run.fatal_failure else None)


def _workload(failure: Failure, at_failure: StateAtFailure) -> Workload | None:
    """Return the freshest figures of the requests and the pool, unless they are from before the step that failed."""
    step, workload = failure.step, failure.workload
    if failure.kind != "kv_pressure" and step is None and at_failure.workload and at_failure.workload.running:
        workload = at_failure.workload
    least = step.prefill_requests + step.decode_requests if step else int(failure.kind.endswith("_allocation"))
    return None if workload and (workload.running or 0) < least else workload


def events_of(server_run: ServerRun, failure: Failure, more: Iterable[Event] = ()) -> list[Event]:
    """Return the events that led to the failure, in order. Lines from the backlog have no time and come first."""
    events = [*(server_run.run.events if server_run.run else []), *server_run.events, *more]
    events = [event for event in events if not _is_part_of(failure, event)]
    clock = clock_of(failure.stamp)
    before = [event for event in events if failure.fatal or (elapsed(clock, clock_of(event.stamp)) or 0) <= 0]
    return before if server_run.historical else sorted(before, key=lambda event: event.time or 0)


def _is_part_of(failure: Failure, event: Event) -> bool:
    """Whether an allocation that seemed to be handled was the first try of the one that failed."""
    if event.text != HANDLED or not failure.kind.endswith("_allocation"):
        return False
    seconds = elapsed(clock_of(event.stamp), clock_of(failure.stamp))
    if seconds is None and event.time is not None and failure.time is not None:
        seconds = failure.time - event.time
    if seconds is not None:
        return seconds <= _RETRY_SECONDS
    return (failure.evidence[0].line or 0) - (event.line or 0) <= _RETRY_LINES


def incident_of(case: Case, events: list[Event], last_good: Launch | None, recovery: Event | None = None) -> Incident:
    """`recovery` is the moment at which a later run served."""
    incident, failure = diagnose(case), case.failure
    incident.events, incident.impact.kv_usage = events, (failure.workload or Workload()).kv_usage
    if failure.allocation and incident.ledger.total_bytes and failure.kind != "host_allocation":
        incident.impact.free_bytes = failure.allocation.free_bytes
    incident.repeat.changed_flags = changed_flags(last_good, case.launch) if last_good else []
    if recovery and failure.fatal:
        by_clock = elapsed(clock_of(failure.stamp), clock_of(recovery.stamp))
        seconds = by_clock if failure.time is None or recovery.time is None else recovery.time - failure.time
        incident.impact.down_seconds = seconds if seconds is not None and seconds >= 0 else None
    return incident

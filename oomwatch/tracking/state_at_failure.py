"""What the daemon saw around a failure, put together for the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field

from oomwatch.records.case import Case, Trend
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Event
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.shape import ModelShape
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.visible_gpus import usable_gpus

ShapeOf = Callable[[str | None], ModelShape | None]


@dataclass(frozen=True, slots=True)
class StateAtFailure:
    """Taken at the first sign, since a dying server soon frees everything."""

    # Tightest first, each with its greatest use in this run.
    gpus: list[tuple[GpuState, int | None]] = field(default_factory=list)
    host: HostState | None = None
    workload: Workload | None = None
    phase: Phase | None = None
    trends: list[Trend] = field(default_factory=list)
    machine_gpus: list[GpuState] = field(default_factory=list)


def case_of(failure: Failure, server_run: ServerRun, at_failure: StateAtFailure, shape_of: ShapeOf) -> Case:
    launch = server_run.launch()
    return Case(
        failure,
        launch,
        server_run.memory(),
        memory_evidence=list(server_run.run.evidence) if server_run.run else [],
        shape=shape_of(launch.model),
        gpus=[state for state, _ in at_failure.gpus],
        usable_gpus=usable_gpus(launch, at_failure.machine_gpus),
        host=at_failure.host,
        live=not server_run.historical,
        phase=at_failure.phase,
        peak_used_bytes=at_failure.gpus[0][1] if at_failure.gpus else None,
        trends=at_failure.trends,
        log_followed=server_run.run is not None,
    )


def events_of(server_run: ServerRun, more: list[Event]) -> list[Event]:
    """In order. Lines from the backlog have no time and come first."""
    events = [*(server_run.run.events if server_run.run else []), *server_run.events, *more]
    return sorted(events, key=lambda event: event.time or 0)

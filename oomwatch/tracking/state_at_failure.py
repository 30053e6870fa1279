"""What the daemon saw around a failure, put together for the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field

from oomwatch.records.case import Case, Trend
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Event
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.shape import ModelShape
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.server_run import Life

ShapeOf = Callable[[str | None], ModelShape | None]


@dataclass(frozen=True, slots=True)
class Scene:
    """Taken at the first sign, since a dying server soon frees everything."""

    # Tightest first, each with its greatest use in this life.
    gpus: list[tuple[GpuState, int | None]] = field(default_factory=list)
    host: HostState | None = None
    workload: Workload | None = None
    phase: Phase | None = None
    trends: list[Trend] = field(default_factory=list)


def case_of(failure: Failure, life: Life, scene: Scene, shape_of: ShapeOf) -> Case:
    launch = life.launch()
    return Case(
        failure,
        launch,
        life.memory(),
        memory_evidence=list(life.run.evidence) if life.run else [],
        shape=shape_of(launch.model),
        gpus=[state for state, _ in scene.gpus],
        host=scene.host,
        live=not life.historical,
        phase=scene.phase,
        peak_used_bytes=scene.gpus[0][1] if scene.gpus else None,
        trends=scene.trends,
        log_followed=life.run is not None,
    )


def events_of(life: Life, more: list[Event]) -> list[Event]:
    """In order. Lines from the backlog have no time and come first."""
    events = [*(life.run.events if life.run else []), *life.events, *more]
    return sorted(events, key=lambda event: event.time or 0)

"""Reporting each failed life once, and revising the report as late evidence comes in."""

from collections import deque
from dataclasses import dataclass, replace

from oomwatch.causes.diagnosis import diagnose
from oomwatch.records.incident import Change, Event, Incident
from oomwatch.tracking.exit_classification import describe_exit, failure_of
from oomwatch.tracking.server_run import Ending, Life
from oomwatch.tracking.state_at_failure import Scene, ShapeOf, case_of, events_of

# One failure is logged by worker, engine and API server, with the scheduler dump in between.
LOGGED_SETTLE_SECONDS = 0.75
# After an exit, the log gets time to explain it, and Kubernetes more.
SILENT_SETTLE_SECONDS = 1.5
TERMINATION_WAIT_SECONDS = 10
REVISION_PAUSE_SECONDS = 3
OPEN_SECONDS = 600
MOST_KEPT = 20


@dataclass(slots=True, eq=False)
class Death:
    life: Life
    ending: Ending
    scene: Scene
    changed_flags: list[Change]
    # An earlier daemon reported it.
    reported_before: bool = False
    incident: Incident | None = None
    down_seconds: float | None = None
    judged_at: float | None = None
    judged_on: object = None


class Deaths:
    def __init__(self, shape_of: ShapeOf) -> None:
        self._shape_of = shape_of
        self._deaths: deque[Death] = deque(maxlen=MOST_KEPT)

    @property
    def pending(self) -> bool:
        return any(death.judged_at is None for death in self._deaths)

    def add(self, death: Death) -> None:
        self._deaths.append(death)

    def drop_older_history(self) -> None:
        """At a first start, the latest failure in the backlog is news; those before it are for `explain`."""
        unjudged = [d for d in self._deaths if d.life.historical and d.judged_at is None and d.life.logged_failure]
        for death in unjudged[:-1]:
            self._deaths.remove(death)

    def incident_of(self, life: Life) -> Incident | None:
        return next((death.incident for death in self._deaths if death.life is life), None)

    def note_recovery(self, served_at: float) -> None:
        for death in self._deaths:
            if death.down_seconds is None and not death.life.historical and served_at > death.ending.time:
                death.down_seconds = served_at - death.ending.time

    def collect(self, now: float, log_revision: int, pod_watched: bool, final: bool) -> list[Death]:
        """Return the deaths whose incident is new or has changed."""
        changed = []
        for death in self._deaths:
            ending = death.ending
            recent = now - ending.time < OPEN_SECONDS
            signs = (len(ending.exits), ending.termination, ending.unhealthy, ending.gone, death.down_seconds)
            evidence = (signs, log_revision if recent else None)
            if evidence == death.judged_on or not (final or now >= _due(death, pod_watched)):
                continue
            death.judged_at, death.judged_on = now, evidence
            incident = None if death.reported_before else self._judge(death)
            if incident and incident != death.incident:
                death.incident = incident
                changed.append(death)
        # Each holds a whole life's series and log, so it goes once nothing can revise it.
        while self._deaths and _is_closed(self._deaths[0]):
            self._deaths.popleft()
        return changed

    def _judge(self, death: Death) -> Incident | None:
        failure = failure_of(death.life, death.ending)
        if failure is None:
            return None
        failure.workload = failure.workload or death.scene.workload
        incident = diagnose(case_of(failure, death.life, death.scene, self._shape_of))
        exits = {exit.member.pid: exit for exit in death.ending.exits}.values()
        events = [Event(describe_exit(exit), exit.time) for exit in exits if exit.member.role == "server"]
        return replace(
            incident,
            # The log may name a death that was already reported as silent.
            id=death.incident.id if death.incident else incident.id,
            events=events_of(death.life, events),
            impact=replace(incident.impact, down_seconds=death.down_seconds),
            repeat=replace(incident.repeat, changed_flags=death.changed_flags),
        )


def _is_closed(death: Death) -> bool:
    if death.judged_at is None or death.judged_at < death.ending.time + OPEN_SECONDS:
        return False
    if death.down_seconds is None:
        return death.life.historical
    return death.judged_at >= death.ending.time + death.down_seconds


def _due(death: Death, pod_watched: bool) -> float:
    ending, logged = death.ending, death.life.logged_failure
    if death.judged_at is not None:
        return death.judged_at + (REVISION_PAUSE_SECONDS if death.incident else SILENT_SETTLE_SECONDS)
    if logged and logged.kind != "process_died" and not death.life.historical:
        return ending.time + LOGGED_SETTLE_SECONDS
    if pod_watched and not ending.termination:
        return ending.time + TERMINATION_WAIT_SECONDS
    return ending.time + (LOGGED_SETTLE_SECONDS if logged and not death.life.historical else SILENT_SETTLE_SECONDS)

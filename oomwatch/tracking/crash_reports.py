"""Reporting each failed run once, and revising the report as late evidence comes in."""

from collections import deque
from dataclasses import dataclass, replace

from oomwatch.records.incident import Event, Incident
from oomwatch.tracking.exit_classification import describe_exit, failure_of
from oomwatch.tracking.server_run import Ending, ServerRun
from oomwatch.tracking.state_at_failure import ShapeOf, StateAtFailure, case_of, events_of, incident_of

# One failure is logged by worker, engine and API server, with the scheduler dump in between.
LOGGED_SETTLE_SECONDS = 0.75
# After an exit, the log gets time to explain it, and Kubernetes more.
SILENT_SETTLE_SECONDS = 1.5
TERMINATION_WAIT_SECONDS = 10
REVISION_PAUSE_SECONDS = 3
OPEN_SECONDS = 600
MOST_KEPT = 20


@dataclass(slots=True, eq=False)
class Crash:
    server_run: ServerRun
    ending: Ending
    at_failure: StateAtFailure
    # An earlier daemon reported it.
    reported_before: bool = False
    incident: Incident | None = None
    recovery: Event | None = None
    judged_at: float | None = None
    judged_on: object = None


class CrashReports:
    def __init__(self, shape_of: ShapeOf, resumed: bool) -> None:
        self._shape_of, self._resumed = shape_of, resumed
        self._crashes: deque[Crash] = deque(maxlen=MOST_KEPT)

    @property
    def pending(self) -> bool:
        return any(crash.judged_at is None for crash in self._crashes)

    def add(self, crash: Crash) -> None:
        self._crashes.append(crash)
        # At a first start, the latest failure in the backlog is news; those before it are for `explain`.
        if crash.server_run.historical and not self._resumed:
            unjudged = [each for each in self._crashes if each.server_run.historical and each.judged_at is None]
            for older in [each for each in unjudged if each.server_run.logged_failure][:-1]:
                self._crashes.remove(older)

    def incident_of(self, server_run: ServerRun) -> Incident | None:
        return next((crash.incident for crash in self._crashes if crash.server_run is server_run), None)

    def note_recovery(self, served_at: float) -> None:
        for crash in self._crashes:
            if crash.recovery is None and not crash.server_run.historical and served_at > crash.ending.time:
                crash.recovery = Event("Serving", served_at)

    def collect(self, now: float, log_revision: int, pod_watched: bool, final: bool) -> list[Crash]:
        """Return the deaths whose incident is new or has changed."""
        changed = []
        for crash in self._crashes:
            ending = crash.ending
            recent = now - ending.time < OPEN_SECONDS
            signs = (len(ending.exits), ending.termination, ending.unhealthy, ending.gone, crash.recovery)
            evidence = (signs, log_revision if recent else None)
            if evidence == crash.judged_on or not (final or now >= _due(crash, pod_watched)):
                continue
            crash.judged_at, crash.judged_on = now, evidence
            incident = None if crash.reported_before else self._judge(crash)
            if incident and incident != crash.incident:
                crash.incident = incident
                changed.append(crash)
        # Each holds a whole run's series and log, so it goes once nothing can revise it.
        while self._crashes and _is_closed(self._crashes[0]):
            self._crashes.popleft()
        return changed

    def _judge(self, crash: Crash) -> Incident | None:
        server_run = crash.server_run
        failure = failure_of(server_run, crash.ending)
        if failure is None:
            return None
        failure.workload = failure.workload or crash.at_failure.workload
        exits = {exit.member.pid: exit for exit in crash.ending.exits}.values()
        events = [Event(describe_exit(exit), exit.time) for exit in exits if exit.member.role == "server"]
        case = case_of(failure, server_run, crash.at_failure, self._shape_of)
        incident = incident_of(case, events_of(server_run, failure, events), server_run.last_good, crash.recovery)
        # The log may name a death that was already reported as silent.
        return replace(incident, id=crash.incident.id) if crash.incident else incident


def _is_closed(crash: Crash) -> bool:
    if crash.judged_at is None or crash.judged_at < crash.ending.time + OPEN_SECONDS:
        return False
    return crash.judged_at >= (crash.recovery.time or 0) if crash.recovery else crash.server_run.historical


def _due(crash: Crash, pod_watched: bool) -> float:
    if crash.judged_at is not None:
        return crash.judged_at + (REVISION_PAUSE_SECONDS if crash.incident else SILENT_SETTLE_SECONDS)
    ending, logged = crash.ending, None if crash.server_run.historical else crash.server_run.logged_failure
    if pod_watched and not ending.termination and (logged is None or logged.kind == "process_died"):
        return ending.time + TERMINATION_WAIT_SECONDS
    return ending.time + (LOGGED_SETTLE_SECONDS if logged else SILENT_SETTLE_SECONDS)

"""Reporting each failed run once, and revising the report as late evidence comes in."""

import math
from dataclasses import dataclass, replace

from oomwatch.engine.logs.lifecycle_lines import ends_process
from oomwatch.logs.nodes import JOINT_STOP_SECONDS
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Event, Gap, Incident
from oomwatch.records.units import counted
from oomwatch.tracking.exit_classification import describe_exit, failure_of, job_finished
from oomwatch.tracking.server_run import Ending, ServerRun
from oomwatch.tracking.state_at_failure import ShapeOf, StateAtFailure, case_of, events_of, incident_of

# One failure is logged by worker, engine and API server, with the scheduler dump in between.
LOGGED_SETTLE_SECONDS = 0.75
# After an exit, the log gets time to explain it, and Kubernetes more.
SILENT_SETTLE_SECONDS = 1.5
TERMINATION_WAIT_SECONDS = 10
REVISION_PAUSE_SECONDS = 3
OPEN_SECONDS = 600
# Reports that stay open to revision, and failures in the backlog that wait for their first.
MOST_OPEN, MOST_WAITING = 20, 200
# A diagnosis takes tens of milliseconds, and the page and the metrics wait for it.
MOST_AT_ONCE = 5


@dataclass(slots=True, eq=False)
class Crash:
    server_run: ServerRun
    ending: Ending
    at_failure: StateAtFailure
    # An earlier daemon reported it.
    reported_before: bool = False
    incident: Incident | None = None
    recovery: Event | None = None
    failure: Failure | None = None
    left_out: int = 0
    judged_at: float | None = None
    judged_on: object = None


class CrashReports:
    def __init__(self, shape_of: ShapeOf, resumed: bool) -> None:
        self._shape_of, self._resumed = shape_of, resumed
        self._crashes: list[Crash] = []
        # Failures in the backlog that get no report, until the next report says so.
        self._left_out = 0
        self._backlog_settled_at = -math.inf

    @property
    def pending(self) -> bool:
        return any(crash.judged_at is None for crash in self._crashes)

    def add(self, crash: Crash) -> None:
        # A failure that the server only seemed to outlive keeps its incident.
        logged = crash.server_run.logged_failure
        for earlier in [each for each in self._crashes if each.ending.outlived]:
            if logged and earlier.failure and earlier.failure.key.startswith(logged.key):
                crash.incident = earlier.incident
                self._crashes.remove(earlier)
        self._crashes.append(crash)
        # At a first start, the latest failure in the backlog is news; those before it are for `explain`.
        waiting = [each for each in self._crashes if each.server_run.historical and each.judged_at is None]
        failed = [each for each in waiting if each.server_run.logged_failure and not each.reported_before]
        others = [each for each in waiting if each not in failed]
        left_out = failed[: -MOST_WAITING if self._resumed else -1]
        self._left_out += len(left_out)
        for older in left_out + others[:-MOST_OPEN]:
            self._crashes.remove(older)

    def incident_of(self, server_run: ServerRun) -> Incident | None:
        """Return the incident that ended the run."""
        crash = next((crash for crash in self._crashes if crash.server_run is server_run), None)
        return crash.incident if crash and not job_finished(server_run, crash.ending) else None

    def note_backlog(self, time: float) -> None:
        """A pipe may replay old lines for minutes. Only their end shows which failure was the latest."""
        self._backlog_settled_at = time + SILENT_SETTLE_SECONDS

    def note_recovery(self, served_at: float) -> None:
        for crash in self._crashes:
            if crash.recovery is None and not crash.server_run.historical and served_at > crash.ending.time:
                crash.recovery = Event("Serving", served_at)

    def collect(self, now: float, log_revision: int, pod_watched: bool, final: bool) -> list[Crash]:
        """Return the deaths whose incident is new or has changed."""
        changed: list[Crash] = []
        for crash in self._crashes:
            ending = crash.ending
            recent = now - ending.time < OPEN_SECONDS
            signs = (len(ending.exits), ending.termination, ending.unhealthy, ending.gone, ending.outlived)
            evidence = (signs, crash.server_run.probe.oom, crash.recovery, log_revision if recent else None)
            in_replay = crash.server_run.historical and now < self._backlog_settled_at
            if evidence == crash.judged_on or not (final or (now >= _due(crash, pod_watched) and not in_replay)):
                continue
            if len(changed) == MOST_AT_ONCE and not final:
                break
            crash.judged_at, crash.judged_on = now, evidence
            incident = None if crash.reported_before else self._judge(crash)
            if incident and incident != crash.incident:
                crash.incident = incident
                changed.append(crash)
        # Each holds a whole run's series and log, so it goes once nothing can revise it.
        for crash in [each for each in self._crashes[:-MOST_OPEN] if each.judged_at is not None]:
            self._crashes.remove(crash)
        while self._crashes and _is_closed(self._crashes[0]):
            del self._crashes[0]
        return changed

    def _judge(self, crash: Crash) -> Incident | None:
        server_run = crash.server_run
        if crash.ending.outlived:
            failure = crash.failure and replace(crash.failure, fatal=False)
        else:
            failure = crash.failure = failure_of(server_run, crash.ending)
        # An error that went all the way up was not caught: the 0 is then that of a shell script around the job.
        if failure and job_finished(server_run, crash.ending) and not ends_process(failure.frames):
            failure = replace(failure, fatal=False) if crash.incident else None
        if failure is None:
            return None
        if server_run.logged_failure:
            server_run.reported.add(server_run.logged_failure.key)
        failure.workload = failure.workload or crash.at_failure.workload
        exits = {exit.member.pid: exit for exit in crash.ending.exits}.values()
        events = [Event(describe_exit(exit), exit.time) for exit in exits if exit.member.role == "server"]
        case = case_of(failure, server_run, crash.at_failure, self._shape_of)
        server_run.note_reported(case)
        recovery = crash.recovery or server_run.outage.recovery
        incident = incident_of(case, events_of(server_run, failure, events), server_run.last_good, recovery)
        if server_run.historical and crash.incident is None:
            crash.left_out, self._left_out = self._left_out, 0
        if crash.left_out:
            earlier = counted(crash.left_out, "earlier failure")
            incident.not_observed.append(Gap(f"{earlier} in the log", "run `oomwatch explain` on the log"))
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
    if logged and logged is crash.server_run.lost_leader:
        return ending.time + JOINT_STOP_SECONDS
    if pod_watched and not ending.termination and (logged is None or logged.kind == "process_died"):
        return ending.time + TERMINATION_WAIT_SECONDS
    return ending.time + (LOGGED_SETTLE_SECONDS if logged else SILENT_SETTLE_SECONDS)

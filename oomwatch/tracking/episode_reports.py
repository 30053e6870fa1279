"""Reporting each episode of KV exhaustion while it lasts, also across a restart of the daemon."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from oomwatch.logs.episodes import Episodes, PoolReading
from oomwatch.records.case import Case
from oomwatch.records.codec import to_json
from oomwatch.records.failure import Evidence, Failure
from oomwatch.records.incident import Event, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.machine import Workload
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.state_at_failure import events_of, incident_of

# A long episode's report is brought up to date ever less often.
FIRST_REVISION_SECONDS, RAREST_REVISION_SECONDS = 10, 900


@dataclass(slots=True)
class EpisodeReport:
    """An open episode as it was last reported. Its JSON is the store's `kv_episode`."""

    case: Case
    events: list[Event]
    last_good: Launch | None = None
    last_pressure: float = 0
    reported_at: float = 0


class EpisodeReports:
    def __init__(self, saved: EpisodeReport | None) -> None:
        self.episodes = Episodes(self._new_failure)
        self.memo = json.dumps(to_json(saved)) if saved else None
        # The episodes whose end hasn't been reported, oldest first, and the last report of the oldest.
        self._failures: list[Failure] = []
        self._report = saved
        if saved:
            self._failures.append(copy.deepcopy(saved.case.failure))
            self.episodes.open, self.episodes.latest.time = self._failures[0], saved.last_pressure

    def collect(
        self, now: float, server_run: ServerRun, case_of: Callable[[Failure], Case], final: bool
    ) -> list[Incident]:
        self.episodes.expire(PoolReading("", Workload(), now))
        incidents = []
        while self._failures and self._is_due(self._failures[0], now, final):
            failure, report = _described(self._failures[0]), self._report
            if report is None:
                server_run.events.append(Event("The KV pool ran full, and requests had to wait", failure.time))
                report = EpisodeReport(case_of(failure), events_of(server_run, failure), server_run.last_good)
            elif failure.end is None and server_run.scrape:
                report.case = case_of(failure)
            report.case = replace(report.case, failure=failure, phase="kv_growth")
            report.last_pressure, report.reported_at = self.episodes.latest.time or now, now
            ended = [] if failure.end is None else [Event("The last moment of pressure on the pool", failure.end)]
            incidents.append(incident_of(report.case, report.events + ended, report.last_good))
            self._report, self.memo = (None, None) if ended else (report, json.dumps(to_json(report)))
            del self._failures[: len(ended)]
        return incidents

    def _new_failure(self, first: PoolReading) -> Failure:
        stamp = first.line().any_stamp if first.line else None
        key = f"kv pressure {first.time:.3f}{stamp or ''}"
        self._failures.append(Failure("kv_pressure", "", key, fatal=False, time=first.time, stamp=stamp))
        return self._failures[-1]

    def _is_due(self, failure: Failure, now: float, final: bool) -> bool:
        report = self._report
        if report is None or failure.end is not None:
            return True
        if report.case.failure == _described(failure):
            return False
        age, quiet = report.reported_at - (failure.time or 0), now - (self.episodes.latest.time or now)
        pause = min(RAREST_REVISION_SECONDS, max(FIRST_REVISION_SECONDS, age / 2))
        return final or now - report.reported_at >= pause or quiet >= FIRST_REVISION_SECONDS / 2


def _described(failure: Failure) -> Failure:
    """Return a copy whose message gives the figures. It is the evidence where no line of the log is."""
    worst = failure.workload or Workload()
    text = (
        f"The KV pool was up to {worst.kv_usage or 0:.0%} full; at the longest queue, {worst.running or 0} requests "
        f"ran and {worst.waiting or 0} waited; preemptions: {worst.preemptions or 0}"
    )
    lines = [evidence for evidence in failure.evidence if evidence.line is not None]
    return replace(copy.deepcopy(failure), message=text, evidence=lines or [Evidence("vllm_metrics", None, text)])

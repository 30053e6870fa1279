"""Turning endings and episodes into incidents, and what must be remembered so as to report nothing twice."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from oomwatch.records.codec import from_json, to_json
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Incident
from oomwatch.tracking.crash_reports import CrashReports
from oomwatch.tracking.episode_reports import EpisodeReport, EpisodeReports
from oomwatch.tracking.probed_failure import failure_of_oom
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.state_at_failure import ShapeOf, StateAtFailure, case_of, events_of, incident_of

T = TypeVar("T")

# An engine that an error has killed says so sooner.
SURVIVED_AFTER_SECONDS = 1.5


@dataclass(frozen=True, slots=True)
class SavedState:
    """What an earlier daemon left in the store. The field names are the keys there."""

    log_cursor: str | None = None
    kv_episode: str | None = None
    termination: str | None = None
    good_launch: str | None = None


class Reporting:
    def __init__(self, memos: SavedState, shape_of: ShapeOf) -> None:
        self.crashes = CrashReports(shape_of, resumed=memos.log_cursor is not None)
        self._episode_reports = EpisodeReports(read_memo(EpisodeReport, memos.kv_episode))
        self.episodes = self._episode_reports.episodes
        self._shape_of = shape_of
        self._saved, self._launch_memo = memos, memos.good_launch
        self._serving_run: ServerRun | None = None

    def note_serving(self, server_run: ServerRun, now: float) -> None:
        if server_run is not self._serving_run:
            self._serving_run = server_run
            self.crashes.note_recovery(now)
            launch = server_run.launch()
            if launch.flags_complete:
                self._launch_memo = json.dumps(to_json(launch))

    def survived_incidents(
        self, now: float, server_run: ServerRun, at_failure: Callable[[float], StateAtFailure], final: bool
    ) -> list[Incident]:
        """Return episodes, and allocations that failed only a request. Those in the backlog are for `explain`."""
        incidents = self._episode_reports.collect(
            now, server_run, lambda failure: case_of(failure, server_run, at_failure(now), self._shape_of), final
        )
        for failure in [] if server_run.ending else _failures(server_run):
            if failure.fatal or failure.key in server_run.reported:
                continue
            if failure.time is not None and now - failure.time >= SURVIVED_AFTER_SECONDS:
                case = case_of(copy.deepcopy(failure), server_run, at_failure(failure.time), self._shape_of)
                server_run.note_reported(case)
                incidents.append(incident_of(case, events_of(server_run, failure), server_run.last_good))
        return incidents

    def changed_memos(self, log_cursor: str | None, termination: str | None) -> dict[str, str | None]:
        """To be stored with the incidents. While one is still unreported, its lines must stay unseen."""
        saved = self._saved
        if self.crashes.pending:
            log_cursor, termination = saved.log_cursor, saved.termination
        self._saved = SavedState(
            log_cursor or saved.log_cursor, self._episode_reports.memo, termination, self._launch_memo
        )
        return {key: value for key, value in to_json(self._saved).items() if value != getattr(saved, key)}


def _failures(server_run: ServerRun) -> list[Failure]:
    """Those in the log, and an OOM that vLLM has survived."""
    logged, probe = server_run.run.failures if server_run.run else [], server_run.probe
    return [*logged, failure_of_oom(probe.oom, fatal=False)] if probe.oom and probe.survived else logged


def read_memo(kind: type[T], memo: str | None) -> T | None:
    try:
        return from_json(kind, json.loads(memo)) if memo else None
    except ValueError:
        return None

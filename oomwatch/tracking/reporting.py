"""Turning endings and episodes into incidents, and what must be remembered so as to report nothing twice."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from oomwatch.causes.diagnosis import diagnose
from oomwatch.records.codec import from_json, to_json
from oomwatch.records.incident import Event, Incident
from oomwatch.records.launch import Launch
from oomwatch.tracking.changes import changed_flags
from oomwatch.tracking.crash_reports import Crash, CrashReports
from oomwatch.tracking.episodes import Episode, Episodes
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.state_at_failure import ShapeOf, StateAtFailure, case_of, events_of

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
        self.crashes = CrashReports(shape_of)
        self.episodes = Episodes(memos.kv_episode)
        self._shape_of = shape_of
        self._resumed = memos.log_cursor is not None
        self._good_launch = _read_launch(memos.good_launch)
        self._saved = memos
        self._serving_run: ServerRun | None = None
        self._episode_memo, self._launch_memo = memos.kv_episode, memos.good_launch

    def note_ending(self, server_run: ServerRun, at_failure: StateAtFailure, reported_before: bool) -> None:
        assert server_run.ending is not None
        launch = server_run.launch()
        changes = changed_flags(self._good_launch, launch) if self._good_launch and launch.flags_complete else []
        self.crashes.add(Crash(server_run, server_run.ending, at_failure, changes, reported_before))
        if launch.flags_complete and (server_run.served_at is not None or (server_run.run and server_run.run.serving)):
            self._good_launch = launch
        if not server_run.historical:
            self.episodes.close()
        elif not self._resumed:
            self.crashes.drop_older_history()

    def note_serving(self, server_run: ServerRun, now: float) -> None:
        if server_run is not self._serving_run:
            self._serving_run = server_run
            self.crashes.note_recovery(now)
            launch = server_run.launch()
            if launch.flags_complete:
                self._launch_memo = json.dumps(to_json(launch))

    def episode_incidents(
        self, now: float, server_run: ServerRun, at_failure: Callable[[], StateAtFailure], final: bool
    ) -> list[Incident]:
        due = self.episodes.take_due(now, final)
        incidents = [self._episode_incident(episode, server_run, at_failure) for episode in due]
        if due:
            self._episode_memo = self.episodes.memo()
        return incidents

    def survived_incidents(
        self, now: float, server_run: ServerRun, at_failure: Callable[[float], StateAtFailure]
    ) -> list[Incident]:
        """Allocations that failed a request and left the server running. Those in the backlog are for `explain`."""
        incidents = []
        for failure in server_run.run.failures if server_run.run and not server_run.ending else []:
            if failure.fatal or failure.kind == "kv_pressure" or failure.key in server_run.survived:
                continue
            if failure.time is not None and now - failure.time >= SURVIVED_AFTER_SECONDS:
                server_run.survived.add(failure.key)
                case = case_of(copy.deepcopy(failure), server_run, at_failure(failure.time), self._shape_of)
                incidents.append(replace(diagnose(case), events=events_of(server_run, [])))
        return incidents

    def changed_memos(self, log_cursor: str | None, termination: str | None) -> dict[str, str | None]:
        """To be stored with the incidents. While one is still unreported, its lines must stay unseen."""
        saved = self._saved
        if self.crashes.pending:
            log_cursor, termination = saved.log_cursor, saved.termination
        self._saved = SavedState(log_cursor or saved.log_cursor, self._episode_memo, termination, self._launch_memo)
        return {key: value for key, value in to_json(self._saved).items() if value != getattr(saved, key)}

    def _episode_incident(
        self, episode: Episode, server_run: ServerRun, at_failure: Callable[[], StateAtFailure]
    ) -> Incident:
        failure = episode.failure()
        if episode.case and (episode.closed or server_run.scrape is None):
            episode.case = replace(episode.case, failure=failure)
        else:
            episode.case = case_of(failure, server_run, replace(at_failure(), phase="kv_growth"), self._shape_of)
            if not episode.events:
                opened = Event("The KV pool ran full, and requests had to wait", episode.start)
                server_run.events.append(opened)
                episode.events = events_of(server_run, [])
        ended = [Event("The last moment of pressure on the pool", episode.last_pressure)] if episode.closed else []
        return replace(diagnose(episode.case), events=episode.events + ended)


def _read_launch(memo: str | None) -> Launch | None:
    try:
        return from_json(Launch, json.loads(memo)) if memo else None
    except ValueError:
        return None

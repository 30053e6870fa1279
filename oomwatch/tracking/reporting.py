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
from oomwatch.tracking.crash_reports import Death, Deaths
from oomwatch.tracking.episodes import Episode, Episodes
from oomwatch.tracking.server_run import Life
from oomwatch.tracking.state_at_failure import Scene, ShapeOf, case_of, events_of

# An engine that an error has killed says so sooner.
SURVIVED_AFTER_SECONDS = 1.5


@dataclass(frozen=True, slots=True)
class Memos:
    """What an earlier daemon left in the store. The field names are the keys there."""

    log_cursor: str | None = None
    kv_episode: str | None = None
    termination: str | None = None
    good_launch: str | None = None


class Reporting:
    def __init__(self, memos: Memos, shape_of: ShapeOf) -> None:
        self.deaths = Deaths(shape_of)
        self.episodes = Episodes(memos.kv_episode)
        self._shape_of = shape_of
        self._resumed = memos.log_cursor is not None
        self._good_launch = _read_launch(memos.good_launch)
        self._saved = memos
        self._serving_life: Life | None = None
        self._episode_memo, self._launch_memo = memos.kv_episode, memos.good_launch

    def note_ending(self, life: Life, scene: Scene, reported_before: bool) -> None:
        assert life.ending is not None
        launch = life.launch()
        changes = changed_flags(self._good_launch, launch) if self._good_launch and launch.flags_complete else []
        self.deaths.add(Death(life, life.ending, scene, changes, reported_before))
        if launch.flags_complete and (life.served_at is not None or (life.run and life.run.serving)):
            self._good_launch = launch
        if not life.historical:
            self.episodes.close()
        elif not self._resumed:
            self.deaths.drop_older_history()

    def note_serving(self, life: Life, now: float) -> None:
        if life is not self._serving_life:
            self._serving_life = life
            self.deaths.note_recovery(now)
            launch = life.launch()
            if launch.flags_complete:
                self._launch_memo = json.dumps(to_json(launch))

    def episode_incidents(self, now: float, life: Life, scene: Callable[[], Scene], final: bool) -> list[Incident]:
        due = self.episodes.take_due(now, final)
        incidents = [self._episode_incident(episode, life, scene) for episode in due]
        if due:
            self._episode_memo = self.episodes.memo()
        return incidents

    def survived_incidents(self, now: float, life: Life, scene: Callable[[float], Scene]) -> list[Incident]:
        """Allocations that failed a request and left the server running. Those in the backlog are for `explain`."""
        incidents = []
        for failure in life.run.failures if life.run and not life.ending else []:
            if failure.fatal or failure.kind == "kv_pressure" or failure.key in life.survived:
                continue
            if failure.time is not None and now - failure.time >= SURVIVED_AFTER_SECONDS:
                life.survived.add(failure.key)
                case = case_of(copy.deepcopy(failure), life, scene(failure.time), self._shape_of)
                incidents.append(replace(diagnose(case), events=events_of(life, [])))
        return incidents

    def changed_memos(self, log_cursor: str | None, termination: str | None) -> dict[str, str | None]:
        """To be stored with the incidents. While one is still unreported, its lines must stay unseen."""
        saved = self._saved
        if self.deaths.pending:
            log_cursor, termination = saved.log_cursor, saved.termination
        self._saved = Memos(log_cursor or saved.log_cursor, self._episode_memo, termination, self._launch_memo)
        return {key: value for key, value in to_json(self._saved).items() if value != getattr(saved, key)}

    def _episode_incident(self, episode: Episode, life: Life, scene: Callable[[], Scene]) -> Incident:
        failure = episode.failure()
        if episode.case and (episode.closed or life.scrape is None):
            episode.case = replace(episode.case, failure=failure)
        else:
            episode.case = case_of(failure, life, replace(scene(), phase="kv_growth"), self._shape_of)
            if not episode.events:
                opened = Event("The KV pool ran full, and requests had to wait", episode.start)
                life.events.append(opened)
                episode.events = events_of(life, [])
        ended = [Event("The last moment of pressure on the pool", episode.last_pressure)] if episode.closed else []
        return replace(diagnose(episode.case), events=episode.events + ended)


def _read_launch(memo: str | None) -> Launch | None:
    try:
        return from_json(Launch, json.loads(memo)) if memo else None
    except ValueError:
        return None

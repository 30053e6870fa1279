"""Deciding which life each observation belongs to, and when one ends and the next begins.

Any source may be missing, and they report one event in no fixed order.
"""

from collections import deque
from dataclasses import replace

from oomwatch.records.incident import Event
from oomwatch.records.observation import PodSurvey, ProcessExit, ProcessSurvey, Scrape, ScrapeFailed, Termination
from oomwatch.records.run import Run
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.server_run import Ending, Life, fatal_failure, read_command
from oomwatch.tracking.serving import Serving

# How long a closed port may be a hiccup, where no process is in view.
REFUSED_SECONDS = 10
# How long the other sources may trail the first sign of an end.
STRAGGLER_SECONDS = 5
TERMINATION_LAG_SECONDS = 30


class Lifecycle:
    def __init__(self, now: float, track: PhaseTrack, known_termination: str | None) -> None:
        self._track = track
        self.life = Life(now, Serving(track))
        self.restarts = 0
        self.termination_key = known_termination
        self.pod_watched = False
        self._previous: Life | None = None
        self._latest_run: Run | None = None
        self._buried_run: Run | None = None
        self._ended: deque[Life] = deque(maxlen=20)
        # When the present life's process, container or port was first seen.
        self._alive_since: float | None = None

    def take_ended(self) -> list[Life]:
        ended = list(self._ended)
        self._ended.clear()
        return ended

    def has_outlived(self, run: Run, now: float) -> bool:
        """Whether the log's present run is an earlier server's. Without INFO lines, no line tells of a new start."""
        life = self.life
        if run is life.run or run is not self._latest_run or life.ending or self._alive_since is None:
            return False
        if life.may_have_failed_earlier:
            return False
        told_its_end = run.stopping or fatal_failure(run) is not None
        return now - self._alive_since > (STRAGGLER_SECONDS if told_its_end else TERMINATION_LAG_SECONDS)

    def on_process(self, survey: ProcessSurvey) -> None:
        if survey.pid is None:
            return
        life, began = self.life, survey.time - (survey.age_seconds or 0)
        members = {member.pid for member in survey.members if member.role != "helper"}
        if life.pid is None:
            is_new = life.ending is not None and began > life.ending.time
        else:
            # A script that starts vLLM again keeps its own PID. But a worker may be first seen just after it failed.
            long_over = life.ending is not None and survey.time > life.ending.time + STRAGGLER_SECONDS
            is_new = survey.pid != life.pid or (long_over and bool(members - life.members))
        if is_new:
            life = self._begin(survey.time)
        if life.pid is None and not (self._previous and self._previous.pid == survey.pid):
            life.began = min(life.began, began) if life.running or is_new else began
        if life.pid is None or members - life.members:
            life.command = read_command(survey.argv, survey.env) or life.command
        life.pid, life.running = survey.pid, True
        life.members |= members
        life.engine_seen |= any(member.role in ("engine", "worker") for member in survey.members)
        self._note_alive(survey.time)

    def on_exit(self, exit: ProcessExit) -> None:
        if exit.member.role == "helper":
            return
        life, previous = self.life, self._previous
        if previous and exit.member.pid in previous.members and exit.member.pid not in life.members:
            life = previous
        self._end(life, exit.time).exits.append(exit)
        if exit.requested:
            life.note_stop_request(exit.time)

    def on_scrape(self, scrape: Scrape) -> bool:
        """Return whether the scrape is of a server that works."""
        life, earlier = self.life, self.life.scrape
        if earlier is None:
            if self._is_of_previous_life(scrape):
                return False
            is_new = life.ending is not None and scrape.healthy and scrape.time > life.ending.time + STRAGGLER_SECONDS
        else:
            starts = {scrape.started, earlier.started} - {None}
            is_new = len(starts) > 1 or life.serving.is_reset(scrape)
        if is_new:
            life = self._begin(scrape.time)
        elif life.ending and earlier and self._outlived_its_end(earlier, scrape, life.ending):
            life = self.life = replace(life, ending=None, stop_requested_at=None, run=_without_failure(life.run))
        elif earlier and _generated(scrape) > _generated(earlier):
            life.may_have_failed_earlier = False
        if not scrape.healthy:
            self._end(life, scrape.time).unhealthy = True
        if not life.ending or earlier:
            life.scrape = scrape
        life.refused_since = None
        if not life.ending:
            self._serve(scrape.time)
            self._note_alive(scrape.time)
        return not life.ending

    def on_failed_scrape(self, failed: ScrapeFailed) -> None:
        life = self.life
        if not failed.refused:
            life.refused_since = None
            return
        life.refused_since = life.refused_since or failed.time
        if not life.scrape:
            if life.logged_stop and life.pid is None:
                self._end(life, failed.time)
            return
        stopping = life.logged_stop or life.was_asked_to_stop(by=failed.time)
        if life.ending or stopping or (life.pid is None and failed.time - life.refused_since > REFUSED_SECONDS):
            self._end(life, life.refused_since).gone = True

    def on_live_log(self, time: float, runs: list[Run]) -> None:
        for run in filter(_has_content, runs):
            life = self.life
            if run is not self._latest_run:
                self._latest_run = run
                life = self._life_for(run, time)
                life.run, life.may_have_failed_earlier = run, False
            if life.run is not run:
                continue
            life.running |= run.serving is False
            if fatal_failure(run):
                self._end(life, time)
            elif run.serving and not life.ending:
                self._serve(time)

    def _life_for(self, run: Run, time: float) -> Life:
        """The life that a new run of the log tells of."""
        life = self.life
        if life.run is None:
            long_over = life.ending is not None and time > life.ending.time + STRAGGLER_SECONDS
            return self._begin(time) if long_over else life
        if run.stage is None and life.served_at is not None and not life.ending:
            # No start-up lines: it is the same server, which has survived an error.
            run.launch, run.memory, run.evidence = life.run.launch, life.run.memory, life.run.evidence
            return life
        # One that still answers hasn't died: a second server writes to its log.
        return self._begin(time, gone=life.serving.is_blind(time) or life.refused_since is not None)

    def on_backlog(self, time: float, runs: list[Run]) -> None:
        """Old lines may be of earlier processes, so they never end the present life."""
        for run in filter(_has_content, runs):
            self._latest_run = run
            self.life.may_have_failed_earlier = fatal_failure(run) is not None
            if run is runs[-1] and not run.stopping and not fatal_failure(run):
                self.life.run = run
                continue
            if self.life.run is run:
                self.life.run = None
            if run is not self._buried_run:
                self._buried_run = run
                self._bury(time, run)

    def on_pod(self, survey: PodSurvey) -> None:
        first, self.pod_watched = not self.pod_watched, True
        if survey.termination and survey.termination.key != self.termination_key:
            self.termination_key = survey.termination.key
            self._terminate(survey.time, survey.termination, is_history=first and survey.running)
        life = self.life
        if survey.running and life.ending and life.restart_count not in (None, survey.restarts):
            life = self._begin(survey.time)
        if life.command is None:
            life.command = read_command(survey.argv, survey.env)
        if survey.running and not life.ending:
            life.running, life.restart_count = True, survey.restarts
            self._note_alive(survey.time)
        elif life.restart_count is None:
            life.restart_count = survey.restarts

    def _terminate(self, time: float, termination: Termination, is_history: bool) -> None:
        life, previous = self.life, self._previous
        if is_history:
            life = previous or self._bury(time, None)
        elif not life.ending and previous and previous.ending and not previous.ending.termination:
            life = previous if time - life.began < TERMINATION_LAG_SECONDS else life
        self._end(life, time).termination = termination

    def _outlived_its_end(self, earlier: Scrape, scrape: Scrape, ending: Ending) -> bool:
        """A server that goes on generating was not dead: it lost a spare engine, or survived an error."""
        late = earlier.time > ending.time + STRAGGLER_SECONDS
        return scrape.healthy and late and (_generated(scrape) > _generated(earlier) or ending.gone or ending.unhealthy)

    def _is_of_previous_life(self, scrape: Scrape) -> bool:
        """An answer may be handed in after its server's exit."""
        previous = self._previous
        if not (previous and previous.scrape and previous.ending and previous.ending.server_exited):
            return False
        just_now = scrape.time < previous.ending.time + STRAGGLER_SECONDS
        return just_now and scrape.started is not None and scrape.started == previous.scrape.started

    def _note_alive(self, time: float) -> None:
        if self._alive_since is None:
            self._alive_since = time

    def _serve(self, time: float) -> None:
        if self.life.served_at is None:
            self.life.served_at = time
            if self.life.loading_at is not None and self.life.run is None:
                self.life.events.append(Event("vLLM began to serve", time))

    def _begin(self, time: float, gone: bool = True) -> Life:
        old = self.life
        self.restarts += bool(old.scrape or old.ending or (old.running and old.loading_at is not None))
        self._end(old, time).gone |= gone
        self._alive_since = None
        self._previous, self.life = old, Life(time, Serving(self._track), refused_since=old.refused_since)
        return self.life

    def _end(self, life: Life, time: float) -> Ending:
        if life.ending is None:
            life.ending = Ending(time)
            self._ended.append(life)
        return life.ending

    def _bury(self, time: float, run: Run | None) -> Life:
        self._previous = Life(time, Serving(self._track), historical=True, run=run)
        self._end(self._previous, time)
        return self._previous


def _generated(scrape: Scrape) -> float:
    return sum(engine.generation_tokens or 0 for engine in scrape.engines)


def _has_content(run: Run) -> bool:
    return bool(run.stage or run.serving is not None or run.failures or run.launch.version or run.stopping)


def _without_failure(run: Run | None) -> Run | None:
    return replace(run, failures=[]) if run and fatal_failure(run) else run

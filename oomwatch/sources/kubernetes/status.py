"""The source `kubernetes`: the container's arguments and limit, and how each of its runs ended."""

import math
from dataclasses import replace

from oomwatch.records.observation import PodSurvey, StopRequest, Termination
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.kubernetes.api import TIMEOUT_SECONDS, Denied, Json, NotFound, PodApi
from oomwatch.sources.kubernetes.pod import ContainerRun, PodView, read_pod
from oomwatch.sources.kubernetes.probes import inferred_probe_kill, reported_probe_kill
from oomwatch.sources.kubernetes.shared_state import SharedState
from oomwatch.sources.source import Clock, Emit, Unavailable

POLL_SECONDS = 0.25
# Every pod of a fleet asks, so the API is asked often only just after the log has broken off.
STATUS_SECONDS = 5.0
EAGER_STATUS_SECONDS = 0.5
EAGER_FOR_SECONDS = 8.0
EVENTS_RETRY_SECONDS = 15.0
# How long a termination waits for a log that isn't coming, or for events.
PATIENCE_SECONDS = 5.0


class PodStatusSource:
    name: SourceName = "kubernetes"
    deadline_seconds = 2 * TIMEOUT_SECONDS

    def __init__(self, api: PodApi, container: str, shared: SharedState, clock: Clock) -> None:
        self._api, self._container, self._shared, self._clock = api, container, shared, clock
        self._started = clock()
        self._ended_since: dict[str, float] = {}
        # By run, whether it was still starting when last seen running.
        self._starting: dict[str, bool] = {}
        self._check_events_at = -math.inf
        self._events_problem: Unavailable | None = None
        self._stop_announced = False

    def poll(self, emit: Emit) -> float:
        view = self._shared.view
        fresh = view is None or self._is_due(view)
        if view is None or fresh:
            view = self._fetch()
            if view.deletion_requested is not None and view.running and not self._stop_announced:
                self._stop_announced = True
                emit(StopRequest(self._clock()))
        all_reported = all(self._report(run, view, emit) for run in self._ended_runs(view))
        # A survey shows the next run, so it must not overtake the termination of the last.
        if fresh and all_reported:
            emit(self._survey(view))
        self._check_events(view)
        return POLL_SECONDS

    def _is_due(self, view: PodView) -> bool:
        now = self._clock()
        eager = now - self._shared.log_broke_time < EAGER_FOR_SECONDS
        return now - view.time >= (EAGER_STATUS_SECONDS if eager else STATUS_SECONDS)

    def _fetch(self) -> PodView:
        asked, known = self._clock(), self._shared.view
        try:
            view = read_pod(self._api.pod(), self._container, asked)
        except Unavailable as problem:
            if known is None or not isinstance(problem, NotFound):
                self._shared.pod_problem = problem
                raise
            # Deleted by force: the object goes at once, and the containers a moment later.
            view = replace(known, time=asked, deletion_requested=known.deletion_requested or known.time)
        self._starting = {
            run.id: self._starting.get(run.id, False) if run.ended else view.starting for run in view.runs
        }
        self._ended_since = {run.id: self._ended_since.get(run.id, asked) for run in view.runs if run.ended}
        self._shared.view, self._shared.pod_problem = view, None
        return view

    def _ended_runs(self, view: PodView) -> list[ContainerRun]:
        """A pod under deletion keeps its status until its sidecars are gone. There, a run ends when its log does."""
        done = [*self._shared.reported, *self._shared.dealt_with_earlier(view)]
        stopped = self._shared.fully_read if view.deletion_requested is not None else ()
        return [run for run in view.runs if run.id not in done and (run.ended or run.id in stopped)]

    def _log_is_coming(self, run: ContainerRun) -> bool:
        shared = self._shared
        has_reader = shared.log_followed or self._clock() - self._started < PATIENCE_SECONDS
        return has_reader and not shared.log_denied and run.id not in shared.fully_read

    def _report(self, run: ContainerRun, view: PodView, emit: Emit) -> bool:
        """Emit the run's termination, unless it has to wait."""
        shared, now = self._shared, self._clock()
        patient = now - max(self._ended_since.get(run.id, now), shared.last_lines_time) < PATIENCE_SECONDS
        if patient and self._log_is_coming(run):
            return False
        requested = view.deletion_requested is not None and (run.finished or now) >= int(view.deletion_requested)
        probe_failure = None
        if not requested and run.reason != "OOMKilled":
            events = self._events(view)
            problem = self._events_problem
            if patient and problem and not isinstance(problem, Denied):
                raise problem
            probe_failure = reported_probe_kill(run, self._container, events)
            if probe_failure is None and self._starting.get(run.id):
                probe_failure = inferred_probe_kill(run, self._container, view.startup_allowance)
        termination = Termination(run.id, run.exit_code, run.reason, run.finished, probe_failure, requested)
        emit(self._survey(view, termination))
        shared.reported.append(run.id)
        return True

    def _survey(self, view: PodView, termination: Termination | None = None) -> PodSurvey:
        over = [*self._shared.reported, termination.key if termination else None]
        running = view.running is not None and view.running.id not in over
        limit = view.memory_limit_bytes
        return PodSurvey(self._clock(), view.argv, view.env, limit, running, view.restarts, termination, view.container)

    def _events(self, view: PodView) -> list[Json]:
        self._check_events_at = self._clock() + EVENTS_RETRY_SECONDS
        try:
            events = self._api.events(view.uid)
        except Unavailable as problem:
            self._events_problem = problem
            return []
        self._check_events_at, self._events_problem = math.inf, None
        return events

    def _check_events(self, view: PodView) -> None:
        """Events matter only after a kill, but a missing permission should show before that."""
        if self._clock() >= self._check_events_at:
            self._events(view)
        if problem := self._events_problem:
            reason = f"the pod's events can't be read, so a kill by a probe may be missed: {problem.reason}"
            raise Unavailable(reason, problem.remedy, retry_seconds=POLL_SECONDS)

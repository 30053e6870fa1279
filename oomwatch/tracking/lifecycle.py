"""Deciding which run each observation belongs to, and when one ends and the next begins.

Any source may be missing, and they report one event in no fixed order.
"""

from collections.abc import Callable
from dataclasses import replace

from oomwatch.engine.processes import as_typed
from oomwatch.records.incident import Event
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.observation import PodSurvey, ProcessExit, ProcessSurvey, Scrape, ScrapeFailed, Termination
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps, Worker
from oomwatch.records.run import Run
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.probed_run import SILENT_SECONDS, ProbedRun
from oomwatch.tracking.server_run import Ending, Outage, ServerRun, read_command
from oomwatch.tracking.serving import Serving

# How long a closed port may be a hiccup, where no process is in view.
REFUSED_SECONDS = 10
# A container that has stopped takes its name and its address with it. But DNS or the network may fail for a while too.
UNREACHABLE_SECONDS = 60
# How long the other sources may trail the first sign of an end.
STRAGGLER_SECONDS = 5
TERMINATION_LAG_SECONDS = 30


class Lifecycle:
    def __init__(self, now: float, track: PhaseTrack, known_termination: str | None, last_good: Launch | None) -> None:
        self._track = track
        self.server_run = ServerRun(now, Serving(track), last_good)
        self.restarts = 0
        self.termination_key = known_termination
        self.pod_watched = False
        self._previous: ServerRun | None = None
        self._latest_run: Run | None = None
        self._buried_run: Run | None = None
        self._outage = Outage()
        self._ended: list[ServerRun] = []
        # When the present run's process, container or port was first seen.
        self._alive_since: float | None = None
        self._unreachable_since: float | None = None
        # When each living worker was last heard, and in which run. In a new container, a PID comes again.
        self._workers: dict[Worker, tuple[float, ProbedRun]] = {}

    def take_ended(self) -> list[ServerRun]:
        ended, self._ended = self._ended, []
        return ended

    def has_outlived(self, run: Run, now: float) -> bool:
        """Whether the log's present run is an earlier server's. Without INFO lines, no line tells of a new start."""
        server_run = self.server_run
        if run is server_run.run or run is not self._latest_run or server_run.ending or self._alive_since is None:
            return False
        if server_run.may_have_failed_earlier:
            return False
        told_its_end = run.stopping or run.fatal_failure is not None
        return now - self._alive_since > (STRAGGLER_SECONDS if told_its_end else TERMINATION_LAG_SECONDS)

    def on_process(self, survey: ProcessSurvey) -> None:
        if survey.pid is None:
            return
        server_run, began = self.server_run, survey.time - (survey.age_seconds or 0)
        members = {member.pid for member in survey.members if member.role != "helper"}
        if server_run.pid is None:
            is_new = server_run.ended_before(began)
        else:
            # A script that starts vLLM again keeps its own PID. But a worker may be first seen just after it failed.
            long_over = server_run.ended_before(survey.time - STRAGGLER_SECONDS)
            is_new = survey.pid != server_run.pid or (long_over and bool(members - server_run.members))
        if is_new:
            server_run = self._begin(survey.time)
        if server_run.pid is None and not (self._previous and self._previous.pid == survey.pid):
            server_run.began = min(server_run.began, began) if server_run.running or is_new else began
        if server_run.pid is None or members - server_run.members:
            typed = survey.typed or as_typed(survey.argv or [])
            server_run.command = read_command(typed, survey.env) or server_run.command
        server_run.pid, server_run.running = survey.pid, True
        server_run.members |= members
        server_run.engine_seen |= any(member.role in ("engine", "worker") for member in survey.members)
        self._note_alive(survey.time)

    def on_exit(self, exit: ProcessExit) -> None:
        if exit.member.role == "helper":
            return
        server_run, previous = self.server_run, self._previous
        if previous and exit.member.pid in previous.members and exit.member.pid not in server_run.members:
            server_run = previous
        self._end(server_run, exit.time).exits.append(exit)
        if exit.requested:
            server_run.note_stop_request(exit.time)

    def on_scrape(self, scrape: Scrape) -> bool:
        """Return whether the scrape is of a server that works."""
        server_run, earlier = self.server_run, self.server_run.scrape
        self._unreachable_since = None
        if earlier is None:
            if self._is_of_previous_run(scrape):
                return False
            is_new = scrape.healthy and server_run.ended_before(scrape.time - STRAGGLER_SECONDS)
        else:
            starts = {scrape.started, earlier.started} - {None}
            is_new = len(starts) > 1 or server_run.serving.is_reset(scrape)
        if is_new:
            server_run = self._begin(scrape.time)
        elif server_run.ending and earlier and self._outlived_its_end(earlier, scrape, server_run.ending):
            server_run = self._revive(server_run.ending)
        elif earlier and _generated(scrape) > _generated(earlier):
            server_run.may_have_failed_earlier = False
        if not scrape.healthy:
            self._end(server_run, scrape.time).unhealthy = True
        if not server_run.ending or earlier:
            server_run.scrape = scrape
        server_run.refused_since = None
        if not server_run.ending:
            self._serve(scrape.time)
            self._note_alive(scrape.time)
        return not server_run.ending

    def on_failed_scrape(self, failed: ScrapeFailed) -> None:
        server_run = self.server_run
        closed_at = self._closed_at(failed)
        if closed_at is None:
            server_run.refused_since = None
            return
        server_run.refused_since = server_run.refused_since or closed_at
        if not server_run.scrape:
            if server_run.logged_stop and server_run.pid is None:
                self._end(server_run, failed.time)
            return
        stopping = server_run.logged_stop or server_run.was_asked_to_stop(by=failed.time)
        stays_closed = server_run.pid is None and failed.time - server_run.refused_since > REFUSED_SECONDS
        if server_run.ending or stopping or stays_closed:
            self._end(server_run, server_run.refused_since).gone = True

    def _closed_at(self, failed: ScrapeFailed) -> float | None:
        """Return since when this failure shows that nothing listens. None if the server may well be there."""
        server_run = self.server_run
        # A host that is gone gives time-outs in between.
        if not (failed.unreachable or (failed.timed_out and self._unreachable_since is not None)):
            self._unreachable_since = None
            return failed.time if failed.refused else None
        since = self._unreachable_since = self._unreachable_since or failed.time
        if not server_run.scrape or server_run.ending or server_run.logged_stop or server_run.refused_since:
            return failed.time
        latest = server_run.serving.intervals[-1] if server_run.serving.intervals else None
        is_alive = server_run.pid is not None or server_run.restart_count is not None
        if is_alive or (latest and latest.work.moved and latest.end > since):
            self._unreachable_since = failed.time
        return since if failed.time - since > UNREACHABLE_SECONDS and not is_alive else None

    def on_probe(self, report: ProbeStart | ProbeSteps | ProbeOom) -> bool:
        """Return whether the report is of the present run. A worker may live on for a while after its server."""
        time, server_run = report.time, self.server_run
        for silent in [worker for worker, (heard_at, _) in self._workers.items() if time - heard_at >= SILENT_SECONDS]:
            del self._workers[silent]
        _, probe = self._workers.get(report.worker, (None, None))
        if probe is None and isinstance(report, ProbeStart) and server_run.ended_before(time - STRAGGLER_SECONDS):
            server_run = self._begin(time)
        # One that goes on working is the present server's, whatever made that seem a new one.
        just_ended = self._previous is not None and not self._previous.ended_before(time - STRAGGLER_SECONDS)
        if probe is None or (isinstance(report, ProbeSteps) and not just_ended):
            probe = server_run.probe
        self._workers[report.worker] = time, probe
        probe.add(report)
        if probe is server_run.probe and not server_run.ending:
            # A server's load lasts until its port opens. A job has no port.
            if not isinstance(report, ProbeStart):
                self._serve(report.start if isinstance(report, ProbeSteps) else time)
            elif not server_run.is_api_server and not (server_run.run and server_run.run.is_server):
                self._serve(time)
            server_run.running = server_run.engine_seen = True
        return probe is server_run.probe

    def advance(self, now: float) -> None:
        """Where no process or port is in view, only the probe's silence tells that an OOM was the end."""
        server_run = self.server_run
        if server_run.pid is None and server_run.scrape is None and server_run.probe.died_of_oom(now):
            self._end(server_run, now).gone = True

    def follow_headless_load(self, now: float, gpus: Callable[[], list[GpuState]]) -> None:
        server_run, run = self.server_run, self.server_run.run
        if server_run.served_at is None and server_run.running and not server_run.ending and server_run.is_headless:
            is_over = server_run.headless_load.is_over(now, server_run.launch(), run.stage if run else None, gpus())
            if is_over or (run and run.serving and not server_run.just_became_ready(now)):
                self._serve(now)

    def on_live_log(self, time: float, runs: list[Run]) -> None:
        for run in filter(_has_content, runs):
            server_run = self.server_run
            if run is not self._latest_run:
                self._latest_run = run
                server_run = self._run_for(run, time)
                server_run.run, server_run.may_have_failed_earlier = run, False
            if server_run.run is not run:
                continue
            server_run.running |= run.serving is False
            if server_run.logged_failure:
                self._end(server_run, time)
            elif server_run.ending and server_run.ending.is_only_logged and not run.stopping:
                self._revive(server_run.ending)
            elif run.serving and not server_run.ending and not server_run.just_became_ready(time):
                self._serve(time)

    def _run_for(self, run: Run, time: float) -> ServerRun:
        """The server run that a new start in the log belongs to."""
        server_run = self.server_run
        if server_run.run is None:
            return self._begin(time) if server_run.ended_before(time - STRAGGLER_SECONDS) else server_run
        if run.stage is None and server_run.served_at is not None and not server_run.ending:
            # No start-up lines: it is the same server, which has survived an error.
            run.launch, run.memory, run.evidence = server_run.run.launch, server_run.run.memory, server_run.run.evidence
            return server_run
        # One that still answers hasn't died: a second server writes to its log.
        return self._begin(time, gone=server_run.serving.is_blind(time) or server_run.refused_since is not None)

    def on_backlog(self, time: float, runs: list[Run]) -> None:
        """Old lines may be of earlier processes, so they never end the present run."""
        for run in filter(_has_content, runs):
            self._latest_run = run
            if run.served and run is not self._buried_run:
                self._outage.recovery, self._outage = run.served, Outage()
            self.server_run.may_have_failed_earlier = run.fatal_failure is not None
            if run is runs[-1] and not run.stopping and not run.fatal_failure:
                self.server_run.run = run
                continue
            if self.server_run.run is run:
                self.server_run.run = None
            if run is not self._buried_run:
                self._buried_run = run
                self._bury(time, run).outage = self._outage

    def on_pod(self, survey: PodSurvey) -> None:
        first, self.pod_watched = not self.pod_watched, True
        for each in filter(None, [self._previous, self.server_run]):
            each.container = survey.container
        if survey.termination and survey.termination.key != self.termination_key:
            self.termination_key = survey.termination.key
            self._terminate(survey.time, survey.termination, is_history=first and survey.running)
        server_run = self.server_run
        if survey.running and server_run.ending and server_run.restart_count not in (None, survey.restarts):
            server_run = self._begin(survey.time)
        if server_run.command is None:
            server_run.command = read_command(survey.argv, survey.env)
        if survey.running and not server_run.ending:
            server_run.running, server_run.restart_count = True, survey.restarts
            self._note_alive(survey.time)
        elif server_run.restart_count is None:
            server_run.restart_count = survey.restarts

    def _terminate(self, time: float, termination: Termination, is_history: bool) -> None:
        server_run, previous = self.server_run, self._previous
        if is_history:
            server_run = previous or self._bury(time, None)
        elif not server_run.ending and previous and previous.ending and not previous.ending.termination:
            server_run = previous if time - server_run.began < TERMINATION_LAG_SECONDS else server_run
        self._end(server_run, time).termination = termination

    def _outlived_its_end(self, earlier: Scrape, scrape: Scrape, ending: Ending) -> bool:
        """A server that goes on generating was not dead: it lost a spare engine, or survived an error."""
        late = earlier.time > ending.time + STRAGGLER_SECONDS
        return scrape.healthy and late and (_generated(scrape) > _generated(earlier) or ending.gone or ending.unhealthy)

    def _revive(self, ending: Ending) -> ServerRun:
        """Where the failed process is known to be over, the work is that of another one, and the failure stands."""
        server_run, run = self.server_run, self.server_run.run
        ending.outlived = not ending.server_exited and not (run and (run.shown_over or run.serving is False))
        run = replace(run, failures=[]) if run and run.fatal_failure else run
        self.server_run = replace(server_run, ending=None, stop_requested_at=None, run=run)
        return self.server_run

    def _is_of_previous_run(self, scrape: Scrape) -> bool:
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
        if self.server_run.served_at is None:
            self.server_run.served_at = time
            if self.server_run.loading_at is not None and self.server_run.run is None:
                self.server_run.events.append(Event("vLLM began to serve", time))

    def _begin(self, time: float, gone: bool = True) -> ServerRun:
        old = self.server_run
        self.restarts += bool(old.scrape or old.ending or (old.running and old.loading_at is not None))
        self._end(old, time).gone |= gone
        self._alive_since = None
        self.server_run = ServerRun(time, Serving(self._track), old.good_launch(), refused_since=old.refused_since)
        self._previous, self.server_run.container = old, old.container
        return self.server_run

    def _end(self, server_run: ServerRun, time: float) -> Ending:
        if server_run.ending is None:
            server_run.ending = Ending(time)
            self._ended.append(server_run)
        return server_run.ending

    def _bury(self, time: float, run: Run | None) -> ServerRun:
        self._previous = ServerRun(time, Serving(self._track), self.server_run.last_good, historical=True, run=run)
        self._previous.container = self.server_run.container
        self.server_run.last_good = self._previous.good_launch()
        self._end(self._previous, time)
        return self._previous


def _generated(scrape: Scrape) -> float:
    return sum(engine.generation_tokens or 0 for engine in scrape.engines)


def _has_content(run: Run) -> bool:
    return bool(run.stage or run.serving is not None or run.failures or run.launch.version or run.stopping)

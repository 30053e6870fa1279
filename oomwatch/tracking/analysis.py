"""The live analysis as one object: `observe` what sources saw, `advance` for the records, ask for a `snapshot`."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from oomwatch.causes.stall import stall_warning
from oomwatch.engine.host_caches import host_caches
from oomwatch.engine.replica import replica_of
from oomwatch.logs.episodes import PoolReading
from oomwatch.memory.ledger import build_ledger
from oomwatch.records import observation as seen
from oomwatch.records.batch import Batch
from oomwatch.records.incident import Event, Forecast
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import Workload
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.start import Start
from oomwatch.records.timeline import Sample
from oomwatch.records.units import GIB
from oomwatch.records.vocabulary import Confidence, Phase, Stage
from oomwatch.tracking.attribution import LONGEST_STEP_SECONDS, serving_phase
from oomwatch.tracking.crash_reports import Crash
from oomwatch.tracking.expectations import budget_bytes, should_serve
from oomwatch.tracking.gpus import TRACE_SECONDS, Gpus
from oomwatch.tracking.headroom_warnings import headroom_warnings
from oomwatch.tracking.host_creep import host_use
from oomwatch.tracking.host_warnings import stale_warnings
from oomwatch.tracking.levels import HostLevel, PoolLevel
from oomwatch.tracking.lifecycle import Lifecycle
from oomwatch.tracking.log_feed import LogFeed
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.probe_feed import ProbeFeed
from oomwatch.tracking.probed_phases import REPORT_LAG_SECONDS, paint_probed
from oomwatch.tracking.reporting import Reporting, SavedState, read_memo
from oomwatch.tracking.rises import Rise
from oomwatch.tracking.samples import Sampler
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.serving import BLIND_SECONDS, STATS_LINE_SECONDS
from oomwatch.tracking.stalls import StallWatch
from oomwatch.tracking.start_history import StartHistory
from oomwatch.tracking.state_at_failure import ShapeOf, StateAtFailure
from oomwatch.tracking.work import Interval

CREEP_SEARCH_SECONDS = 30
# Sizes are printed to 0.01 GiB.
SHOWN_BYTES = GIB // 100


class LiveAnalysis:
    """Times only move forward. Nothing here reads a clock."""

    def __init__(self, now: float, memos: SavedState, shape_of: ShapeOf, starts: Sequence[Start] = ()) -> None:
        self._shape_of = shape_of
        self._track = PhaseTrack()
        self._track.extend(now, "unknown")
        self._lifecycle = Lifecycle(now, self._track, memos.termination, read_memo(Launch, memos.good_launch))
        self._reporting = Reporting(memos, shape_of)
        self._log, self._sampler = LogFeed(self._lifecycle), Sampler(now)
        self._gpus, self._pool, self._host = Gpus(), PoolLevel(), HostLevel()
        self._probe = ProbeFeed(self._lifecycle, self._gpus)
        self._starts = StartHistory(now, starts, self._gpus, shape_of)
        # The server that the GPUs' high-water marks are of.
        self._charted = self._server_run.serving
        # The present phase, unless it serves.
        self._outside: tuple[Phase, Stage | None] | None = None
        self._stalls = StallWatch(now)
        self._creep_sought_at = now
        self._warned_of: object = None
        self._headroom_warnings: list[Forecast] = []

    @property
    def _server_run(self) -> ServerRun:
        return self._lifecycle.server_run

    @property
    def settling(self) -> bool:
        """A report is about to be due."""
        return self._reporting.crashes.pending

    @property
    def failed(self) -> bool:
        """The server's latest run ended in a failure, which an earlier daemon may have reported."""
        server_run = self._server_run
        return self._reporting.crashes.incident_of(server_run) is not None or server_run.may_have_failed_earlier

    @property
    def watched_start(self) -> tuple[float, str | None] | None:
        """When the present server began to serve, and its model. None unless its start was seen as it happened."""
        server_run, run = self._server_run, self._server_run.run
        seen_live = server_run.loading_at is not None or (run and run.started and run.started.time)
        return (server_run.served_at, server_run.launch().model) if seen_live and server_run.served_at else None

    @property
    def stall_warning(self) -> Forecast | None:
        serving, is_down = self._server_run.serving, self._outside == ("down", None)
        return stall_warning(serving.stall) if serving.stall and serving.stalled and not is_down else None

    def observe(self, observation: seen.Observation) -> None:
        lifecycle, time = self._lifecycle, observation.time
        match observation:
            case seen.GpuUse() | seen.GpuSurvey() | seen.Xid():
                self._gpus.observe(observation)
                if isinstance(observation, seen.Xid):
                    self._server_run.events.append(Event(f"The driver reported Xid {observation.code}", time))
                    self._stalls.observe(observation)
                return
            case seen.LogChunk():
                readings, serving = self._log.read(observation), self._server_run.serving
                if observation.backlog:
                    self._starts.note_backlog(self._server_run, time)
                    self._reporting.crashes.note_backlog(time)
                if readings and serving.is_blind(time):
                    lines, limit = [each.stats for each in readings if each.stats], self._server_run.pool().max_num_seqs
                    interval = serving.add_stats(time, lines, limit, STATS_LINE_SECONDS) if lines else None
                    self._read_pool(interval, readings)
            case seen.Scrape():
                self._read_scrape(observation)
            case seen.ScrapeFailed():
                lifecycle.on_failed_scrape(observation)
            case seen.ProcessSurvey():
                lifecycle.on_process(observation)
                self._host.add(time, observation.host)
            case seen.ProcessExit():
                lifecycle.on_exit(observation)
            case seen.StopRequest():
                self._server_run.note_stop_request(time)
            case seen.PodSurvey():
                self._host.limit = observation.memory_limit_bytes
                lifecycle.on_pod(observation)
            case ProbeStart() | ProbeSteps() | ProbeOom():
                self._read_probe(observation)
        self._follow_lifecycle(time, reported_before=isinstance(observation, seen.LogChunk) and observation.seen)
        self._stalls.observe(observation)

    def advance(self, now: float, final: bool = False) -> Batch:
        """Return what is new or corrected. `final`: nothing more will be observed, so hold nothing back."""
        batch = Batch()
        self._log.advance(now, self.settling, final)
        self._lifecycle.advance(now)
        self._lifecycle.follow_headless_load(now, lambda: [gpu.status(now).state for gpu in self._gpus.all()])
        self._follow_lifecycle(now)
        server_run = self._server_run
        self._stalls.advance(now, server_run, [gpu.status(now).state for gpu in self._gpus.all()])
        server_run.serving.probed = server_run.probe.is_on(now)
        if self._outside is None and server_run.serving.probed:
            paint_probed(self._track, server_run, int(now if final else now - REPORT_LAG_SECONDS), now)
        unobserved = server_run.serving.is_blind(now) and now - (server_run.served_at or 0) > BLIND_SECONDS
        if self._outside is None and (unobserved or server_run.is_headless):
            server_run.serving.pass_blindly(now)
        self._collect_incidents(now, final, batch)

        gpus = self._gpus.all()
        for gpu in gpus:
            gpu.collect(now, self._phase_of_rise, batch, final or server_run.ending is not None)
        batch.steps = self._probe.collect_steps()
        present = self._present(now)
        batch.peaks += self._pool.collect(now, self._track, present.kv_pool_bytes)
        batch.peaks += self._host.collect(now, self._track)
        intervals, probed = server_run.serving.intervals, partial(self._probe.work_in, now=now)
        batch.samples = self._sampler.collect(now, present, gpus, self._track, intervals, probed)
        if batch.samples and not server_run.ending:
            self._forecast(now)
        batch.starts = self._starts.advance(server_run, now, batch.peaks, final)
        batch.phases = self._track.take_changed()
        batch.memos = self._reporting.changed_memos(self._log.cursor, self._lifecycle.termination_key)
        return batch

    def stop_revising(self) -> None:
        """What was sent so far is never sent again, as when the records to come get other times."""
        self._track.cut()
        self._sampler.forget_recent()
        for gpu in self._gpus.all():
            gpu.close_peaks()

    def snapshot(self, now: float) -> Snapshot:
        server_run, host = self._server_run, self._host.latest(now)
        launch, statuses = server_run.launch(), self._probe.gpu_statuses(now)
        ledger = self._ledger(launch, now)
        phase, stage = self._phase(now)
        latest = server_run.serving.intervals[-1] if server_run.serving.intervals and self._outside is None else None
        warnings = stale_warnings(host)
        if not server_run.ending:
            generating = phase in ("decode", "kv_growth") or bool(latest and latest.work.generated_tokens)
            warnings += server_run.forecaster.warnings(now, [status.state for status in statuses], generating)
        if self._outside is None:
            warnings += self._warn_of_headroom(launch, ledger, now) + self._starts.warnings(server_run)
        warnings = [*filter(None, [self.stall_warning]), *warnings]
        for status in statuses:
            if latest and not latest.work.asleep:
                status.budget_bytes = budget_bytes(launch, status.state.total_bytes)
            # The ledger also knows the log's figures.
            if status.resident_bytes and status.headroom_bytes is not None and status.state.uuid == ledger.uuid:
                status.headroom_bytes = ledger.headroom_bytes
        share = latest.prefill_share if latest and phase != "unknown" else None
        if self._outside is None and (work := self._probe.work_in(int(now - REPORT_LAG_SECONDS) - 1, now)):
            share = share if work.prefill_share is None else work.prefill_share
        return Snapshot(
            now,
            phase,
            stage,
            prefill_share=share,
            launch=launch,
            ledger=ledger,
            gpus=statuses,
            workload=self._workload(now),
            kv_peak_usage=self._pool.window.at(now),
            kv_exhausted=self._reporting.episodes.open is not None,
            host=host,
            host_peak_bytes=self._host.window.bytes_at(now),
            restarts=self._lifecycle.restarts,
            warnings=warnings,
            probe=self._probe.status(),
            replica=replica_of(launch),
            should_serve=should_serve(self._lifecycle, launch, self.failed),
        )

    def _warn_of_headroom(self, launch: Launch, ledger: Ledger, now: float) -> list[Forecast]:
        """Solving for the advice takes some milliseconds, so it waits for a change that the warning would show."""
        shape, findings = self._shape_of(launch.model), self._server_run.probe.findings(ledger.uuid, now)
        rough = replace(ledger, headroom_bytes=(ledger.headroom_bytes or 0) // SHOWN_BYTES, unattributed_bytes=None)
        if (figures := (launch, rough, shape, findings and findings.largest)) != self._warned_of:
            self._warned_of = deepcopy(figures)
            self._headroom_warnings = headroom_warnings(launch, ledger, shape, findings)
        return self._headroom_warnings

    def _forecast(self, now: float) -> None:
        server_run, host = self._server_run, self._host.latest(now)
        served_seconds = 0 if server_run.served_at is None else now - server_run.served_at
        workers = {gpu.state.gpu: worker for gpu, worker in self._probe.workers(now).items()}
        gpus = {gpu.state.gpu: gpu for gpu in self._gpus.all()}
        states = [gpu.status(now).state for gpu in gpus.values()]
        server_run.forecaster.add(now, served_seconds, states, host, self._workload(now), workers)
        if now - self._creep_sought_at >= CREEP_SEARCH_SECONDS:
            self._creep_sought_at = now
            launch = server_run.launch()
            server_run.forecaster.host.caches = host_caches(launch, server_run.scrape, self._shape_of(launch.model))
            for trend in server_run.forecaster.gpu_trends(now, states):
                if trend.what == "gpu" and trend.gpu in gpus:
                    gpus[trend.gpu].note_creep(since=now - trend.over_seconds)

    def _read_probe(self, report: ProbeStart | ProbeSteps | ProbeOom) -> None:
        if self._lifecycle.on_probe(report):
            self._server_run.serving.probed = True
            self._follow_lifecycle(report.start if isinstance(report, ProbeSteps) else report.time)
            if not isinstance(report, ProbeStart):
                self._probe.read(report)

    def _read_scrape(self, scrape: seen.Scrape) -> None:
        port_was_closed = self._server_run.refused_since is not None
        if not self._lifecycle.on_scrape(scrape):
            return
        self._follow_lifecycle(scrape.time)
        server_run = self._server_run
        loading_at = server_run.loading_at
        just_loaded = port_was_closed and loading_at is not None and scrape.time - loading_at < BLIND_SECONDS
        interval = server_run.serving.add_scrape(scrape, server_run.pool(), just_loaded)
        self._read_pool(interval, server_run.serving.readings(scrape))

    def _read_pool(self, interval: Interval | None, readings: list[PoolReading]) -> None:
        if interval:
            self._pool.add(interval.end, self._server_run.serving.workload.kv_usage, interval.work.pool_bound)
        for reading in readings:
            # The command line may give a limit that the log doesn't.
            reading.max_num_seqs = self._server_run.pool().max_num_seqs if reading.workload.waiting else None
            self._reporting.episodes.add(reading)

    def _follow_lifecycle(self, now: float, reported_before: bool = False) -> None:
        """Close the runs that ended, and paint the phases that need no hindsight."""
        if self._outside is not None:
            self._track.extend(now, *self._outside)
        for server_run in self._lifecycle.take_ended():
            self._close(server_run, reported_before)
        server_run, phase = self._server_run, self._server_run.phase_outside_serving(now)
        if server_run.serving is not self._charted:
            self._stalls = StallWatch(now)
        if server_run.serving is not self._charted or (phase == "load" and self._outside == ("down", None)):
            self._charted = server_run.serving
            self._gpus.begin_run()
        self._starts.note_phase(server_run, now)
        if phase is None:
            self._outside = None
            self._reporting.note_serving(server_run, now)
        else:
            self._outside = (phase, ((server_run.run and server_run.run.stage) or "init") if phase == "load" else None)
            self._track.extend(now, *self._outside)

    def _close(self, server_run: ServerRun, reported_before: bool) -> None:
        ending = server_run.ending
        assert ending is not None
        if self._outside is None and server_run.serving.probed:
            paint_probed(self._track, server_run, int(ending.time), ending.time)
        at_failure = StateAtFailure() if server_run.historical else self._at_failure(server_run, ending.time)
        self._reporting.crashes.add(Crash(server_run, ending, at_failure, reported_before))
        self._starts.close(server_run, at_failure.gpus, ending.time, reported_before)
        if server_run.historical:
            return
        if self._outside is None:
            self._track.extend(ending.time, at_failure.phase or "unknown")
        self._reporting.episodes.close()
        self._pool.end_run()
        for gpu in self._gpus.all():
            gpu.keep_trace(since=ending.time - TRACE_SECONDS)

    def _collect_incidents(self, now: float, final: bool, batch: Batch) -> None:
        reporting = self._reporting
        incidents = reporting.survived_incidents(
            now, self._server_run, partial(self._at_failure, self._server_run), final
        )
        incidents = [self._starts.annotated(incident, self._server_run, now) for incident in incidents]
        for crash in reporting.crashes.collect(now, self._log.revision, self._lifecycle.pod_watched, final):
            assert crash.incident is not None
            incidents.append(self._starts.annotated(crash.incident, crash.server_run, now))
            scraped_at, probe = crash.server_run.serving.scraped_at, crash.server_run.probe
            if not probe.survived and (oom := probe.oom_behind(crash.ending.time)):
                self._track.paint(oom.step.time, min(oom.time, crash.ending.time), oom.step.phase)
            elif crash.incident.phase in ("prefill", "decode") and scraped_at and crash.at_failure.phase != "unknown":
                # The fatal step reached no metric.
                self._track.paint(scraped_at, crash.ending.time, crash.incident.phase)
        batch.reports = [PostMortem(incident) for incident in incidents]

    def _at_failure(self, server_run: ServerRun, time: float) -> StateAtFailure:
        # What was painted since the last scrape is the death itself, not the work in which it came.
        serving = server_run.serving
        worked_until = time if serving.scraped_at is None or serving.is_blind(time) else min(time, serving.scraped_at)
        phase, workload = self._phase(worked_until)[0], None if serving.is_blind(time) else serving.workload
        # A server that slept gave its memory back on purpose, so an earlier, fuller reading isn't the failure's.
        asleep = bool(serving.intervals) and serving.intervals[-1].work.asleep
        gpus, host = self._gpus.tightest_first(time, latest=asleep), self._host.fullest_before(time, server_run.began)
        trends = server_run.forecaster.gpu_trends(time, [gpu.state for gpu in gpus])
        trends += server_run.forecaster.host.before(time)
        return StateAtFailure(gpus, self._gpus.machine, host, workload, phase, trends)

    def _ledger(self, launch: Launch, now: float) -> Ledger:
        gpu = next(iter(self._gpus.tightest_first(now, latest=True)), None)
        tightest, peak_used, rises = (gpu.state, gpu.peak_used_bytes, gpu.step_rise_bytes) if gpu else (None, None, {})
        server_run, shape = self._server_run, self._shape_of(launch.model)
        if not server_run.ending:
            uuid = tightest.uuid if tightest else None
            memory, findings = server_run.memory(uuid), server_run.probe.findings(uuid, now)
            return build_ledger(
                launch, memory, tightest, peak_used, shape=shape, findings=findings, step_rise_bytes=rises
            )
        # What a dead server printed no longer describes the GPU. Its incident keeps that.
        ledger = build_ledger(Launch(), StartupMemory(), tightest)
        return replace(ledger, unknown=dict.fromkeys(ledger.unknown, "no server is running"))

    def _phase(self, now: float) -> tuple[Phase, Stage | None]:
        span = self._track.at(now)
        if span is None or now - span.end > BLIND_SECONDS:
            return "unknown", None
        return span.phase, span.stage

    def _phase_of_rise(self, rise: Rise) -> tuple[Phase, Stage | None, Confidence]:
        server_run, span = self._server_run, self._track.at(rise.top_time)
        phase, stage = (span.phase, span.stage) if span else ("unknown", None)
        if phase == "down" or (phase == "load" and (server_run.served_at is None or rise.start < server_run.served_at)):
            return phase, stage, "high"
        if judged := serving_phase(rise.start, rise.top_time, server_run.serving.intervals):
            return judged[0], None, judged[1]
        incident = self._reporting.crashes.incident_of(server_run)
        if incident and server_run.ending and server_run.ending.time - rise.top_time < LONGEST_STEP_SECONDS:
            return incident.phase, None, "medium"
        return "decode" if phase == "kv_growth" else phase, stage, "low"

    def _workload(self, now: float) -> Workload:
        serving = self._server_run.serving
        fresh_for = BLIND_SECONDS if serving.scraped_at else 1.5 * STATS_LINE_SECONDS
        if self._outside is None and serving.intervals and now - serving.intervals[-1].end <= fresh_for:
            return serving.workload
        return Workload()

    def _present(self, now: float) -> Sample:
        workload, (host_bytes, host_limit) = self._workload(now), host_use(self._host.latest(now))
        ending = self._server_run.ending
        # The second in which it died is still the server's.
        memory = None if ending and int(now) - 1 > ending.time else self._server_run.memory()
        pool = memory.kv_pool_bytes if memory and (memory.kv_tokens or self._server_run.serving.probed) else None
        if pool is None and memory and memory.kv_blocks and self._outside is None:
            # V0 logs only the blocks.
            pool = self._ledger(self._server_run.launch(), now).kv_pool_bytes
        return Sample(
            now,
            "unknown",
            kv_usage=workload.kv_usage,
            running=workload.running,
            waiting=workload.waiting,
            host_bytes=host_bytes,
            host_limit_bytes=host_limit,
            weights_bytes=memory.weights_bytes if memory else None,
            kv_pool_bytes=pool,
        )

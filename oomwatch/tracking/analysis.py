"""The live analysis as one object: `observe` what sources saw, `advance` for the records, ask for a `snapshot`."""

from oomwatch.records import observation as seen
from oomwatch.records.batch import Batch
from oomwatch.records.incident import Event
from oomwatch.records.machine import Workload
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.timeline import Sample
from oomwatch.records.vocabulary import Confidence, Phase, Stage
from oomwatch.tracking.attribution import LONGEST_STEP_SECONDS, serving_phase
from oomwatch.tracking.forecasts import host_use
from oomwatch.tracking.headroom_warnings import headroom_warnings
from oomwatch.tracking.lifecycle import Lifecycle
from oomwatch.tracking.log_feed import LogFeed
from oomwatch.tracking.memory_trackers import Memories
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.reporting import Memos, Reporting
from oomwatch.tracking.rises import Climb
from oomwatch.tracking.samples import Sampler
from oomwatch.tracking.server_run import Life
from oomwatch.tracking.serving import BLIND_SECONDS, STATS_LINE_SECONDS
from oomwatch.tracking.state_at_failure import Scene, ShapeOf
from oomwatch.tracking.work import Interval


class LiveAnalysis:
    """Times only move forward. Nothing here reads a clock."""

    def __init__(self, now: float, memos: Memos, shape_of: ShapeOf) -> None:
        self._shape_of = shape_of
        self._track = PhaseTrack()
        self._track.extend(now, "unknown")
        self._lifecycle = Lifecycle(now, self._track, memos.termination)
        self._reporting = Reporting(memos, shape_of)
        self._log, self._memories, self._sampler = LogFeed(self._lifecycle), Memories(), Sampler(now)
        # The server that the GPUs' high-water marks are of.
        self._charted = self._life.serving
        # The present phase, unless it serves.
        self._outside: tuple[Phase, Stage | None] | None = None

    @property
    def _life(self) -> Life:
        return self._lifecycle.life

    @property
    def settling(self) -> bool:
        """A report is about to be due."""
        return self._reporting.deaths.pending

    @property
    def failed(self) -> bool:
        """The server's latest life ended in a failure, which an earlier daemon may have reported."""
        return self._reporting.deaths.incident_of(self._life) is not None or self._life.may_have_failed_earlier

    def observe(self, observation: seen.Observation) -> None:
        lifecycle, time = self._lifecycle, observation.time
        if isinstance(observation, seen.GpuUse | seen.GpuSurvey | seen.Xid):
            self._memories.gpus.observe(observation)
            if isinstance(observation, seen.Xid):
                self._life.events.append(Event(f"The driver reported Xid {observation.code}", time))
            return
        match observation:
            case seen.LogChunk():
                line = self._log.read(observation)
                if line and self._life.serving.is_blind(time):
                    self._read_pool(self._life.serving.add_stats_line(time, line), "log")
            case seen.Scrape():
                self._read_scrape(observation)
            case seen.ScrapeFailed():
                lifecycle.on_failed_scrape(observation)
            case seen.ProcessSurvey():
                lifecycle.on_process(observation)
                self._memories.read_host(time, observation.host)
            case seen.ProcessExit():
                lifecycle.on_exit(observation)
            case seen.StopRequest():
                self._life.note_stop_request(time)
            case seen.PodSurvey():
                self._memories.host_limit = observation.memory_limit_bytes
                lifecycle.on_pod(observation)
        self._follow_lifecycle(time, reported_before=isinstance(observation, seen.LogChunk) and observation.seen)

    def advance(self, now: float, final: bool = False) -> Batch:
        """Return what is new or corrected. `final`: nothing more will be observed, so hold nothing back."""
        batch = Batch()
        self._log.advance(now, self.settling, final)
        self._follow_lifecycle(now)
        life = self._life
        if self._outside is None and life.serving.is_blind(now) and now - (life.served_at or 0) > BLIND_SECONDS:
            life.serving.pass_blindly(now)
        self._collect_incidents(now, final, batch)

        gpus = self._memories.gpus.all()
        for gpu in gpus:
            gpu.collect(now, self._phase_of_rise, batch)
        present = self._present(now)
        batch.peaks += self._memories.pool.collect(now, self._track, present.kv_pool_bytes)
        batch.peaks += self._memories.host.collect(now, self._track)
        batch.samples = self._sampler.collect(now, present, gpus, self._track, life.serving.intervals)
        if batch.samples and not life.ending:
            served_seconds = 0 if life.served_at is None else now - life.served_at
            states = [gpu.status(now).state for gpu in gpus]
            life.forecaster.add(now, served_seconds, states, self._memories.host_at(now), self._workload(now))
        batch.phases = self._track.take_changed()
        batch.memos = self._reporting.changed_memos(self._log.cursor, self._lifecycle.termination_key)
        return batch

    def stop_revising(self) -> None:
        """What was sent so far is never sent again, as when the records to come get other times."""
        self._track.cut()
        self._sampler.forget_recent()
        for gpu in self._memories.gpus.all():
            gpu.forget_rises()

    def snapshot(self, now: float) -> Snapshot:
        life, host = self._life, self._memories.host_at(now)
        launch, statuses = life.launch(), [gpu.status(now) for gpu in self._memories.gpus.all()]
        ledger = self._memories.ledger(life, launch, now)
        phase, stage = self._phase(now)
        latest = life.serving.intervals[-1] if life.serving.intervals and self._outside is None else None
        warnings = []
        if not life.ending:
            generating = phase in ("decode", "kv_growth") or bool(latest and latest.work.generated_tokens)
            warnings = life.forecaster.warnings(now, [status.state for status in statuses], host, generating)
        if self._outside is None:
            warnings += headroom_warnings(launch, ledger, self._shape_of(launch.model))
        return Snapshot(
            now,
            phase,
            stage,
            prefill_share=latest.prefill_share if latest and phase != "unknown" else None,
            launch=launch,
            ledger=ledger,
            gpus=statuses,
            workload=self._workload(now),
            kv_peak_usage=self._memories.pool.window.at(now),
            kv_exhausted=self._reporting.episodes.open is not None,
            host=host,
            host_peak_bytes=self._memories.host.window.bytes_at(now),
            restarts=self._lifecycle.restarts,
            warnings=warnings,
        )

    def _read_scrape(self, scrape: seen.Scrape) -> None:
        port_was_closed = self._life.refused_since is not None
        if not self._lifecycle.on_scrape(scrape):
            return
        self._follow_lifecycle(scrape.time)
        life = self._life
        just_loaded = port_was_closed and life.loading_at is not None and scrape.time - life.loading_at < BLIND_SECONDS
        self._read_pool(life.serving.add_scrape(scrape, life.pool(), just_loaded), "vllm_metrics")

    def _read_pool(self, interval: Interval, source: str) -> None:
        workload, work = self._life.serving.workload, interval.work
        self._memories.pool.add(interval.end, workload.kv_usage, work.pool_bound)
        self._reporting.episodes.add(interval.end, workload, work.pool_bound, work.preemptions, source)

    def _follow_lifecycle(self, now: float, reported_before: bool = False) -> None:
        """Close the lives that ended, and paint the phases that need no hindsight."""
        if self._outside is not None:
            self._track.extend(now, *self._outside)
        for life in self._lifecycle.take_ended():
            self._close(life, reported_before)
        life, phase = self._life, self._life.phase_outside_serving(now)
        if life.serving is not self._charted or (phase == "load" and self._outside == ("down", None)):
            self._charted = life.serving
            self._memories.begin_life()
        if phase is None:
            self._outside = None
            self._reporting.note_serving(life, now)
        else:
            self._outside = (phase, ((life.run and life.run.stage) or "init") if phase == "load" else None)
            self._track.extend(now, *self._outside)

    def _close(self, life: Life, reported_before: bool) -> None:
        if life.historical or life.ending is None:
            self._reporting.note_ending(life, Scene(), reported_before)
            return
        time = life.ending.time
        scene = self._scene(life, time)
        if self._outside is None:
            self._track.extend(time, scene.phase or "unknown")
        self._reporting.note_ending(life, scene, reported_before)
        self._memories.end_life(time)

    def _collect_incidents(self, now: float, final: bool, batch: Batch) -> None:
        reporting = self._reporting
        incidents = reporting.episode_incidents(now, self._life, lambda: self._scene(self._life, now), final)
        incidents += reporting.survived_incidents(now, self._life, lambda time: self._scene(self._life, time))
        for death in reporting.deaths.collect(now, self._log.revision, self._lifecycle.pod_watched, final):
            assert death.incident is not None
            incidents.append(death.incident)
            scraped_at = death.life.serving.scraped_at
            if death.incident.phase in ("prefill", "decode") and scraped_at and death.scene.phase != "unknown":
                # The fatal step reached no metric.
                self._track.paint(scraped_at, death.ending.time, death.incident.phase)
        batch.reports = [PostMortem(incident) for incident in incidents]

    def _scene(self, life: Life, time: float) -> Scene:
        # What was painted since the last scrape is the death itself, not the work in which it came.
        serving = life.serving
        worked_until = time if serving.scraped_at is None or serving.is_blind(time) else min(time, serving.scraped_at)
        return self._memories.scene(life, time, self._phase(worked_until)[0])

    def _phase(self, now: float) -> tuple[Phase, Stage | None]:
        span = self._track.at(now)
        if span is None or now - span.end > BLIND_SECONDS:
            return "unknown", None
        return span.phase, span.stage

    def _phase_of_rise(self, climb: Climb) -> tuple[Phase, Stage | None, Confidence]:
        life, span = self._life, self._track.at(climb.top_time)
        phase, stage = (span.phase, span.stage) if span else ("unknown", None)
        if phase == "down" or (phase == "load" and (life.served_at is None or climb.start < life.served_at)):
            return phase, stage, "high"
        if judged := serving_phase(climb.start, climb.top_time, life.serving.intervals):
            return judged[0], None, judged[1]
        incident = self._reporting.deaths.incident_of(life)
        if incident and life.ending and life.ending.time - climb.top_time < LONGEST_STEP_SECONDS:
            return incident.phase, None, "medium"
        return "decode" if phase == "kv_growth" else phase, stage, "low"

    def _workload(self, now: float) -> Workload:
        serving = self._life.serving
        fresh_for = BLIND_SECONDS if serving.scraped_at else 1.5 * STATS_LINE_SECONDS
        if self._outside is None and serving.intervals and now - serving.intervals[-1].end <= fresh_for:
            return serving.workload
        return Workload()

    def _present(self, now: float) -> Sample:
        workload, (host_bytes, host_limit) = self._workload(now), host_use(self._memories.host_at(now))
        ending = self._life.ending
        # The second in which it died is still the server's.
        memory = None if ending and int(now) - 1 > ending.time else self._life.memory()
        return Sample(
            now,
            "unknown",
            kv_usage=workload.kv_usage,
            running=workload.running,
            waiting=workload.waiting,
            host_bytes=host_bytes,
            host_limit_bytes=host_limit,
            weights_bytes=memory.weights_bytes if memory else None,
            kv_pool_bytes=memory.kv_pool_bytes if memory and memory.kv_tokens else None,
        )

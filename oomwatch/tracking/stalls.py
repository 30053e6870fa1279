"""Deciding whether a live server is stalled.

Only a step updates vLLM's gauges. So a frozen engine keeps its last counts of requests, and one that froze while idle
shows none. Each source has its own sign of work that stands still, and any of them is enough.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from oomwatch.engine import steps
from oomwatch.engine.replica import replica_of
from oomwatch.logs.waits import LATE_SECONDS
from oomwatch.records.incident import Event
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.observation import Observation, Scrape, ScrapeFailed
from oomwatch.records.probe import ProbeSteps
from oomwatch.records.run import StatsLine
from oomwatch.records.stall import Stall, StallSigns, WaitNotice
from oomwatch.records.units import format_duration
from oomwatch.tracking.logged_stall import SHORTEST_REPORTED_SECONDS, frozen_lines, standing_notice
from oomwatch.tracking.progress import Progress
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.serving import BLIND_SECONDS, STATS_LINE_SECONDS
from oomwatch.tracking.stall_signs import RecentSigns

STALL_SECONDS = 60
# One client may leave before its request has reached the engine.
LEAST_ABANDONED = 3
# A GPU that runs a kernel for this share of the time is at work, or waits for another inside NCCL.
BUSY_GPU = 0.5


@dataclass(frozen=True, slots=True)
class _Halt:
    """One sign of work that stands still."""

    since: float
    # None stands for every engine.
    engine: int | None = None
    running: int = 0
    waiting: int = 0
    # It may be no more than the gauges of requests that were aborted.
    doubtful: bool = False


class StallWatch:
    """It watches one server run, and hands each verdict to that run's `serving`."""

    def __init__(self, now: float) -> None:
        # It counts only the time in which the daemon ran. vLLM may have been suspended along with it.
        self._clock, self._ticked_at = 0.0, now
        self._progress, self._signs = Progress(), RecentSigns()
        self._silent_since: float | None = None
        # The log's latest stats line, and when each engine's frozen line was first seen.
        self._stats_line: StatsLine | None = None
        self._frozen: dict[int, tuple[StatsLine, float]] = {}

    def observe(self, observation: Observation) -> None:
        self._tick(observation.time)
        self._signs.observe(observation, self._clock)
        match observation:
            case Scrape():
                self._progress.add_scrape(observation, self._clock)
                self._silent_since = None
            case ScrapeFailed(timed_out=False):
                self._silent_since = None
            case ScrapeFailed() if self._silent_since is None:
                self._silent_since = self._clock
            case ProbeSteps():
                self._progress.restart(self._clock, observation.worker.engine)

    def advance(self, now: float, server_run: ServerRun, gpus: list[GpuState]) -> None:
        self._tick(now)
        serving = server_run.serving
        self._read_log(now, server_run)
        if self._is_paused(server_run):
            self._progress.restart(self._clock)
        if self._is_paused(server_run) or not serving.is_blind(now):
            self._frozen = {}
        # A server closes its port a while before it ends, and the incident still needs the stall.
        closing = serving.stall and server_run.scrape and server_run.refused_since is not None
        if closing or server_run.phase_outside_serving(now) in ("load", "down"):
            return
        earlier = serving.stall if serving.stalled else None
        serving.set_stall(*self._judge(now, server_run, gpus, was_stalled=serving.stalled), now)
        if earlier and not serving.stalled:
            server_run.events.append(Event(f"A stall of {format_duration(earlier.seconds)} ended", now))

    def _tick(self, now: float) -> None:
        if now > self._ticked_at:
            self._clock, self._ticked_at = self._clock + min(now - self._ticked_at, BLIND_SECONDS), now

    def _is_paused(self, server_run: ServerRun) -> bool:
        return self._progress.paused or bool(server_run.run and server_run.run.paused)

    def _read_log(self, now: float, server_run: ServerRun) -> None:
        run = server_run.run
        if run is None or not run.stats or run.stats[-1] is self._stats_line:
            return
        self._stats_line = latest = run.stats[-1]
        # The API server writes these lines, so it is only slow to answer.
        self._silent_since = None if self._silent_since is None else self._clock
        if server_run.serving.is_blind(now) and (latest.generated_tokens_per_second or latest.prompt_tokens_per_second):
            self._progress.restart(self._clock)
        began = {engine: since for engine, (_, since) in self._frozen.items()}
        self._frozen = {
            engine: (last, began.get(engine, self._clock - STATS_LINE_SECONDS))
            for engine, (_, last) in frozen_lines(run).items()
        }

    def _judge(
        self, now: float, server_run: ServerRun, gpus: list[GpuState], was_stalled: bool
    ) -> tuple[Stall | None, bool]:
        """Return the stall that an incident would tell of, and whether it has lasted long enough for the warning."""
        engines, notice = self._progress.engines, self._notice(now, server_run)
        halts = [*self._stopped_processes(), *self._unanswered_work(now, server_run, notice)]
        halts = [halt for halt in halts if self._clock - halt.since >= SHORTEST_REPORTED_SECONDS]
        if not halts or (engines and all(engine.metrics.asleep for engine in engines.values())):
            return None, False
        launch, began = server_run.launch(), min(halt.since for halt in halts)
        oom = None if server_run.probe.survived else server_run.probe.oom_behind(now)
        signs = replace(self._signs.since(began, self._clock, gpus), failed_rank=oom.worker.rank if oom else None)
        gpu_busy = any((gpu.utilization or 0) >= BUSY_GPU and not gpu.other_bytes for gpu in gpus)
        # Older releases' workers spin while they are idle, so a busy CPU confirms nothing.
        confirmed = gpu_busy or signs.uninterruptible or self._progress.abandoned >= LEAST_ABANDONED
        if all(halt.doubtful for halt in halts) and steps.gauges_may_outlive_aborts(launch) and not confirmed:
            return None, False
        seconds = self._clock - began
        patient = not was_stalled and self._may_only_be_slow(launch, signs, halts, gpu_busy, bool(gpus))
        if patient and seconds < steps.LONGEST_STEP_SECONDS:
            return None, False
        halted = {halt.engine for halt in halts}
        some = None not in halted and bool(engines.keys() - halted)
        stall = Stall(
            seconds,
            running=sum(halt.running for halt in halts),
            waiting=sum(halt.waiting for halt in halts),
            engines=sorted(engine for engine in halted if engine is not None) if some else [],
            abandoned=self._progress.abandoned,
            api_silent=self._silent_since is not None and self._silent_since - began <= BLIND_SECONDS,
            on_several_nodes=replica_of(launch) is not None,
            notice=notice,
            signs=signs,
        )
        return stall, seconds >= STALL_SECONDS

    def _stopped_processes(self) -> Iterator[_Halt]:
        """Such a server answers no request, whether or not one shows. Its first process may be only a script."""
        for member, since in self._signs.stopped_since.items():
            if member.role != "server" or self._silent_since is not None:
                yield _Halt(since, steps.engine_named_in(member.name))

    def _unanswered_work(self, now: float, server_run: ServerRun, notice: WaitNotice | None) -> Iterator[_Halt]:
        progress, serving = self._progress, server_run.serving
        if self._silent_since is not None and server_run.scrape:
            yield _Halt(self._silent_since)
        if self._is_paused(server_run) or server_run.served_at is None:
            return
        if notice and notice.time is not None:
            yield _Halt(self._clock - notice.seconds - (now - notice.time), notice.engine)
        # The last gauges still hold only if scrapes have timed out ever since.
        silent_from = now if self._silent_since is None else now - (self._clock - self._silent_since)
        if serving.is_blind(silent_from):
            for number, (line, since) in self._frozen.items():
                yield _Halt(since, number, line.workload.running or 0, line.workload.waiting or 0, doubtful=True)
            return
        for number, engine in progress.engines.items():
            running, waiting = engine.metrics.running or 0, engine.metrics.waiting or 0
            still_for = self._clock - engine.moved_at
            if not engine.has_work or still_for < SHORTEST_REPORTED_SECONDS:
                continue
            in_transfer = not running and (engine.may_await_transfer or steps.transfers_kv(server_run.launch()))
            if not in_transfer or still_for >= steps.LONGEST_STEP_SECONDS:
                yield _Halt(engine.moved_at, number, running, waiting, doubtful=not progress.gauges_are_current)
        # Nothing else shows that an engine runs again once its clients have left, so this sign lapses.
        goes_on = progress.abandoned_at - progress.abandoned_from >= SHORTEST_REPORTED_SECONDS
        if progress.abandoned >= LEAST_ABANDONED and goes_on and self._clock - progress.abandoned_at < STALL_SECONDS:
            yield _Halt(progress.abandoned_from)

    def _notice(self, now: float, server_run: ServerRun) -> WaitNotice | None:
        notice = server_run.run.wait_notice if server_run.run else None
        if notice is None or notice.time is None or now - notice.time > notice.every_seconds + LATE_SECONDS:
            return None
        engine = self._progress.engines.get(notice.engine)
        waited = min(notice.seconds + now - notice.time, self._clock)
        # The line counts time in which both vLLM and the daemon were suspended, and another process may write it.
        moved_since = engine is not None and self._clock - engine.moved_at < waited - STATS_LINE_SECONDS
        return None if moved_since or server_run.run is None else standing_notice(server_run.run)

    def _may_only_be_slow(
        self, launch: Launch, signs: StallSigns, halts: list[_Halt], gpu_busy: bool, gpus_seen: bool
    ) -> bool:
        """Whether the evidence also fits one long step, a kernel being compiled, or an API server under great load."""
        if signs.stopped or signs.xids or signs.failed_rank is not None:
            return False
        if signs.compiler or (self._silent_since is not None and any(each.role == "server" for each in signs.busy)):
            return True
        has_requests = self._progress.abandoned or any(halt.running or halt.waiting for halt in halts)
        # Without requests, a worker may also be writing a profile or loading weights.
        if signs.computing and not gpu_busy and self._silent_since is None and not has_requests:
            return True
        engines = [engine for halt in halts if (engine := self._progress.engines.get(halt.engine or 0))]
        is_first_request = any(engine.metrics.prompt_tokens == 0 for engine in engines)
        may_be_on_cpu = launch.platform is None and not gpus_seen and signs.computing
        if not (is_first_request or may_be_on_cpu or steps.may_show_no_step_for_minutes(launch)):
            return False
        if gpu_busy or signs.computing is not None:
            return gpu_busy or bool(signs.computing)
        # Nothing shows whether it computes. A step that follows a prompt's chunk, or idleness, computes a prompt.
        in_prefill = any(engine.generated is False or not engine.metrics.running for engine in engines)
        return self._silent_since is None and (in_prefill or not engines)

"""Driving the live analysis on a made-up clock, and keeping its records as the store would."""

import itertools
from dataclasses import replace

from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.observation import (
    EngineMetrics,
    GpuSurvey,
    GpuUse,
    LogChunk,
    Member,
    ProcessExit,
    ProcessSurvey,
    Scrape,
    ScrapeFailed,
)
from oomwatch.records.units import GIB
from oomwatch.tracking.analysis import LiveAnalysis
from oomwatch.tracking.reporting import SavedState

SERVER, ENGINE = Member(10, "vllm", "server"), Member(11, "VLLM::EngineCore", "engine")
POOL = {"block_size": "16", "num_gpu_blocks": "6250"}
POOL_TOKENS = 100_000
UNTOUCHED = EngineMetrics(
    running=0,
    waiting=0,
    kv_usage=0.0,
    prompt_tokens=0,
    generation_tokens=0,
    prefix_queries=0,
    prefix_hits=0,
    preemptions=0,
    finished_requests=0,
)


class Records:
    def __init__(self, now=0.0, memos=None, shape=None, starts=()):
        self.now, self.memos = now, dict(memos or {})
        self.analysis = LiveAnalysis(now, SavedState(**self.memos), lambda model: shape, starts)
        self._starts = {start.id: start for start in starts}
        self.reports, self.traces, self.stalled_at = [], [], None
        self._samples, self._phases, self._peaks, self._steps = {}, {}, {}, {}

    def observe(self, *observations):
        for observation in observations:
            self.advance_to(observation.time)
            self.analysis.observe(observation)
        self.now = max(self.now, observations[-1].time)
        self.keep(self.analysis.advance(self.now))
        return self

    def advance_to(self, time):
        while self.now + 0.25 <= time:
            self.now += 0.25
            self.keep(self.analysis.advance(self.now))
        return self

    def keep(self, batch):
        if self.stalled_at is None and self.analysis.stall_warning:
            self.stalled_at = self.now
        self._samples.update({sample.time: sample for sample in batch.samples})
        self._phases.update({span.start: span for span in batch.phases})
        self._peaks.update({(peak.time, peak.memory, peak.uuid): peak for peak in batch.peaks})
        self._steps.update({(int(step.time), step.phase): step for step in batch.steps})
        self._starts.update({start.id: start for start in batch.starts})
        self.traces += batch.traces
        self.reports += [(self.now, report.incident) for report in batch.reports]
        self.memos.update(batch.memos)

    @property
    def samples(self):
        return [self._samples[time] for time in sorted(self._samples)]

    @property
    def starts(self):
        return sorted(self._starts.values(), key=lambda start: start.number)

    @property
    def steps(self):
        return sorted(self._steps.values(), key=lambda step: step.time)

    @property
    def spans(self):
        spans = [self._phases[start] for start in sorted(self._phases)]
        assert all(one.end <= next_.start for one, next_ in itertools.pairwise(spans)), "spans overlap"
        return spans

    @property
    def incidents(self):
        return list({incident.id: incident for _, incident in self.reports}.values())

    @property
    def verdicts(self):
        return [(incident.cause, incident.phase) for incident in self.incidents]

    def peaks(self, memory="gpu"):
        return sorted((peak for peak in self._peaks.values() if peak.memory == memory), key=lambda peak: peak.time)

    def phase_at(self, time):
        return next(span.phase for span in self.spans if span.start <= time < span.end)

    def snapshot(self):
        return self.analysis.snapshot(self.now)


class Scripted(Records):
    """A simulated server, scripted second by second. Set an attribute to None to blind that source."""

    def __init__(self, now=0.0, memos=None, shape=None, starts=()):
        super().__init__(now, memos, starts=starts)
        self.time = now
        self.server, self.members, self.born, self.started = SERVER, [SERVER, ENGINE], now, now
        self.argv = ["vllm", "serve", "example/model"]
        self.metrics, self.healthy = None, True
        self.vllm_bytes, self.other_bytes, self.host = 0, 0, HostState(tree_bytes=GIB, total_bytes=64 * GIB)

    def serve(self, used=20 * GIB, **absent):
        """Load for three seconds, then idle for three."""
        self.second().use(used).second(2)
        self.metrics = replace(UNTOUCHED, **absent)
        return self.second(3)

    def second(self, count=1, tokens_held=None, **changes):
        """Let seconds pass. Gauges take the given values; counters grow by them each second."""
        for _ in range(count):
            self.time = int(self.time) + 1
            if self.metrics:
                self.metrics = self._changed(tokens_held, changes)
            self.observe(*self._polls(self.time))
        return self

    def use(self, vllm=None, other=None, after=0.3):
        self.vllm_bytes = self.vllm_bytes if vllm is None else vllm
        self.other_bytes = self.other_bytes if other is None else other
        self.time += after
        return self.observe(GpuUse(self.time, "GPU-0", self.vllm_bytes + self.other_bytes))

    def log(self, text, **kind):
        self.time += 0.01
        return self.observe(LogChunk(self.time, text.encode(), **kind))

    def exit(self, **how):
        self.time += 0.1
        self.observe(ProcessExit(self.time, self.server, **how))
        self.server, self.metrics, self.vllm_bytes = None, None, 0
        return self

    def restart(self, *flags):
        self.server, self.born, self.started = replace(SERVER, pid=100 + int(self.time)), self.time, self.time
        self.members, self.argv = [self.server], ["vllm", "serve", "example/model", *flags]
        return self

    def _changed(self, tokens_held, changes):
        gauges = ("running", "waiting", "kv_usage", "asleep")
        new = {name: value + (0 if name in gauges else getattr(self.metrics, name)) for name, value in changes.items()}
        if tokens_held is not None:
            new["kv_usage"] = tokens_held / POOL_TOKENS
        return replace(self.metrics, **new)

    def _polls(self, time):
        if self.vllm_bytes is not None:
            used = self.vllm_bytes + self.other_bytes
            yield GpuSurvey(time, [GpuState(0, "GPU-0", "A10", 24 * GIB, used, self.vllm_bytes, self.other_bytes, 0)])
        if self.server:
            yield ProcessSurvey(time, self.server.pid, time - self.born, self.argv, {}, self.members, self.host)
        else:
            yield ProcessSurvey(time, None)
        if self.metrics:
            yield Scrape(time, [self.metrics], cache_config=POOL, started=self.started, healthy=self.healthy)
        else:
            yield ScrapeFailed(time, refused=True)

"""Whatever simulated sources report, in whatever order, the analysis raises nothing and its records stay sound."""

import random
from dataclasses import replace

import pytest

from oomwatch.records import observation as seen
from oomwatch.records.codec import to_json
from oomwatch.records.launch import StartupMemory
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB
from tests.support import vllm_log
from tests.support.analysis import POOL, UNTOUCHED, Records
from tests.support.probed import MEMORY, WORKER, oom, reading, steps

PAUSES = [0, 0, 0.01, 0.3, 1, 1, 1, 2, 6, 12, 70]
COUNTERS = ["prompt_tokens", "generation_tokens", "prefix_queries", "prefix_hits", "preemptions", "finished_requests"]


class Chaos:
    def __init__(self, seed):
        self.pick, self._random = random.Random(seed).choice, random.Random(seed + 0.5)
        self._metrics = replace(UNTOUCHED, first_tokens=0, first_token_seconds=0)

    def observation(self, time):
        return self.pick(
            [self.scrape] * 5 + [self.log] * 3 + [self.gpu, self.gpu, self.process, self.other, self.probe, self.probe]
        )(time)

    def scrape(self, time):
        pick = self.pick
        names = self._random.sample([*COUNTERS, "first_tokens", "first_token_seconds"], pick([0, 1, 3, 6]))
        grown = {name: getattr(self._metrics, name) + pick([1, 30, 5000]) for name in names}
        gauges = {"running": pick([0, 1, 50]), "waiting": pick([0, 0, 9]), "kv_usage": pick([0, 0.5, 0.8, 1])}
        self._metrics = replace(self._metrics, **grown, **gauges, asleep=pick([False] * 9 + [True]))
        odd = [[], [UNTOUCHED], [seen.EngineMetrics()], [self._metrics, replace(self._metrics, engine="1")]]
        engines, started = pick([[self._metrics]] * 20 + odd), pick([1] * 20 + [2, None])
        return seen.Scrape(time, engines, cache_config=pick([POOL, {}]), started=started, healthy=pick(range(20)) > 0)

    def log(self, time):
        pick, clock = self.pick, f"10:{int(time) // 60 % 60:02}:{int(time) % 60:02}"
        ends = [vllm_log.prefill_oom(clock=clock), vllm_log.worker_died(clock), vllm_log.shutdown()]
        work = [vllm_log.stats(4, 6, 99.0), vllm_log.step(pick([0, 900]), pick([0, 4]), pick([0, 40, 9000]))]
        text = pick([vllm_log.start_up(clock=clock), vllm_log.ready(clock=clock), *ends, *work * 2])
        old = pick([0] * 8 + [1, 2])
        return seen.LogChunk(time, text.encode()[: pick([None] * 5 + [0, 200])], backlog=old > 0, seen=old > 1)

    def gpu(self, time):
        used, other = self.pick([0, GIB, 20 * GIB, 24 * GIB]), self.pick([None, 0, GIB])
        state = GpuState(0, "GPU-0", "A10", *self.pick([(24 * GIB, used, used, other)] * 5 + [(None, None)]))
        return self.pick([seen.GpuUse(time, "GPU-0", used), seen.GpuSurvey(time, self.pick([[state]] * 5 + [[]]))])

    def process(self, time):
        pick, pid = self.pick, self.pick([10] * 5 + [20, None])
        members = [seen.Member(pid or 10, "vllm", "server"), seen.Member(pick([11, 21]), "engine", "engine")]
        argv, host = pick([None, ["sh"], ["vllm", "serve", "m"]]), HostState(tree_bytes=pick([None, GIB, 9 * GIB]))
        survey = seen.ProcessSurvey(time, pid, pick([None, 1, 9000]), argv, {}, members, host)
        exit = seen.ProcessExit(time, pick(members), pick([None, 0, 1, -9, -15, -64]), pick(range(5)) == 0)
        return pick([survey, survey, exit])

    def probe(self, time):
        pick = self.pick
        worker = pick([WORKER] * 3 + [Worker(12, 1, 0, 1, "GPU-1"), Worker(21, engine=1)])
        seconds, mib = pick([0, 0.5, 0.5, 9, 200]), pick([0, 30, 4000])
        largest = [reading(time - seconds, mib, work, seconds=seconds) for work in pick([[], ["encoder", "decode"]])]
        report = steps(time, *largest, worker=worker, seconds=seconds, resident_bytes=pick([0, 20 * GIB]))
        return pick(
            [report] * 16 + [ProbeStart(time, worker, pick([MEMORY, StartupMemory()]))] * 5 + [oom(time, worker)]
        )

    def other(self, time):
        pick = self.pick
        ended = seen.Termination(pick("ab"), pick([None, 0, 137]), pick([None, "OOMKilled"]), pick([None, time - 5]))
        pod = seen.PodSurvey(time, running=pick([True, False]), restarts=pick([0, 1]), termination=pick([None, ended]))
        failed = [seen.ScrapeFailed(time, refused) for refused in (True, True, False)]
        return pick([pod, seen.StopRequest(time), seen.Xid(time, "GPU-0", 79), *failed])


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_raised_and_no_spans_overlap(seed):
    chaos, records = Chaos(seed), Records(1000)
    for _ in range(80):
        records.now += chaos.pick(PAUSES)
        # A source may hand in its reading late.
        records.analysis.observe(chaos.observation(records.now - chaos.pick([0, 0, 0, 0.9])))
        if chaos.pick([True, True, False]):
            records.keep(records.analysis.advance(records.now))
            to_json(records.snapshot())
    records.keep(records.analysis.advance(records.now, final=True))
    assert all(span.start <= span.end <= records.now for span in records.spans)
    assert all(0 <= (sample.prefill_share or 0) <= 1 for sample in records.samples)
    assert all((sample.prefill_seconds or 0) + (sample.decode_seconds or 0) <= 1.0001 for sample in records.samples)
    assert all((peak.rise_bytes or 0) >= 0 for memory in ("gpu", "kv", "host") for peak in records.peaks(memory))

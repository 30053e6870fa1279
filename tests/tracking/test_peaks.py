"""Rises of simulated GPUs, pools and hosts, and whom they are charged to."""

from dataclasses import replace

import pytest

from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.gpus import Gpu
from tests.support import vllm_log
from tests.support.analysis import Scripted

BASE = 20 * GIB


def decoding(server, requests=4, prompt=1000):
    tokens = requests * prompt
    server.second(
        running=requests, prefix_queries=tokens, prompt_tokens=tokens, generation_tokens=9, tokens_held=tokens
    )
    return server.second(2, generation_tokens=30 * requests)


def served_peaks(server):
    return [peak for peak in server.peaks() if peak.phase != "load"]


@pytest.mark.parametrize(("next_reading", "shown"), [(12.01, BASE), (14, None)])
def test_a_second_between_two_readings_has_a_sample_unless_the_first_went_stale(next_reading, shown):
    gpu = Gpu(GpuState(0), "GPU-0")
    gpu.read(10.99, BASE)
    gpu.read(next_reading, BASE + GIB)
    gpu.sample(10)
    sample = gpu.sample(11)
    assert (sample and sample.max_bytes) == shown


def test_a_spike_between_two_surveys_is_kept_everywhere():
    server = decoding(Scripted().serve()).use(BASE + GIB).use(BASE, after=0.04).second(3, generation_tokens=120)
    (peak,) = served_peaks(server)
    assert (peak.used_bytes, peak.rise_bytes, peak.phase, peak.owner) == (BASE + GIB, GIB, "decode", "vllm")
    ranges = {
        sample.time: (sample.gpus[0].min_bytes, sample.gpus[0].max_bytes) for sample in server.samples if sample.gpus
    }
    assert (ranges[8], ranges[9], ranges[10]) == ((BASE, BASE), (BASE, BASE + GIB), (BASE, BASE))
    assert [used for _, used in server.traces[-1].points] == [BASE + GIB, BASE]
    assert server.second(100).snapshot().gpus[0].peak_bytes == BASE + GIB
    later = server.second(30).snapshot().gpus[0]
    assert (later.peak_bytes, later.headroom_bytes) == (BASE, 3 * GIB)


@pytest.mark.parametrize(("rise", "peaks"), [(63 * MIB, 0), (64 * MIB, 1)])
def test_a_rise_counts_from_64_mib(rise, peaks):
    assert len(served_peaks(Scripted().serve().use(BASE + rise).second(2))) == peaks


def test_steps_close_together_are_one_rise_and_a_second_apart_two():
    server = Scripted().serve().use(BASE + 100 * MIB, after=0.1).use(BASE + 200 * MIB, after=0.1)
    server.second().use(BASE + 300 * MIB, after=0.2).second(2)
    assert [peak.rise_bytes for peak in served_peaks(server)] == [200 * MIB, 100 * MIB]


def test_a_rise_in_the_unseen_first_step_goes_to_prefill_in_hindsight():
    server = Scripted().serve().use(BASE + GIB).second(3)
    assert [(peak.phase, peak.confidence) for peak in served_peaks(server)] == [("idle", "low")]
    server.second(running=1, prefix_queries=9000, tokens_held=2000).second()
    assert [peak.phase for peak in served_peaks(server)] == ["prefill"]
    assert server.snapshot().gpus[0].rise_bytes == {"load": BASE, "prefill": GIB}


@pytest.mark.parametrize(
    ("new_requests", "prompt", "finished", "expected"),
    [(1, 9000, 1, ("prefill", "medium")), (6, 50, 0, ("decode", "medium")), (1, 900, 1, ("prefill", "low"))],
)
def test_on_a_busy_server_what_was_unusual_decides(new_requests, prompt, finished, expected):
    server, tokens = decoding(Scripted().serve()).use(BASE + GIB), new_requests * prompt
    running = 4 + new_requests - finished
    server.second(
        running=running,
        prefix_queries=tokens,
        prompt_tokens=tokens,
        generation_tokens=30 * running,
        finished_requests=finished,
    )
    (peak,) = served_peaks(server.second(generation_tokens=30 * running))
    assert (peak.phase, peak.confidence) == expected


def test_a_gpu_rise_is_never_the_pools_doing():
    server = decoding(Scripted().serve(), prompt=23000).use(BASE + GIB).second(3, generation_tokens=120)
    assert server.phase_at(9.3) == "kv_growth"
    assert [peak.phase for peak in served_peaks(server)] == ["decode"]


def test_a_neighbours_rise_is_not_vllms_growth():
    server = decoding(Scripted().serve()).use(other=2 * GIB).second(3, generation_tokens=120)
    server.use(other=3 * GIB).use(other=2 * GIB, after=0.04).second(3, generation_tokens=120)
    assert [peak.owner for peak in served_peaks(server)] == ["neighbour", "unknown"]
    server = decoding(Scripted().serve()).use(other=2 * GIB).second(30, generation_tokens=120)
    assert server.snapshot().gpus[0].rise_bytes == {"load": BASE}


def test_only_what_tops_the_high_water_mark_is_growth():
    server = decoding(Scripted().serve())
    for _ in range(3):
        server.use(BASE + GIB).use(BASE, after=0.1).second(10, generation_tokens=120)
    assert server.snapshot().gpus[0].rise_bytes == {"load": BASE, "decode": GIB}


def test_a_restart_begins_the_marks_anew():
    server = Scripted().serve().use(BASE + GIB).second(2).exit().second(2).restart().serve(10 * GIB)
    gpu = server.snapshot().gpus[0]
    assert (gpu.rise_bytes, gpu.headroom_bytes, server.snapshot().restarts) == ({"load": 10 * GIB}, 14 * GIB, 1)


def test_while_nvml_is_silent_there_is_a_gap_and_afterwards_no_peak():
    server = Scripted().serve()
    server.vllm_bytes = None
    gpu = server.second(10).snapshot().gpus[0]
    assert (gpu.state.used_bytes, gpu.headroom_bytes) == (None, None)
    server.vllm_bytes = BASE + GIB
    assert served_peaks(server.second(3)) == []
    assert [sample.time for sample in server.samples if sample.time > 5 and not sample.gpus] == list(range(9, 17))


def test_pool_and_host_peaks_take_the_timelines_phase():
    server = Scripted().log(vllm_log.start_up() + vllm_log.ready()).serve()
    decoding(server, prompt=10000).second(tokens_held=95000, generation_tokens=55000)
    server.second(running=0, tokens_held=0, finished_requests=4).second()
    server.host = replace(server.host, tree_bytes=2 * GIB)
    (pool,), (host,) = server.second(6).peaks("kv"), server.peaks("host")
    assert (pool.phase, pool.kv_usage, round(pool.used_bytes / GIB, 2)) == ("kv_growth", 0.95, 5.07)
    assert (host.phase, host.used_bytes, host.rise_bytes) == ("idle", 2 * GIB, GIB)


def test_a_load_that_went_unseen_is_not_charged_to_the_first_request():
    server = decoding(Scripted().serve())
    server.metrics = Scripted().serve().metrics
    decoding(server.second(2)).use(BASE + GIB).second(3, generation_tokens=120)
    assert server.snapshot().gpus[0].rise_bytes == {"decode": GIB}


def test_the_fatal_second_keeps_the_ledger_and_the_time_after_it_has_none():
    server = Scripted().log(vllm_log.start_up() + vllm_log.ready()).serve().log(vllm_log.prefill_oom()).exit().second(3)
    assert [sample.weights_bytes for sample in server.samples[-3:]] == [14.25 * GIB, None, None]
    assert server.snapshot().ledger.unknown["weights_bytes"] == "no server is running"


def test_waking_up_is_not_charged_to_the_next_request():
    server = Scripted().serve().second(asleep=True).use(GIB).second(5).use(20 * GIB).second(asleep=False)
    server.second(2, running=1, prefix_queries=8000, tokens_held=2000)
    assert [peak.phase for peak in server.peaks()] == ["load", "idle"]


def test_a_pool_that_a_prompt_filled_has_a_peak_when_it_becomes_the_constraint():
    server = Scripted().serve().second(running=1, prefix_queries=95000, kv_usage=0.95)
    server.second(prompt_tokens=95000, generation_tokens=1).second(3, generation_tokens=4).exit().second()
    assert [peak.phase for peak in server.peaks("kv")] == ["prefill", "kv_growth"]

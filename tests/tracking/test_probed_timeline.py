"""Samples, phases, steps and status from the probe's simulated reports."""

from dataclasses import replace

import pytest

from oomwatch.records.machine import GpuState
from oomwatch.records.observation import GpuSurvey
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB, MIB
from tests.support import vllm_log
from tests.support.analysis import Records, Scripted
from tests.support.probed import MEMORY, RESIDENT, WORKER, Probed, reading, steps

SECOND_RANK = Worker(12, rank=1, device=1, uuid="GPU-1")


def figures(server, second):
    sample = next(sample for sample in server.samples if sample.time == second)
    return sample.phase, sample.prefill_seconds, sample.decode_seconds, sample.prefill_share


def test_a_second_has_the_phase_that_took_more_of_it():
    server = Probed().serve()
    began = server.time
    server.work(5).work(5, prefill=0.9, decode=0.1).second(6, running=0)
    assert figures(server, began + 2) == ("decode", 0.2, 0.8, 0.25)
    assert figures(server, began + 7) == ("prefill", 0.9, 0.1, 0.25)
    assert figures(server, began + 10) == ("idle", 0, 0, None)
    assert [(span.phase, span.end - span.start) for span in server.spans[-3:-1]] == [("decode", 5), ("prefill", 5)]


def test_the_present_phase_does_not_flicker_to_the_metrics_account():
    server = Probed().serve().work(3)
    for _ in range(5):
        snapshot = server.work().snapshot()
        assert (snapshot.phase, snapshot.prefill_share) == ("decode", 0.25)


def test_without_the_probe_its_figures_are_missing():
    server = Scripted().serve().second(3, running=1, generation_tokens=50)
    assert {(sample.prefill_seconds, sample.decode_seconds) for sample in server.samples} == {(None, None)}
    assert server.snapshot().probe is None and not server.steps


def test_a_probe_that_turns_off_leaves_the_phases_to_the_metrics():
    server = Probed().serve().work(5)
    server.workers, off = {}, server.time
    server.work(30)
    assert {figures(server, second)[:3] for second in range(off + 1, off + 28)} == {("prefill", None, None)}
    assert server.phase_at(off + 9.5) == server.phase_at(off + 25) == "prefill"
    assert server.snapshot().gpus[0].resident_bytes is None


def test_a_full_pool_wins_over_the_steps():
    server = Probed().serve().second(kv_usage=0.97, running=16, generation_tokens=900).work(6)
    assert figures(server, server.time - 4)[:3] == ("kv_growth", 0.2, 0.8)


def test_ranks_count_once():
    server = Probed(WORKER, SECOND_RANK).serve().work(10, dropped=3)
    assert figures(server, server.time - 4) == ("decode", 0.2, 0.8, 0.25)
    probe = server.snapshot().probe
    assert (probe.steps, probe.dropped_steps) == (500, 3)
    assert (probe.prefill_seconds, probe.decode_seconds) == pytest.approx((2, 8))


def test_engines_share_the_second():
    other = Worker(12, engine=1, uuid="GPU-1")
    server = Probed(WORKER, other).serve().work(5)
    assert figures(server, server.time - 3)[1:3] == (0.2, 0.8) and server.snapshot().probe.steps == 500
    server.second().observe(steps(server.time, worker=other)).second(3)
    assert figures(server, server.time - 4)[1:3] == (0.1, 0.4)


def test_overlapping_steps_fill_no_more_than_the_second():
    server = Probed().serve().work(5, prefill=1, decode=3)
    assert figures(server, server.time - 3)[1:3] == (0.25, 0.75)


def job():
    """No metrics, log, process or NVML."""
    return Records(100).observe(ProbeStart(100, WORKER, MEMORY))


def test_a_job_gets_its_phases_from_the_probe_alone():
    records = job().observe(steps(104, prefill=1, decode=0), steps(105), steps(106)).advance_to(111)
    assert [records.phase_at(second + 0.5) for second in range(102, 108)] == [
        *("idle", "prefill", "decode", "decode", "idle", "idle")
    ]


def test_a_long_step_is_painted_when_it_ends():
    step = reading(101.5, 900, seconds=7)
    records = job().observe(ProbeStart(105, WORKER, MEMORY), steps(108.5, step, prefill=7, decode=0, seconds=7))
    records.advance_to(112)
    assert [figures(records, second)[:2] for second in range(100, 110)] == [
        *[("idle", 0), ("prefill", 0.5), *[("prefill", 1)] * 6, ("prefill", 0.5), ("idle", 0)]
    ]
    assert [(peak.time, peak.working_bytes) for peak in records.peaks()] == [(101.5, 900 * MIB)]


def test_a_server_loads_until_its_port_opens():
    server = Probed()
    server.warmed_up = True
    assert server.second(5).snapshot().phase == "load"


def test_the_timeline_keeps_each_seconds_largest_step_of_each_phase():
    small, large = reading(102.1, 100), reading(102.6, 300, "logprobs", "large")
    records = job().observe(steps(102.5, small, reading(102.2, 50, "decode")), steps(103.5, large, worker=SECOND_RANK))
    records.observe(steps(103.6, replace(small, time=102.9)))
    found = [(step.phase, step.working_bytes // MIB, step.rank, step.requests[0].id) for step in records.steps]
    assert found == [("decode", 50, 0, "request"), ("prefill", 300, 1, "large")]


def test_status_has_each_phases_working_memory_for_two_minutes():
    server = Probed().serve().work(1, 900, "logprobs", "large").work(5)
    (gpu,) = server.snapshot().gpus
    assert (gpu.working_bytes, gpu.resident_bytes) == ({"prefill": 900 * MIB, "decode": 10 * MIB}, RESIDENT)
    assert gpu.reserved_bytes == 19 * GIB
    snapshot = server.work(120).snapshot()
    assert snapshot.gpus[0].working_bytes["prefill"] == 20 * MIB
    assert {step.phase: step.requests[0].id for step in snapshot.probe.largest_steps}["prefill"] == "large"


@pytest.mark.parametrize(
    ("watched", "workers", "places"),
    [
        ({3: "GPU-0", 2: "GPU-1"}, [WORKER, SECOND_RANK], [3, 2]),
        ({}, [WORKER, SECOND_RANK], [0, 1]),
        ({}, [WORKER, Worker(12, engine=1, uuid="GPU-1")], [0, 1]),
        ({}, [Worker(11), Worker(12, engine=1)], [0, 1]),
        ({5: "GPU-of-the-slice"}, [WORKER], [5]),
    ],
)
def test_a_worker_is_placed_by_its_uuid(watched, workers, places):
    survey = GpuSurvey(100, [GpuState(index, uuid, "A10", 24 * GIB, 20 * GIB) for index, uuid in watched.items()])
    records = Records(100).observe(survey, *(ProbeStart(100, worker, MEMORY) for worker in workers))
    for number, worker in enumerate(workers):
        records.observe(steps(101 + number, reading(100.5 + number, 100 + number), worker=worker))
    assert [step.gpu for step in records.steps] == places
    working = {gpu.state.gpu: gpu.working_bytes["prefill"] // MIB for gpu in records.snapshot().gpus}
    assert working == {place: 100 + number for number, place in enumerate(places)}


def test_the_tightest_worker_gives_the_ledger_what_the_log_lacks():
    tighter = replace(MEMORY, weights_bytes=9 * GIB, non_torch_bytes=300 * MIB)
    ledger = job().observe(ProbeStart(100, SECOND_RANK, tighter)).snapshot().ledger
    assert (ledger.weights_bytes, ledger.non_torch_bytes, ledger.kv_pool_bytes) == (9 * GIB, 300 * MIB, 10 * GIB)


def test_the_logs_figures_win():
    logged = Scripted().log(vllm_log.start_up() + vllm_log.ready()).serve(used=23 * GIB).snapshot().ledger
    ledger = Probed().log(vllm_log.start_up() + vllm_log.ready()).serve(used=23 * GIB).snapshot().ledger
    assert ledger.weights_bytes == logged.weights_bytes != MEMORY.weights_bytes


def test_a_new_start_counts_from_nothing_though_an_old_worker_lives_on():
    server = Probed().serve().work(5, 900).exit(status=-9)
    server.restart().second(20)
    new = replace(WORKER, pid=77)
    server.workers[new] = replace(MEMORY, weights_bytes=7 * GIB)
    server.serve().observe(steps(server.time, reading(server.time - 0.5, 30), worker=new))
    snapshot = server.snapshot()
    assert (snapshot.probe.steps, snapshot.ledger.weights_bytes, snapshot.restarts) == (50, 7 * GIB, 1)


def test_a_new_container_may_use_the_same_pid():
    server = Probed().serve().work(5).exit(status=-9)
    server.warmed_up = False
    assert server.restart().second(20).serve().work(2).snapshot().probe.steps == 100

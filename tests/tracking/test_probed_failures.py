"""The probe's simulated OOMs, and the cases that they reach."""

import pytest

from oomwatch.records.observation import ProcessExit, StopRequest
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB, MIB
from oomwatch.tracking import state_at_failure
from tests.support import vllm_log
from tests.support.analysis import ENGINE, Records
from tests.support.probed import MEMORY, RESIDENT, WORKER, Probed, oom, reading, steps

SECOND_RANK = Worker(12, rank=1, device=1, uuid="GPU-1")


@pytest.fixture
def cases(monkeypatch):
    """Every case that was diagnosed."""
    found, diagnose = [], state_at_failure.diagnose
    monkeypatch.setattr(state_at_failure, "diagnose", lambda case: found.append(case) or diagnose(case))
    return found


def busy(*workers, log=True):
    server = Probed(*workers)
    if log:
        server.log(vllm_log.start_up()).second().log(vllm_log.ready())
    return server.serve().work(3, 300).work(2, resident_bytes=RESIDENT + 5 * MIB)


@pytest.mark.parametrize("lag", [-2, 0.1, 2])
def test_an_oom_reaches_the_case_before_or_after_the_logs_error(cases, lag):
    server = busy()
    failed = oom(server.time + 0.005)
    if lag < 0:
        server.observe(failed).second(-lag).log(vllm_log.prefill_oom())
    else:
        server.log(vllm_log.prefill_oom()).advance_to(server.time + lag).observe(failed)
    server.second(3).exit(status=0).second(5)
    findings = cases[-1].probe
    assert len(server.incidents) == 1 and findings.oom == failed
    assert findings.largest["prefill"].working_bytes == 300 * MIB
    assert "logprobs" not in findings.largest


def test_the_first_rank_to_fail_wins(cases):
    server = busy(WORKER, SECOND_RANK)
    first = oom(server.time + 0.1, SECOND_RANK)
    server.observe(oom(server.time + 0.2), first, oom(server.time + 0.3)).second().log(vllm_log.prefill_oom()).second(3)
    assert cases[-1].probe.oom == first


@pytest.mark.parametrize(("status", "hang"), [(0, 1), (-9, 1), (None, 300)])
def test_without_a_log_the_oom_is_the_failure(cases, status, hang):
    server = busy(log=False)
    failed = oom(server.time + 0.5, message="CUDA out of memory at https://me:secret@example.com")
    # A step that was queued behind it still runs.
    server.observe(failed, steps(failed.time + 0.2, seconds=0.1, resident_bytes=RESIDENT + GIB)).second(hang).exit(
        status=status
    ).second(5)
    (incident,), failure = server.incidents, cases[-1].failure
    assert (incident.fatal, incident.time, failure.kind) == (True, failed.time, "gpu_allocation")
    assert incident.cause != "killed" and "secret" not in failure.message
    assert (failure.allocation.requested_bytes, failure.allocation.free_bytes) == (4 * GIB + 1, GIB)
    assert server.phase_at(failed.time - 0.1) == "prefill"
    assert "fatal" in [step.requests[0].id for step in server.steps]


def test_a_log_that_shows_only_the_death_gets_its_cause_from_the_probe(cases):
    server = busy()
    server.observe(oom(server.time + 0.5)).second().log(vllm_log.worker_died("10:05:00")).second().exit(
        status=1
    ).second(5)
    assert (len(server.incidents), cases[-1].failure.kind) == (1, "gpu_allocation")


def test_stopping_a_server_that_hangs_after_an_oom_does_not_undo_it():
    server = busy(log=False)
    server.observe(oom(server.time + 0.5)).second(30).observe(StopRequest(server.time)).exit(status=-15).second(5)
    assert [incident.fatal for incident in server.incidents] == [True]


def test_a_survived_oom_is_not_fatal_and_explains_no_later_death(cases):
    server = busy(log=False)
    failed = oom(server.time + 0.1)
    server.observe(failed).work(4)
    assert [incident.fatal for incident in server.incidents] == [False] and cases[-1].probe.oom == failed
    server.exit(status=-9).second(5)
    assert [(incident.cause, incident.fatal) for incident in server.incidents[1:]] == [("killed", True)]
    assert cases[-1].probe.oom is None


@pytest.mark.parametrize(("status", "incidents"), [(0, 0), (1, 1)])
def test_a_job_that_exits_with_0_has_caught_its_oom(status, incidents):
    server = Probed()
    server.argv, server.warmed_up = ["python", "job.py"], True
    server.second(2).work(3).observe(oom(server.time + 0.1), ProcessExit(server.time + 0.2, ENGINE))
    server.second().exit(status=status).second(5)
    assert len(server.incidents) == incidents


def test_an_oom_that_the_log_called_fatal_and_the_server_outlived_is_one_incident():
    server = busy()
    server.observe(oom(server.time + 0.005)).log(vllm_log.prefill_oom()).work(20)
    assert [incident.fatal for incident in server.incidents] == [False]


def test_with_no_other_source_an_oom_and_then_silence_is_a_crash():
    records = Records(100).observe(ProbeStart(100, WORKER, MEMORY), oom(101)).advance_to(120)
    assert [(incident.fatal, incident.time) for incident in records.incidents] == [(True, 101)]
    assert records.snapshot().phase == "down"


def test_the_fatal_steps_peak_is_there_for_the_first_report():
    server = busy()
    server.observe(oom(server.time + 0.005)).log(vllm_log.prefill_oom()).advance_to(server.time + 1)
    assert server.incidents and server.peaks()[-1].working_bytes == 900 * MIB


def test_an_episode_has_the_findings_too(cases):
    server = busy().second(kv_usage=0.99, preemptions=3, waiting=9, generation_tokens=900)
    server.observe(steps(server.time, reading(server.time - 0.5, 10))).second(2)
    assert cases[-1].failure.kind == "kv_pressure" and cases[-1].probe.largest["prefill"].working_bytes == 300 * MIB


def test_a_probe_that_fell_silent_no_longer_counts(cases):
    server = busy()
    server.workers.clear()
    server.second(60).log(vllm_log.prefill_oom()).second(3).exit(status=0).second(5)
    assert cases[-1].probe is None
    assert any("--probe" in gap.remedy for gap in server.incidents[0].not_observed)

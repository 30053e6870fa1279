"""Which endings and episodes of a simulated server are incidents, each once."""

import gc
import hashlib
import json

import pytest

from oomwatch.records.observation import PodSurvey, ProcessExit, StopRequest, Termination
from oomwatch.records.units import GIB
from oomwatch.tracking import crash_reports
from oomwatch.tracking.explanation import explain_runs
from oomwatch.tracking.server_run import ServerRun
from tests.support import logs, vllm_log
from tests.support.analysis import ENGINE, Scripted

OOM = ("prefill_activations", "prefill")
EXHAUSTION = ("kv_exhaustion", "kv_growth")


def logging_server():
    return Scripted().log(vllm_log.start_up()).second().log(vllm_log.ready()).serve()


def busy(server):
    server.second(running=8, prefix_queries=800, prompt_tokens=800, generation_tokens=8, tokens_held=800)
    return server.second(2, generation_tokens=200)


def test_a_failure_is_one_incident_within_a_second_with_the_gpu_as_it_was():
    server = logging_server().use(23 * GIB).second().log(vllm_log.prefill_oom(), cursor="after")
    failed_at = server.time
    assert "log_cursor" not in server.advance_to(failed_at + 0.5).memos
    server.log(vllm_log.shutdown()).exit(status=0).second(20)
    assert server.verdicts == [OOM]
    (incident,) = server.incidents
    assert server.reports[0][0] - failed_at <= 1
    assert (incident.time, incident.gpus[0].used_bytes) == (failed_at, 23 * GIB)
    assert (server.snapshot().phase, server.memos["log_cursor"], server.analysis.failed) == ("down", "after", True)


def test_a_crash_loop_is_several_incidents_with_the_changed_flags_and_the_time_down():
    server = logging_server().log(vllm_log.prefill_oom()).exit().second(10)
    server.restart("--gpu-memory-utilization", "0.95").second()
    server.log(
        vllm_log.start_up(12, "10:06:00", "'gpu_memory_utilization': 0.95") + vllm_log.ready(12, "10:06:30")
    ).serve()
    assert not server.analysis.failed
    first, second = server.log(vllm_log.prefill_oom(12, "10:09:00")).exit().second(5).incidents
    assert first.fingerprint == second.fingerprint
    assert 10 <= first.impact.down_seconds <= 15
    assert second.impact.down_seconds is None
    assert [change.name for change in second.repeat.changed_flags] == ["--gpu-memory-utilization"]


@pytest.mark.parametrize("status", [None, 0, -15, 143])
def test_a_clean_stop_is_no_incident(status):
    server = busy(logging_server()).log(vllm_log.shutdown())
    server.observe(ProcessExit(server.time, ENGINE)).second(3).exit(status=status).second(20)
    assert (server.incidents, server.snapshot().phase) == ([], "down")


def test_a_requested_stop_is_no_incident_even_if_it_ends_in_a_kill():
    server = busy(logging_server())
    assert server.observe(StopRequest(server.time)).second(3).exit(status=-9).second(5).incidents == []


def test_a_death_without_a_word_is_killed_in_the_phase_that_was_running():
    assert busy(logging_server()).exit().second(5).verdicts == [("killed", "decode")]


def test_a_death_during_load_is_killed_in_its_stage():
    (incident,) = Scripted().second().log(vllm_log.start_up()).second(2).exit().second(5).incidents
    assert (incident.cause, incident.phase, incident.stage) == ("killed", "load", "weights")


def test_the_cgroups_count_proves_host_memory():
    assert busy(logging_server()).exit(oom_killed=True).second(5).verdicts == [("host_memory", "decode")]


def test_without_a_log_only_lost_requests_tell_a_death_from_a_stop():
    assert Scripted().serve().exit().second(5).incidents == []
    (incident,) = busy(Scripted().serve()).exit().second(5).incidents
    assert (incident.cause, incident.confidence) == ("killed", "low")


def test_an_application_that_drops_its_engine_and_ends_is_no_incident():
    server = Scripted().second().log(vllm_log.start_up() + vllm_log.ready()).second(3)
    assert server.observe(ProcessExit(server.time, ENGINE)).second(20).exit(status=0).second(5).incidents == []


def test_a_log_that_trails_the_exit_corrects_the_same_incident():
    server = busy(logging_server()).exit().second(3).log(vllm_log.prefill_oom()).second(5)
    assert [incident.cause for _, incident in server.reports] == ["killed", "prefill_activations"]
    assert server.verdicts == [OOM]


def test_a_server_that_answers_with_a_dead_engine_is_down():
    server = busy(logging_server())
    server.healthy = False
    assert (server.second(30).verdicts, server.snapshot().phase) == ([("killed", "decode")], "down")


def test_a_server_that_loses_a_spare_engine_and_goes_on_is_not_dead():
    server = busy(logging_server())
    server.observe(ProcessExit(server.time, ENGINE)).second(20, generation_tokens=200)
    assert (server.incidents, server.snapshot().phase) == ([], "decode")


def test_counters_that_reset_are_a_new_life_and_no_preemption():
    server = busy(Scripted().serve(preemptions=0)).second(running=0, finished_requests=8)
    server.metrics = Scripted().serve().metrics
    assert (server.second(3).snapshot().restarts, server.snapshot().phase, server.incidents) == (1, "idle", [])


def test_the_backlog_gives_the_ledger_and_its_last_failure_but_never_ends_the_present_server():
    old = [vllm_log.start_up(pid, f"0{pid}:00:00") + vllm_log.prefill_oom(pid, f"0{pid}:05:00") for pid in (1, 2, 3)]
    server = Scripted().log("".join(old) + vllm_log.start_up() + vllm_log.ready(), backlog=True).serve()
    (incident,) = server.incidents
    assert (incident.time, incident.stamp) == (None, "03-04 03:05:00")
    assert (server.snapshot().phase, server.snapshot().ledger.weights_bytes) == ("idle", 14.25 * GIB)


def test_after_a_restart_only_unseen_failures_are_reported():
    seen, unseen = (
        vllm_log.start_up(pid, f"0{pid}:00:00") + vllm_log.prefill_oom(pid, f"0{pid}:05:00") for pid in (1, 2)
    )
    server = Scripted(memos={"log_cursor": "x"}).log(seen, backlog=True, seen=True).log(unseen, backlog=True).second(5)
    assert [incident.stamp for incident in server.incidents] == ["03-04 02:05:00"]


def test_kubernetes_gets_time_to_say_why():
    server = busy(logging_server())
    server.observe(PodSurvey(server.time, running=True)).exit().second(4)
    termination = Termination("a", 137, "OOMKilled")
    server.observe(PodSurvey(server.time, termination=termination)).second(3)
    assert [incident.cause for _, incident in server.reports] == ["host_memory"]
    later = Scripted(memos=server.memos).observe(PodSurvey(0, running=True, restarts=1, termination=termination))
    assert later.serve().incidents == []


def test_an_episode_opens_after_ten_seconds_of_queueing_and_closes_after_sixty_without():
    server = busy(logging_server()).second(10, kv_usage=0.95, waiting=3, generation_tokens=200)
    assert server.incidents == []
    server.second(2, waiting=7, generation_tokens=200).second(58, kv_usage=0.5, waiting=0, generation_tokens=200)
    assert (server.incidents[0].end, server.snapshot().kv_exhausted) == (None, True)
    server.second(preemptions=2, generation_tokens=200)
    last_pressure = server.time
    (incident,) = server.second(61, generation_tokens=200).incidents
    assert (incident.cause, incident.fatal, incident.end) == ("kv_exhaustion", False, last_pressure)
    assert (incident.impact.waiting, incident.impact.preemptions) == (7, 2)
    assert server.second(2, preemptions=1).verdicts == [EXHAUSTION, EXHAUSTION]


def test_a_full_pool_with_nobody_waiting_is_no_incident():
    assert busy(logging_server()).second(100, kv_usage=0.99, generation_tokens=200).incidents == []


def test_preemptions_from_before_the_watch_are_no_incident():
    server = Scripted()
    server.metrics = Scripted().serve(preemptions=40).metrics
    assert server.second(5).incidents == []


@pytest.mark.parametrize("pause", [5, 500])
def test_an_episode_that_outlives_the_daemon_stays_one_incident(pause):
    before = busy(logging_server()).second(3, kv_usage=0.99, waiting=3, preemptions=1, generation_tokens=200)
    after = Scripted(before.time + pause, before.memos)
    after.metrics = before.metrics
    after.second(70, kv_usage=0.2, waiting=0, generation_tokens=200)
    assert [incident.id for incident in after.incidents] == [before.incidents[0].id]
    assert after.incidents[0].end is not None
    assert after.memos["kv_episode"] is None


def test_an_episode_that_an_earlier_release_saved_is_closed_under_its_id():
    worst = {"running": 8, "waiting": 3, "kv_usage": 0.99, "preemptions": 1}
    failure = {"kind": "kv_pressure", "message": "", "key": "kv pressure 5.000", "fatal": False, "time": 5.0}
    saved = {"start": 5.0, "last_pressure": 9.0, "source": "vllm_metrics", "worst": worst, "closed": False}
    saved |= {"case": {"failure": failure | {"workload": worst}}, "events": [], "reported_at": 9.0}
    (incident,) = Scripted(20.0, {"kv_episode": json.dumps(saved)}).second(60).incidents
    assert incident.id == hashlib.sha256(b"kv pressure 5.000").hexdigest()[:12]
    assert (incident.time, incident.end, incident.impact.waiting) == (5, 9, 3)


def test_a_scraped_episode_has_counts_that_occurred_together():
    server = busy(logging_server())
    for running, waiting in [(120, 4), (40, 70), (31, 60)]:
        server.second(6, running=running, waiting=waiting, kv_usage=0.99, generation_tokens=200)
    case = json.loads(server.second(20, waiting=0).memos["kv_episode"])["case"]
    assert (server.incidents[0].impact.running, server.incidents[0].impact.waiting) == (40, 70)
    assert (case["failure"]["figures"]["fewest_running"], case["usable_gpus"]) == (31, 1)


def test_an_old_life_is_let_go_once_its_report_has_the_time_down():
    server = logging_server().log(vllm_log.prefill_oom()).exit().second(700)
    server.restart().serve().second(10).exit(status=0).second().restart().serve().second(610)
    gc.collect()
    assert server.incidents[0].impact.down_seconds > 700
    starts = [
        life.began
        for life in gc.get_objects()
        if isinstance(life, ServerRun) and life.serving._track is server.analysis._track
    ]
    assert min(starts) > 700


def test_a_scraped_queue_behind_max_num_seqs_is_no_incident():
    server = Scripted().restart("--max-num-seqs", "32").serve()
    assert server.second(30, running=32, waiting=8, kv_usage=0.93, generation_tokens=200).incidents == []
    assert server.second(15, running=25, generation_tokens=200).verdicts == [EXHAUSTION]


@pytest.mark.parametrize("error", [vllm_log.prefill_oom(), vllm_log.worker_died()], ids=["memory", "death"])
def test_an_incident_that_the_server_outlives_is_revised(error):
    server = busy(logging_server()).log(error).second(15, generation_tokens=200)
    assert [incident.fatal for _, incident in server.reports] == [True, False]
    assert (len(server.incidents), server.analysis.failed, server.snapshot().phase) == (1, False, "decode")
    server.log(vllm_log.prefill_oom(clock="10:09:00")).exit().second(5)
    assert [incident.fatal for incident in server.incidents] == [False, True]


def test_the_log_alone_can_show_that_the_server_outlived_an_incident():
    server = Scripted().second().log(vllm_log.start_up() + vllm_log.ready()).log(vllm_log.prefill_oom()).second(5)
    server.log(vllm_log.stats(4, 0, 20, clock="10:06:00")).second(5)
    assert [incident.fatal for _, incident in server.reports] == [True, False]
    assert (len(server.incidents), server.analysis.failed) == (1, False)


@pytest.mark.parametrize("error", [vllm_log.prefill_oom(), logs.torch_oom() + "\n"], ids=["announced", "bare"])
@pytest.mark.parametrize("status", [0, 1])
def test_answers_in_the_second_of_a_crash_do_not_revise_it(error, status):
    server = logging_server().log(error + logs.ACCESS * 20).second(2).exit(status=status).second(15)
    assert ([incident.fatal for incident in server.incidents], server.analysis.failed) == ([True], True)
    assert server.incidents[0].cause != "killed"


def test_a_death_soon_after_a_revision_makes_the_incident_fatal_again():
    server = Scripted().second().log(logs.serving()).second().log(logs.torch_oom() + "\n").second(8)
    server.log(logs.ACCESS * 20).second(5).log(logs.logged(logs.ENGINE_DEAD, 100, logs.API, "ERROR")).second(5)
    assert [incident.fatal for _, incident in server.reports] == [True, False, True]
    assert len(server.incidents) == 1


@pytest.mark.parametrize(("wait", "shown"), [(1, False), (120, True)])
def test_the_first_try_of_a_fatal_allocation_is_not_called_handled(wait, shown):
    warning = "[W304 10:01:39.1 CUDACachingAllocator.cpp:3933] memory allocation failed with OOM on device 0\n"
    server = logging_server().log(warning).second(wait).log(vllm_log.prefill_oom()).exit().second(5)
    assert any("handled" in event.text for event in server.incidents[0].events) == shown
    runs, _ = logs.read(logs.serving() + warning + logs.ACCESS * 5 * wait + logs.crash())
    [report] = explain_runs(runs, lambda model: None).reports
    assert any("handled" in event.text for event in report.incident.events) == shown


def test_a_failed_start_stays_fatal_while_another_server_answers():
    server = busy(logging_server()).log(logs.start(600)).second(3, generation_tokens=200).log(logs.refusal(626))
    assert [incident.fatal for incident in server.second(30, generation_tokens=200).incidents] == [True]


@pytest.mark.parametrize(("status", "fatal"), [(0, []), (1, [True]), (None, [True])])
def test_an_error_that_a_script_catches_is_an_incident_only_if_the_script_fails(status, fatal):
    server = Scripted()
    server.argv = ["python", "batch.py"]
    server.second().log(logs.sized() + "Processed prompts: 100%|#| 8/8\n")
    server.log(logs.traceback("batch.py:score", logs.torch_oom()) + "\n").second(5).exit(status=status).second(5)
    assert [incident.fatal for incident in server.incidents] == fatal


@pytest.mark.parametrize(
    ("memos", "failed", "reported"), [({"log_cursor": "x"}, 30, 30), ({"log_cursor": "x"}, 45, 40), ({}, 30, 1)]
)
def test_failures_in_the_backlog_are_reported_or_said_to_be_left_out(memos, failed, reported, monkeypatch):
    monkeypatch.setattr(crash_reports, "MOST_WAITING", 40)
    log = "".join(logs.start(100 * n) + logs.refusal(100 * n + 26) for n in range(failed))
    incidents = Scripted(memos=memos).log(log, backlog=True).second(3).incidents
    left_out = [gap.what for each in incidents for gap in each.not_observed if "earlier" in gap.what]
    assert len(incidents) == reported
    assert left_out == [f"{failed - reported} earlier failures in the log"] * (failed > reported)


@pytest.mark.parametrize("size", [1, 1000], ids=["line by line", "at once"])
@pytest.mark.parametrize("served", [False, True])
def test_an_old_failures_time_down_ends_where_the_backlog_shows_a_start_that_served(size, served):
    """Otherwise the next start that is watched would end it, hours later."""
    log = vllm_log.start_up() + vllm_log.ready() + vllm_log.prefill_oom() + vllm_log.start_up(12, "10:06:00")
    if served:
        log += vllm_log.ready(12, "10:07:00") + vllm_log.shutdown()
        log += vllm_log.start_up(13, "15:00:00") + vllm_log.ready(13, "15:01:00")
    server, lines = Scripted(), log.splitlines(keepends=True)
    for first in range(0, len(lines), size):
        server.log("".join(lines[first : first + size]), backlog=True)
    (incident,) = server.second(5).incidents
    assert incident.impact.down_seconds == (120 if served else None)


def test_a_backlog_that_takes_a_while_still_gives_only_its_last_failure():
    server = Scripted()
    for pid in (1, 2, 3):
        server.log(vllm_log.start_up(pid, f"0{pid}:00:00") + vllm_log.prefill_oom(pid, f"0{pid}:05:00"), backlog=True)
        for _ in range(4):
            server.second().log("a line of no interest\n", backlog=True)
    assert [incident.stamp for incident in server.second(3).incidents] == ["03-04 03:05:00"]

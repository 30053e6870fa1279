"""One death or one restart of a simulated server, as sources that are late, missing or restarted report it."""

import itertools
from dataclasses import replace

import pytest

from oomwatch.records.observation import Member, ProcessExit, Scrape, ScrapeFailed, StopRequest
from tests.support import vllm_log
from tests.support.analysis import ENGINE, POOL, UNTOUCHED, Scripted
from tests.tracking.test_incidents import OOM, busy, logging_server

UVICORN_READY = "INFO:     Application startup complete.\n"
UNSTAMPED_OOM = "".join(line.partition("] ")[2] for line in vllm_log.prefill_oom().splitlines(keepends=True))


def application():
    server = Scripted()
    server.argv = ["python", "batch.py"]
    return server.second().log(vllm_log.start_up() + vllm_log.ready().rpartition("(EngineCore")[0]).second(3)


DEATH_SIGNS = {
    "log": lambda server: server.log(vllm_log.prefill_oom()),
    "engine": lambda server: server.observe(ProcessExit(server.time, ENGINE, 1)),
    "health": lambda server: setattr(server, "healthy", False),
    "exit": lambda server: server.exit(status=0),
}


@pytest.mark.parametrize("order", list(itertools.permutations(DEATH_SIGNS)), ids="-".join)
def test_one_death_is_one_incident_in_any_order_and_the_next_server_is_followed(order):
    server = busy(logging_server())
    for sign in order:
        DEATH_SIGNS[sign](server)
        server.second()
    server.healthy = True
    server.restart().second(2).log(vllm_log.start_up(12, "10:06:00") + vllm_log.ready(12, "10:06:30")).serve()
    snapshot = server.snapshot()
    assert (server.verdicts, snapshot.phase, snapshot.restarts) == ([OOM], "idle", 1)
    assert snapshot.ledger.weights_bytes


def test_a_worker_first_seen_just_after_it_failed_is_no_new_start():
    server = Scripted().second().log(vllm_log.start_up() + vllm_log.prefill_oom())
    server.members = [*server.members, Member(12, "VLLM::Worker", "worker")]
    assert len(server.second(2).exit(status=1).second(5).incidents) == 1


def test_a_late_answer_of_the_old_server_is_not_the_new_one():
    server = busy(logging_server())
    old = Scrape(server.time + 0.05, [server.metrics], started=server.started)
    server.log(vllm_log.shutdown()).exit(status=0).restart().second().observe(old)
    server.log(vllm_log.start_up(12, "10:06:00") + vllm_log.ready(12, "10:06:30")).serve()
    assert (server.incidents, server.snapshot().restarts) == ([], 1)


@pytest.mark.parametrize("backlog", [False, True])
def test_without_info_lines_a_failure_after_a_restart_is_found(backlog):
    if backlog:
        server = Scripted().log(UVICORN_READY + vllm_log.shutdown(), backlog=True)
    else:
        server = Scripted().log(UVICORN_READY).serve().log(vllm_log.shutdown()).exit(status=0).restart()
    server.serve().log(UVICORN_READY).second(2).log(vllm_log.prefill_oom()).second(2)
    assert (server.verdicts, server.incidents[0].time is not None, server.snapshot().phase) == ([OOM], True, "down")


def test_failures_without_a_clock_differ_from_one_daemon_to_the_next():
    first, second = (Scripted(now).second().log(UNSTAMPED_OOM).second(2).incidents[0] for now in (0, 500))
    assert (first.id != second.id, first.fingerprint) == (True, second.fingerprint)


@pytest.mark.parametrize("ending", ["health", "exit"])
def test_a_daemon_restarted_beside_a_failed_server_reports_it_no_second_time(ending):
    server = Scripted(memos={"log_cursor": "x"})
    server.metrics = replace(UNTOUCHED, running=8)
    server.log(vllm_log.start_up() + vllm_log.ready() + vllm_log.prefill_oom(), backlog=True, seen=True).second(7)
    DEATH_SIGNS[ending](server)
    assert (server.second(10).incidents, server.analysis.failed) == ([], True)


def test_a_backlog_cut_in_the_load_makes_no_old_preemptions_new():
    server = Scripted().log(vllm_log.start_up(), backlog=True)
    server.metrics = replace(UNTOUCHED, preemptions=40)
    assert server.second(3).incidents == []


def test_a_second_server_that_writes_to_the_log_does_not_kill_the_first():
    server = busy(logging_server()).log(vllm_log.start_up(12, "10:06:00"))
    assert server.second(10, generation_tokens=200).incidents == []


def test_a_server_that_survives_a_logged_failure_keeps_its_ledger_and_its_next_failure_is_found():
    server = busy(logging_server()).log(vllm_log.prefill_oom()).second(20, generation_tokens=200)
    server.log(vllm_log.stats(4, 0, 50.0, clock="10:06:00")).second(2, generation_tokens=200)
    assert (server.snapshot().restarts, server.snapshot().ledger.weights_bytes is not None) == (0, True)
    assert server.log(vllm_log.prefill_oom(clock="10:09:00")).second(2).verdicts == [OOM, OOM]


@pytest.mark.parametrize("signal_first", [True, False])
def test_a_worker_that_a_signal_to_the_group_ends_first_is_no_failure(signal_first):
    server = busy(logging_server())
    if signal_first:
        server.observe(StopRequest(server.time))
    server.log(vllm_log.worker_died()).observe(StopRequest(server.time + 0.05))
    assert server.second().observe(StopRequest(server.time)).exit(status=0).second(5).incidents == []


def test_a_signal_that_was_ignored_long_ago_explains_no_death():
    server = logging_server()
    server.observe(StopRequest(server.time))
    server.time = server.now = 1000
    assert busy(server.second()).exit(status=-9).second(5).verdicts == [("killed", "decode")]


@pytest.mark.parametrize("make", [application, lambda: Scripted().serve()])
def test_an_engine_that_its_own_server_kills_on_the_way_out_is_no_incident(make):
    server = make()
    assert server.observe(ProcessExit(server.time, ENGINE, -9)).second(3).exit(status=0).second(5).incidents == []


@pytest.mark.parametrize("status", [None, 3])
def test_an_application_may_end_as_it_likes(status):
    assert application().exit(status=status).second(5).incidents == []


def test_an_application_that_never_says_so_does_not_load_for_ever():
    server = application()
    assert server.snapshot().phase == "load"
    server.time = server.now = 400
    assert server.second().snapshot().phase == "unknown"


def test_arguments_that_vllm_refuses_are_no_death():
    server = Scripted()
    server.members = [server.server]
    assert server.second(3).exit(status=2).second(5).incidents == []


def test_an_error_that_only_the_exit_shows_to_be_fatal_is_the_verdict():
    error = vllm_log.lines("ValueError: no such checkpoint", level="ERROR")
    server = Scripted().second().log(vllm_log.start_up() + error).second().exit(status=1).second(5)
    assert [incident.cause for _, incident in server.reports] == ["not_memory"]


def test_the_error_of_a_command_that_is_not_vllm_is_no_incident():
    server = Scripted()
    server.argv, server.members = ["python", "other.py"], [server.server]
    server.second().log('Traceback (most recent call last):\n  File "other.py", line 1, in <module>\nValueError: no\n')
    assert server.exit(status=1).second(5).incidents == []


def test_an_allocation_that_fails_one_request_is_one_incident_that_is_not_fatal():
    error = vllm_log.prefill_oom().splitlines()[-1].partition("] ")[2]
    trace = f'Traceback (most recent call last):\n  File "/app/vllm/entrypoints/chat_utils.py", line 1, in f\n{error}'
    server = busy(logging_server()).log(vllm_log.lines(trace, level="ERROR", place="serving_chat.py:1"))
    server.second(10, generation_tokens=200)
    assert ([incident.fatal for _, incident in server.reports], server.snapshot().phase) == ([False], "decode")


def test_a_server_without_metrics_stops_loading_and_its_death_is_seen():
    server = Scripted().second(2).observe(*(ScrapeFailed(time, refused=False) for time in (3, 4)))
    assert server.snapshot().phase == "unknown"
    assert logging_server_without_metrics().exit().second(5).verdicts == [("killed", "unknown")]


def logging_server_without_metrics():
    return Scripted().second().log(vllm_log.start_up() + vllm_log.ready()).second(10)


def test_with_no_process_in_view_a_stop_during_load_is_down():
    server = Scripted()
    server.server = None
    server.log(vllm_log.start_up()).second(2).log("KeyboardInterrupt: terminated\n").second(3)
    assert (server.incidents, server.snapshot().phase) == ([], "down")


def test_with_no_process_in_view_a_death_keeps_its_phase():
    server = Scripted()
    server.server = None
    busy(server.log(vllm_log.start_up() + vllm_log.ready()).serve()).metrics = None
    assert server.second(15).verdicts == [("killed", "decode")]


def test_a_scrape_without_the_start_time_is_no_restart():
    server = busy(logging_server())
    server.observe(Scrape(server.time + 0.5, [server.metrics], cache_config=POOL))
    assert (server.second(5).incidents, server.snapshot().restarts) == ([], 0)

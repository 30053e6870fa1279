"""Stalls of a made-up server. Its metrics move as those of vLLM 0.35 were seen to."""

from dataclasses import replace

import pytest

from oomwatch.logs.parser import LogParser
from oomwatch.records.launch import StartupMemory
from oomwatch.records.observation import (
    ApiCalls,
    GpuSurvey,
    Member,
    PodSurvey,
    ProcessState,
    ProcessSurvey,
    Scrape,
    ScrapeFailed,
    Termination,
    Xid,
)
from oomwatch.records.probe import ProbeStart, ProbeSteps, Worker
from oomwatch.records.units import GIB
from oomwatch.report.status import status_text
from oomwatch.tracking.explanation import explain_runs
from tests.support import node_logs, vllm_log
from tests.support.analysis import ENGINE, SERVER, UNTOUCHED, Scripted

WORKERS = [Member(12, "VLLM::Worker_TP0", "worker"), Member(13, "VLLM::Worker_TP1", "worker")]
NOTICE = "No available shared memory broadcast block found in 60 seconds. This typically happens when some processes"
TIME_OUT = (
    "EngineCore encountered a fatal error.\nTraceback (most recent call last):\n"
    '  File "/app/vllm/v1/executor/multiproc_executor.py", line 1, in get_response\n'
    "TimeoutError: RPC call to execute_model timed out."
)


class Server(Scripted):
    """Set `blocked` and `busy` by PID. `others` are more engines, and `heard` the workers whose probe reports."""

    def __init__(self, *flags, version="0.35.0", visible=True):
        super().__init__()
        self.argv += flags
        self.members, self.version, self.visible = [SERVER, ENGINE, *WORKERS], version, visible
        self.blocked, self.busy, self.utilization, self.others, self.heard = {}, set(), 0.0, [], []
        self.calls, self.times_out, self.scraped = ApiCalls(), False, True
        self.unreachable, self._cpu = False, {}

    def decoding(self, usage=0.3):
        self.serve().second(running=3, waiting=2, kv_usage=usage, prompt_tokens=90, prefix_queries=90)
        return self.second(10, generation_tokens=150)

    def finish(self):
        return self.second(running=0, waiting=0, kv_usage=0, generation_tokens=3, finished_requests=5)

    def call(self, **more):
        self.calls = replace(self.calls, **{name: getattr(self.calls, name) + count for name, count in more.items()})
        return self

    def advance_to(self, time):
        """The daemon also advances only once a second."""
        return self

    @property
    def warning(self):
        first = next(iter(self.snapshot().warnings), None)
        return f"{first.summary} {first.advice}" if first and first.kind == "stalled" else None

    def _polls(self, time):
        for each in super()._polls(time):
            if isinstance(each, GpuSurvey):
                each.gpus[0].utilization = self.utilization
                yield from [each] * self.visible
            elif isinstance(each, ProcessSurvey):
                self._cpu = {m.pid: self._cpu.get(m.pid, 0) + (m.pid in self.busy) for m in each.members}
                states = [ProcessState(pid, cpu, self.blocked.get(pid)) for pid, cpu in self._cpu.items()]
                yield from [replace(each, states=states)] * self.visible
            elif isinstance(each, Scrape) and self.unreachable:
                yield ScrapeFailed(time, refused=False, timed_out=time % 5 == 0, unreachable=time % 5 > 0)
            elif isinstance(each, Scrape) and self.times_out:
                yield ScrapeFailed(time, refused=False, timed_out=True)
            elif isinstance(each, Scrape) and self.scraped:
                yield replace(each, engines=[*each.engines, *self.others], version=self.version, calls=self.calls)
            else:
                yield ScrapeFailed(time, refused=self.scraped)
        yield from (ProbeStart(time, Worker(12 + rank, rank), StartupMemory()) for rank in self.heard)


def at(seconds):
    return f"10:{seconds // 60:02}:{seconds % 60:02}"


def started(version="0.35.0"):
    return (vllm_log.start_up() + vllm_log.ready()).replace("0.11.0", version)


def stats(seconds, usage=30.0, generation=0.0):
    return vllm_log.stats(3, 2, usage, generation=generation, clock=at(seconds))


def notice(seconds):
    return vllm_log.lines(NOTICE, clock=at(seconds))


def explain(log):
    parser = LogParser(offline=True)
    parser.feed(log.encode())
    parser.finish()
    return explain_runs([*parser.take_finished(), parser.run], lambda model: None)


@pytest.mark.parametrize("usage", [0.3, 0.95])
@pytest.mark.parametrize("visible", [True, False])
def test_a_frozen_engine_is_stalled_after_a_minute_and_until_it_moves(visible, usage):
    server = Server(visible=visible).decoding(usage)
    frozen_at = server.time
    assert server.second(58).warning is None
    assert "no progress for 61 s, with 3 requests running and 2 waiting." in server.second(3).warning
    assert "py-spy" in server.warning and "Stalled: vLLM" in status_text(server.snapshot(), "").split("Phase")[0]
    assert server.second(100).snapshot().phase == "unknown" and not server.snapshot().kv_exhausted
    server.second(2, generation_tokens=5, prompt_tokens=900, prefix_queries=900)
    assert server.warning is None and server.snapshot().phase != "unknown"
    assert {server.phase_at(frozen_at + seconds) for seconds in range(2, 160)} == {"unknown"}
    assert len(server.spans) < 20 and not any(incident.fatal for incident in server.incidents)


def test_a_leaders_stall_points_to_the_other_nodes():
    assert "another node" in Server("-tp", "4", "--nnodes", "2").decoding().second(61).warning


def test_no_second_of_a_stall_is_stored_as_decode():
    server = Server().decoding()
    frozen_at = server.time
    assert {sample.phase for sample in server.second(70).samples if sample.time > frozen_at} == {"unknown"}


def test_the_warning_has_each_sources_evidence():
    server = Server().decoding()
    server.heard = [0, 1]
    server.second().observe(ProbeSteps(server.time, Worker(12), server.time - 1, 50, 0, 1, 0, 0))
    server.blocked, server.busy, server.utilization, server.heard = {13: "stopped"}, {11, 12}, 1.0, [0]
    server.second().observe(Xid(server.time, "GPU-0", 79))
    assert server.second(61).warning == (
        "Stalled: vLLM has made no progress for 62 s, with 3 requests running and 2 waiting. "
        "VLLM::Worker_TP1 (pid 13) is stopped by a signal or a debugger. "
        "VLLM::EngineCore (pid 11) and VLLM::Worker_TP0 (pid 12) are busy on the CPU. The driver reported Xid 79. "
        "GPU utilization is 100%. The probe fell silent on rank 1. The probe's last steps only generated. "
        "Find out what stopped it. Then continue it with `kill -CONT 13`, or restart vLLM."
    )
    assert server.snapshot().phase == "unknown"
    server.blocked = {13: "uninterruptible"}
    assert "(pid 13) is in uninterruptible sleep" in server.second(11).warning and "dmesg" in server.warning


def test_an_engine_that_froze_while_idle_shows_by_its_process_its_notice_or_its_clients():
    stopped, noticed, left = (Server().decoding().finish().second(30) for _ in range(3))
    stopped.blocked = {11: "stopped"}
    assert "VLLM::EngineCore (pid 11) is stopped" in stopped.second(62).warning
    assert stopped.snapshot().phase == "unknown"
    stopped.blocked = {}
    assert stopped.second(2).warning is None and stopped.snapshot().phase == "idle"

    assert "logged that it waited" in noticed.log(started()).second(60).log(notice(120)).second().warning
    assert noticed.second(generation_tokens=1).second().warning is None

    for _ in range(7):
        left.call(inference=1, inference_seconds=5).second(10)
    assert "7 requests ended without an answer" in left.warning
    assert left.second(60).warning is None


def test_a_worker_that_is_busy_on_the_cpu_alone_may_be_compiling():
    idle, loaded = Server().decoding().finish().log(started()), Server().decoding()
    idle.busy = loaded.busy = {12, 13}
    assert idle.second(60).log(notice(120)).second(5).stalled_at is None
    assert "may be compiling a kernel" in loaded.second(62).warning


def test_streams_that_are_refused_at_once_and_clients_that_seldom_leave_are_no_stall():
    server = Server().decoding().finish().second(10)
    for _ in range(9):
        server.call(inference=1, inference_seconds=0.02).second(10)
    for _ in range(3):
        server.call(inference=1, inference_seconds=5).second(310)
    assert server.stalled_at is None


def test_one_of_several_engines():
    server = Server()
    server.others = [replace(UNTOUCHED, engine="1", running=7, kv_usage=0.95, prompt_tokens=9, generation_tokens=9)]
    server.decoding().second(60, generation_tokens=100)
    assert "vLLM's engine 1 has made no progress" in server.warning and "7 requests running" in server.warning
    assert server.snapshot().phase == "decode"
    assert server.finish().second(2).snapshot().phase == "unknown"


def test_an_api_server_that_stops_answering_unless_it_is_only_overloaded():
    frozen, loaded = Server().decoding().finish(), Server().decoding()
    frozen.times_out = loaded.times_out = True
    assert "vLLM's API server hasn't answered for 61 s." in frozen.second(62).warning
    frozen.times_out = False
    assert frozen.second(2).warning is None
    loaded.log(started())
    for seconds in range(60, 460, 10):
        loaded.second(10).log(stats(seconds, generation=900))
    assert loaded.stalled_at is None


def test_scrapes_that_time_out_only_late_in_a_stall_are_not_its_reason():
    server = Server().decoding().second(70)
    server.times_out = True
    assert "vLLM has made no progress for 100 s" in server.second(30).warning


def test_a_headless_node_is_stalled_only_when_its_process_is_stopped():
    node = Server("-tp", "2", "--nnodes", "2", "--node-rank", "1", "--headless")
    node.scraped = False
    assert node.second().log(node_logs.worker()).use(21 * GIB).second(120).stalled_at is None
    node.blocked = {13: "stopped"}
    assert "(pid 13) is stopped" in node.second(62).warning


def test_a_daemon_that_starts_beside_a_stopped_server():
    server = Server()
    server.metrics, server.times_out, server.blocked = UNTOUCHED, True, {10: "stopped"}
    assert "vllm (pid 10) is stopped" in server.second(63).warning


def test_a_long_prefill_is_no_stall():
    server = Server().decoding().finish().second(running=1, tokens_held=10, prefix_queries=99_000)
    for chunk in range(1, 10):
        server.second(45, tokens_held=chunk * 8192)
    assert server.stalled_at is None and server.snapshot().phase == "prefill"
    assert server.second(20).warning


@pytest.mark.parametrize("slow", ["unchunked", "cpu", "hidden steps", "compiler", "first request"])
def test_what_may_be_one_long_step_gets_five_minutes(slow):
    flags = ["--max-num-batched-tokens", "131072"] * (slow == "unchunked")
    server = Server(*flags, version="0.10.0" if slow == "hidden steps" else "0.35.0")
    server.busy, server.utilization = {12, 13}, 1.0
    if slow == "first request":
        server.serve().second(running=1, kv_usage=0.1)
    else:
        server.decoding()
    if slow == "cpu":
        server.log(vllm_log.lines("Automatically detected platform cpu.") + started().replace("=cuda", "=cpu"))
    if slow == "compiler":
        server.members = [*server.members, Member(20, "cicc", "helper")]
    assert server.second(295).stalled_at is None
    assert ("cicc (pid 20) is compiling a kernel" in server.second(10).warning) == (slow == "compiler")


@pytest.mark.parametrize("blocked", [{}, {13: "stopped"}])
def test_no_step_is_long_while_nothing_computes(blocked):
    server = Server("--max-num-batched-tokens", "131072").decoding()
    # An engine spins while it waits for its workers.
    server.busy, server.blocked = {11, 12} if blocked else {11}, blocked
    assert server.second(62).warning


@pytest.mark.parametrize(("version", "aborted", "stalled"), [("0.10.2", 5, False), ("0.10.2", 0, True)])
def test_an_old_releases_gauges_may_outlive_aborted_requests(version, aborted, stalled):
    server = Server(version=version).call(inference=40).decoding()
    server.busy = {12, 13}
    server.call(inference=aborted, inference_seconds=99).second(400)
    assert bool(server.stalled_at) == stalled
    server.utilization = 1.0
    assert server.second(2).warning


@pytest.mark.parametrize(
    ("flags", "gauges", "stalled"),
    [
        ([], {"running": 3, "asleep": True}, [False, False]),
        ([], {"kv_usage": 0.4}, [False, True]),
        ([], {"deferred": 2}, [False, True]),
        (["--kv-transfer-config", '{"kv_role": "kv_both"}'], {}, [False, True]),
        ([], {"deferred": 1}, [True, True]),
        ([], {"kv_usage": 1 / 2000}, [True, True]),
    ],
)
def test_requests_may_wait_for_a_wake_up_and_five_minutes_for_a_transfer(flags, gauges, stalled):
    server = Server(*flags).decoding().finish()
    server.metrics = replace(server.metrics, waiting=2, **gauges)
    assert [bool(server.second(seconds).stalled_at) for seconds in (90, 215)] == stalled


@pytest.mark.parametrize(("version", "stalled"), [("0.35.0", True), ("0.11.0", True), ("0.35.0+cpu", False)])
def test_metrics_alone_show_a_prompt_that_stands_still(version, stalled):
    server = Server(version=version, visible=False).decoding().finish().second(running=4, kv_usage=0.2)
    assert bool(server.second(62).warning) == stalled


@pytest.mark.parametrize(("calls", "stalled"), [(5, True), (8, False)])
def test_an_old_release_that_was_frozen_at_first_sight_is_stalled_if_no_client_ever_left(calls, stalled):
    server = Server(version="0.11.0").call(inference=calls)
    server.metrics = replace(UNTOUCHED, running=3, kv_usage=0.3, prompt_tokens=90, finished_requests=5)
    assert bool(server.second(63).warning) == stalled


def test_a_paused_engine_is_not_stalled():
    by_route, by_log = Server().decoding(), Server().decoding().log(started())
    by_route.call(pauses=2).second(generation_tokens=3).second(90)
    by_log.log(vllm_log.lines("setting pause state to PAUSED_ALL")).second(90)
    assert by_route.stalled_at is by_log.stalled_at is None
    by_route.call(resumes=1)
    by_log.log(vllm_log.lines("setting pause state to UNPAUSED"))
    for server in (by_route, by_log):
        assert server.second(5).stalled_at is None
        assert server.second(57).warning


def test_a_start_that_waits_for_its_workers_is_no_stall():
    server = Server().second().log(vllm_log.start_up().replace("0.11.0", "0.35.0"))
    server.second(60).log(notice(60)).second(60).log(notice(120) + vllm_log.ready(clock=at(121)))
    assert server.serve().second(30).stalled_at is None


def test_time_in_which_the_daemon_was_suspended_does_not_count():
    server = Server().decoding()
    server.now = server.time = server.time + 3600
    assert server.second(50).stalled_at is None
    assert "for 66 s" in server.second(12).warning


@pytest.mark.parametrize(("version", "usage", "stalled"), [("0.35.0", 30, True), ("0.35.0", 41, False), ("0.11.0", 30, False)])  # fmt: skip
def test_with_only_a_log_the_sign_is_a_line_whose_figures_stand_still(version, usage, stalled):
    server = Server(visible=False)
    server.scraped = False
    server.second().log(started(version)).second(10).log(stats(60, generation=80)).second(10).log(stats(70, usage))
    assert bool(server.second(52).warning) == stalled
    assert server.log(stats(130, generation=5)).second().warning is None


def test_the_incident_of_vllms_time_out_tells_of_the_stall_live_and_from_the_log():
    lines = [started() + stats(60, generation=80), stats(70), *map(notice, (118, 178, 238, 298))]
    death = vllm_log.lines(TIME_OUT, level="ERROR", clock=at(358))
    server = Server().decoding().log(lines[0])
    server.blocked = {13: "stopped"}
    for line, wait in zip(lines[1:], (10, 50, 60, 60, 60), strict=True):
        server.second(wait).log(line)
    (live,) = server.second(60).log(death).second(3).incidents
    (saved,) = [report.incident for report in explain("".join(lines) + death).reports]
    for incident in (live, saved):
        assert incident.cause == "not_memory" and incident.title.endswith("after a stall")
        assert incident.summary.startswith("A stall came first: vLLM made no progress for 5 min, with 3 requests")
        assert "10:04:58" in incident.evidence[0].text
    assert (live.confidence, [gap.what for gap in live.not_observed]) == ("high", ["What stopped the process"])
    assert "(pid 13) was stopped" in live.summary and server.warning is None
    assert [warning.kind for warning in explain("".join(lines)).warnings] == ["stalled"]


@pytest.mark.parametrize("after", [stats(130, generation=9), ""])
def test_a_wait_that_was_over_is_not_told(after):
    log = started() + (stats(60, generation=80) + stats(70)) * bool(after) + notice(118) + after
    assert explain(log).warnings == []
    (report,) = explain(log + vllm_log.worker_died(clock=at(900))).reports
    assert "stall" not in report.incident.title


@pytest.mark.parametrize(("seconds", "told"), [(3, False), (30, True)])
def test_a_probe_that_kills_a_stalled_server_was_right(seconds, told):
    server = Server().decoding()
    server.observe(PodSurvey(server.time, running=True))
    server.times_out = True
    server.second(seconds).times_out, server.metrics = False, None
    server.second(10).exit(status=-9)
    kill = Termination("run-1", 137, "Error", probe_failure="Liveness probe failed")
    (incident,) = server.observe(PodSurvey(server.time, termination=kill)).second(3).incidents
    assert ("vLLM's API server didn't answer for" in incident.summary, not incident.fixes) == (told, told)


@pytest.mark.parametrize("visible", [True, False])
@pytest.mark.parametrize(("idle", "noted"), [(5, True), (70, False)])
def test_without_a_log_a_server_that_vanishes_soon_after_its_work_is_noted(visible, idle, noted):
    server = Server(visible=visible).decoding().finish().second(idle)
    if visible:
        server.exit()
    server.metrics = None
    assert server.second(400).snapshot().phase == "down"
    assert [(each.cause, each.confidence) for each in server.incidents] == [("killed", "low")] * noted
    for incident in server.incidents:
        assert "may have been stopped on purpose" in incident.summary
        assert [gap.what for gap in incident.not_observed] == ["How it ended", "vLLM's log"]


def test_a_server_that_was_only_out_of_reach_is_not_said_to_have_ended():
    server = Server(visible=False).decoding().finish()
    metrics, server.metrics = server.metrics, None
    server.second(20).metrics = metrics
    (incident,) = server.second(10).incidents
    assert not incident.fatal and "out of reach" in incident.title and "vLLM ended" not in incident.summary


@pytest.mark.parametrize("how", [{"status": 0}, {"status": -15}, {"requested": True}])
def test_a_stop_that_was_seen_as_one_is_no_incident(how):
    assert Server().decoding().finish().exit(**how).second(20).incidents == []


@pytest.mark.parametrize(("seen", "seconds"), [(None, 50), ("process", 130), ("log", 130)])
def test_a_failure_of_dns_or_the_network_is_no_end(seen, seconds):
    server = Server(visible=seen == "process").decoding().log(started() * (seen == "log"))
    server.unreachable = True
    for second in range(60, 60 + seconds, 10):
        server.second(10).log(stats(second, generation=80) * (seen == "log"))
    server.unreachable = False
    assert server.second(10, generation_tokens=150).incidents == [] and len(server.starts) == 1
    assert "down" not in {span.phase for span in server.spans[1:]} and server.stalled_at is None


@pytest.mark.parametrize("at_work", [True, False])
def test_a_server_whose_name_stays_gone_has_ended_when_it_went(at_work):
    server = Server(visible=False).decoding()
    if not at_work:
        server.finish()
    server.unreachable, went_at = True, server.time
    (incident,) = server.second(80).incidents
    assert (incident.cause, server.snapshot().phase) == ("killed", "down") and incident.time - went_at < 3


def test_a_process_that_lingers_behind_a_closed_port_is_down():
    server = Server().decoding().second(70)
    server.metrics = None
    assert server.second(40).snapshot().phase == "down" and server.warning is None


@pytest.mark.parametrize("backlog", ["", started(), started() + vllm_log.prefill_oom()])
def test_a_sidecar_that_starts_in_a_crash_loop_sees_down_and_load(backlog):
    server = Server(visible=False).log(backlog, backlog=True)
    for restarts in (1, 2):
        ended = Termination(f"run-{restarts}", 1, "Error")
        server.observe(PodSurvey(server.time, server.argv, restarts=restarts, termination=ended))
        assert server.second(300).snapshot().phase == "down"
        server.observe(PodSurvey(server.time, server.argv, running=True, restarts=restarts + 1))
        assert server.second(20).snapshot().phase == "load"

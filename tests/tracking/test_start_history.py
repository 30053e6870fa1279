from dataclasses import replace

import pytest

from oomwatch.records.codec import json_bytes
from oomwatch.records.observation import LogChunk, Scrape, ScrapeFailed
from oomwatch.records.start import MOST_STARTS
from oomwatch.records.units import GIB
from tests.support import vllm_log
from tests.support.analysis import POOL, UNTOUCHED, Records, Scripted
from tests.support.starts import start_log


def start(server, used=21 * GIB, **figures):
    """Load and serve, with a log. Return that log."""
    *loading, ready = start_log(stops=False, **figures).splitlines(keepends=True)
    server.second().log("".join(loading)).use(used).second(2).log(ready).serve(used)
    return "".join([*loading, ready])


def stop(server):
    return server.log(vllm_log.shutdown()).exit(status=0).second(8)


def burst(server, used):
    server.second(running=1, prefix_queries=4000, tokens_held=4000).use(used)
    return server.second(prompt_tokens=4000, generation_tokens=1).second(3, running=0, tokens_held=0)


def next_daemon(server, backlog=None):
    """Return a new daemon on the same store and server."""
    new = Scripted(server.time + 100, server.memos, starts=server.starts)
    for name in ("server", "members", "born", "started", "argv", "metrics", "vllm_bytes"):
        setattr(new, name, getattr(server, name))
    return new.log(backlog, backlog=True, seen=True) if backlog else new


def shrunk(server):
    return [warning for warning in server.snapshot().warnings if warning.kind == "shrunk"]


def test_a_start_keeps_its_version_flags_ledger_worst_peak_and_end():
    server = Scripted(1000)
    server.argv += ["--api-key", "sk-hunter2", "--max-num-seqs", "64"]
    start(server, api_key=["sk-hunter2"], max_num_seqs=64)
    assert [(each.outcome, each.end) for each in server.starts] == [("serving", None)]
    stop(burst(server, 22 * GIB).use(21 * GIB))

    (kept,) = server.starts
    assert (kept.time, kept.version, kept.flags["--max-num-seqs"]) == (1000, "0.19.0", "64")
    assert (kept.ledger.kv_pool_bytes, kept.ledger.headroom_bytes, kept.ready_free_bytes) == (6 * GIB, 2 * GIB, 3 * GIB)
    assert (kept.worst_peak.used_bytes, kept.worst_peak.phase) == (22 * GIB, "prefill")
    assert (kept.outcome, kept.served) == ("stopped", True) and kept.worst_peak.time < kept.end < server.now - 7
    assert b"hunter2" not in json_bytes(kept)


def test_after_an_upgrade_the_status_warns_and_an_incident_tells_what_had_shrunk():
    server = Scripted(1000)
    start(server)
    assert not shrunk(server)
    start(stop(server).restart(), version="0.19.1", minute=5, weights=15.25, pool=5)
    (warning,) = shrunk(server)
    assert "5 GiB, down from 6 GiB" in warning.summary and "the weights by 1 GiB" in warning.summary

    server.log(vllm_log.prefill_oom(clock="10:09:00")).exit(status=0).second(5)
    (incident,), (old, new) = server.incidents, server.starts
    assert incident.comparison.start_id == old.id and incident.comparison.summary == warning.summary
    assert (new.outcome, new.incident_id, new.cause) == ("failed", incident.id, incident.cause)
    assert not shrunk(server)


@pytest.mark.parametrize(("used", "other", "grown"), [(22, 0, {}), (21, 1, {"other_processes_bytes": GIB})])
def test_headroom_is_compared_before_the_first_request(used, other, grown):
    server = Scripted(1000)
    start(server)
    stop(burst(server, 23 * GIB)).restart().use(other=other * GIB)
    start(server, used * GIB, minute=5)
    assert "2 GiB before the first request, down from 3 GiB" in shrunk(server)[0].summary
    assert server.starts[-1].comparison.grown_bytes == grown


def test_on_a_known_gpu_a_loss_that_no_logged_part_explains_is_placed_by_elimination():
    server = Scripted(1000)
    start(server)
    start(stop(server).restart(), 20 * GIB, version="0.19.1", minute=5, pool=5)
    assert "By elimination, about 1 GiB went to the activations or" in shrunk(server)[0].summary
    assert not server.starts[-1].comparison.grown_bytes


@pytest.mark.parametrize(
    ("setting", "told", "warns"),
    [
        ({"gpu_memory_utilization": "0.8"}, ". --gpu-memory-utilization went from 0.9 to 0.8", False),
        ({"kv_cache_memory_bytes": "1000000000"}, "--kv-cache-memory-bytes asks for", False),
        ({}, "The whole command wasn't seen", True),
    ],
)
def test_the_metrics_alone_show_a_smaller_pool_and_the_setting_behind_it(setting, told, warns):
    records, config = Records(1000), POOL | {"gpu_memory_utilization": "0.9"}
    for started, labels in ((900, config), (1010, config | {"num_gpu_blocks": "5000"} | setting)):
        times = range(int(records.now) + 1, int(records.now) + 10)
        records.observe(*(Scrape(time, [UNTOUCHED], "m", "0.19.0", "V1", labels, started) for time in times))
    summary = records.starts[-1].comparison.summary
    assert "20% fewer tokens" in summary and told in summary and bool(shrunk(records)) == warns


def test_the_ledger_stays_that_of_the_worst_peak_while_a_trainer_has_the_gpu():
    server = Scripted(1000)
    start(server)
    ledger = server.starts[0].ledger
    assert server.use(GIB).use(other=15 * GIB).second(35).starts[0].ledger == ledger


def test_a_heavier_load_is_no_shrinking():
    server = Scripted(1000)
    start(server)
    start(stop(server).restart(), minute=5)
    assert not shrunk(burst(server, 23 * GIB)) and server.starts[-1].ledger.headroom_bytes == GIB


@pytest.mark.parametrize(("used", "warns"), [(21, False), (23, True)])
def test_a_server_that_was_met_at_work_is_compared_by_its_worst_peak_and_that_is_said(used, warns):
    server = Scripted(1100).log(start_log(stops=False), backlog=True)
    server.born = server.started = 1000
    server.metrics, server.vllm_bytes = UNTOUCHED, 22 * GIB
    start(stop(server.second(5)).restart(), used * GIB, minute=5)
    assert server.starts[0].ready_free_bytes is None
    assert ["at that one's worst" in each.summary for each in shrunk(server)] == [True] * warns


@pytest.mark.parametrize("seen", ["log metrics process", "log", "metrics", "process", ""])
def test_a_new_daemon_goes_on_with_the_record_of_a_server_that_still_runs(seen):
    server = Scripted(1000)
    log = start(server)
    (before,) = burst(server, 23 * GIB).use(21 * GIB).second(2).starts
    server = next_daemon(server, log if "log" in seen else None)
    server.started = server.started if "metrics" in seen else None
    server.server = server.server if "process" in seen else None
    (after,) = server.second(5).starts
    assert (after.id, after.outcome, after.worst_peak, after.ledger) == (
        before.id,
        "serving",
        before.worst_peak,
        before.ledger,
    )
    assert (after.version, after.ready_free_bytes) == ("0.19.0", 3 * GIB)

    (after,) = burst(server, 23 * GIB + GIB // 2).starts
    assert (after.ledger.headroom_bytes, after.ledger.weights_bytes) == (GIB // 2, before.ledger.weights_bytes)


def test_a_new_daemon_still_warns():
    server = Scripted(1000)
    log = start(server) + vllm_log.shutdown() + start(stop(server).restart(), minute=5, pool=5)
    again = next_daemon(server, log).second(5)
    assert shrunk(again) == shrunk(server) != [] and again.starts == server.starts


def test_starts_that_no_daemon_saw_are_read_from_the_backlog_once():
    server = Scripted(1000)
    log = start(server)
    server = next_daemon(server, log).restart()
    news = vllm_log.shutdown() + start_log(minute=20, pool=-1, serves=False) + start_log(minute=40, pool=5, stops=False)
    server.born = server.started = 1050
    # The log comes in late.
    server.second(4).log(news, backlog=True).second(5)
    assert [each.outcome for each in server.starts] == ["stopped", "failed", "serving"]
    assert server.starts[0].worst_peak.used_bytes == 21 * GIB and shrunk(server)
    assert next_daemon(server, log + news).second(5).starts == server.starts


def test_a_daemon_that_is_given_the_log_later_records_no_start_twice():
    server = Scripted(1000).serve()
    ids = [each.id for each in server.exit(status=0).second(8).restart().serve().starts]
    later = next_daemon(server).log(start_log() + start_log(minute=5, stops=False), backlog=True).second(5)
    assert [each.id for each in later.starts] == ids and len(ids) == 2
    assert later.starts[-1].stamp == "03-04 10:05:00"


def test_a_start_whose_end_no_daemon_saw_is_not_shown_as_serving():
    server = Scripted(1000)
    log = start(server)
    later = Records(1100, server.memos, starts=server.starts)
    later.observe(LogChunk(1100, log.encode(), backlog=True, seen=True), ScrapeFailed(1101, True)).advance_to(1105)
    assert [(each.outcome, each.end) for each in later.starts] == [("unknown", None)]


def test_a_server_that_starts_after_the_daemon_is_not_the_last_one_in_the_log():
    server = Scripted(100)
    server.server = None
    server.log(start_log(stops=False), backlog=True).second(10).restart().second(4)
    start(server, minute=30, pool=5)
    old, new = server.starts
    assert (old.identity.pid, old.worst_peak, old.ledger.kv_pool_bytes) == (None, None, 6 * GIB)
    assert (new.outcome, new.comparison.start_id) == ("serving", old.id)


def test_the_same_log_from_another_process_is_another_start():
    server = Scripted(1000)
    start(server)
    server = next_daemon(stop(server)).restart()
    start(server)
    assert [each.outcome for each in server.starts] == ["stopped", "serving"]


def test_a_server_that_outlives_an_error_stays_one_start():
    server = Scripted(1000)
    start(server)
    server.log(vllm_log.prefill_oom()).second(20, running=1, generation_tokens=50)
    assert [(each.outcome, each.end, each.incident_id) for each in server.starts] == [("serving", None, None)]


def test_the_baseline_outlasts_a_crash_loop():
    server = Scripted(1000)
    start(server)
    (good,) = stop(server).starts
    failed = replace(good, served=False, outcome="failed", version="0.19.1")
    loop = [replace(failed, id=f"{number:x}", number=number) for number in range(2, MOST_STARTS + 1)]
    server = Scripted(2000, starts=[good, *loop])
    for minute in range(3):
        server.restart().second().log(start_log(minute=10 + minute, pool=-1, serves=False)).exit(status=1).second(8)
    start(server.restart(), minute=30, pool=5)
    assert server.starts[-1].comparison.start_id == good.id and shrunk(server)

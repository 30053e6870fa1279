"""The worst night, against the running daemon: kills, a bad disk, a jumping clock, a flooding log, greedy clients."""

import contextlib
import itertools
import random
import resource
import socket
import sqlite3
import sys
import threading
import time
from urllib.parse import urlsplit

import psutil
import pytest

from oomwatch.records.units import GIB
from oomwatch.store.database import FILE_NAME
from oomwatch.store.store import Store
from tests.support import vllm_log
from tests.support.daemon import Daemon, eventually

START = vllm_log.start_up() + vllm_log.ready()
# Runs oomwatch with a wall clock that is off by the number in a file.
WITH_CLOCK_FILE = (
    "import pathlib, sys, time; offset, real = pathlib.Path(sys.argv.pop(1)), time.time; "
    "time.time = lambda: real() + float(offset.read_text()); from oomwatch.cli import main; main()"
)


def serving(rig, *arguments, **options):
    rig.write_log(START)
    rig.gpus.use(20 * GIB)
    rig.endpoint.start()
    daemon = rig.watch(*arguments, **options)
    daemon.wait_phase("idle")
    return daemon


def sample_times(daemon, start, end=None):
    return [sample["time"] for sample in daemon.timeline(start, end)["samples"]]


def crash(number):
    pid, clock = 1000 + number, f"11:{number:02}"
    return vllm_log.start_up(pid, f"{clock}:00") + vllm_log.prefill_oom(pid, f"{clock}:30")


@pytest.mark.timeout(900)
def test_fifty_kills_lose_and_double_no_incident_and_no_served_sample(rig):
    chance, served_ids, crashes = random.Random(6), [], 0
    for _ in range(50):
        began, daemon = time.time(), rig.watch()
        if chance.random() < 0.6:
            crashes += 1
            rig.write_log(crash(crashes))
        time.sleep(chance.uniform(0, 1.6))
        ids, served_samples = [incident["id"] for incident in daemon.incidents()], sample_times(daemon, began - 1)
        time.sleep(chance.uniform(0, 0.05))
        daemon.kill()
        assert set(served_ids) <= set(ids)
        served_ids = ids
        with Store.open_read_only(rig.data_dir) as store:
            assert set(served_samples) <= {sample.time for sample in store.timeline(began - 1, time.time()).samples}

    incidents = rig.watch().wait_incidents(crashes)
    assert sorted(incident["stamp"] for incident in incidents) == [f"03-04 11:{n + 1:02}:30" for n in range(crashes)]
    assert set(served_ids) <= {incident["id"] for incident in incidents}
    assert [path.name for path in rig.data_dir.iterdir() if "corrupt" in path.name] == []


def test_a_daemon_killed_before_the_first_line_misses_none_of_the_failures_that_follow(rig):
    rig.watch().kill()
    rig.write_log(crash(1) + crash(2))
    assert len(rig.watch().wait_incidents(2)) == 2


def test_the_fatal_error_is_found_in_a_flood(rig):
    daemon = serving(rig)
    noise = 'INFO:     127.0.0.1:40000 - "POST /v1/completions HTTP/1.1" 200 OK\n' * 5000
    for tenth in range(40):
        rig.write_log(noise + (vllm_log.prefill_oom() if tenth == 30 else ""))
        time.sleep(0.1)
    assert [incident["cause"] for incident in daemon.wait_incidents()] == ["prefill_activations"]


@pytest.mark.parametrize("how", ["renamed", "truncated", "deleted"])
def test_the_fatal_error_is_found_when_the_log_goes_in_mid_traceback(rig, how):
    daemon = serving(rig)
    *head, error = vllm_log.prefill_oom().splitlines(keepends=True)
    rig.write_log("".join(head))
    if how == "truncated":
        # What a truncation wipes before it was read is gone for any reader.
        time.sleep(2)
    {
        "renamed": lambda: rig.log.rename(rig.folder / "old"),
        "truncated": lambda: rig.log.write_text(""),
        "deleted": rig.log.unlink,
    }[how]()
    rig.write_log(error)
    (incident,) = daemon.wait_incidents()
    assert "Tried to allocate" in str(incident["evidence"])
    assert incident["ledger"]["weights_bytes"] == 14.25 * GIB


def test_with_a_full_disk_it_reports_from_memory_says_so_and_recovers(rig):
    daemon = serving(rig)
    process, full_at = psutil.Process(daemon.process.pid), time.time()
    process.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    storage = eventually(lambda: not (found := daemon.status()["storage"])["writable"] and found, "the complaint")
    assert str(rig.data_dir) in storage["remedy"]
    rig.write_log(vllm_log.prefill_oom())
    (incident,) = daemon.wait_incidents()
    assert incident["title"] in daemon.text(f"/api/v1/incidents/{incident['id']}/report?format=text")
    held = sample_times(daemon, full_at)

    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    eventually(lambda: daemon.status()["storage"]["writable"], "the recovery")
    eventually(lambda: list(rig.data_dir.glob(f"reports/*{incident['id']}*.html")), "the report's file")
    daemon.kill()
    again = rig.watch()
    assert [found["id"] for found in again.incidents()] == [incident["id"]]
    assert held
    assert set(held) <= set(sample_times(again, full_at))


def test_a_corrupt_store_is_set_aside_whole(rig):
    rig.data_dir.mkdir()
    rubbish = random.Random(1).randbytes(20_000)
    (rig.data_dir / FILE_NAME).write_bytes(rubbish)
    daemon = serving(rig)
    assert "corrupt" in daemon.status()["storage"]["reason"]
    assert rubbish in [
        path.read_bytes() for path in rig.data_dir.iterdir() if path.is_file() and path.name != FILE_NAME
    ]


def test_a_store_from_a_newer_version_is_refused_untouched(rig):
    first = rig.watch()
    first.stop()
    with contextlib.closing(sqlite3.connect(rig.data_dir / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 999")
    before = (rig.data_dir / FILE_NAME).read_bytes()
    second = Daemon(rig.folder, first.process.args[3:])
    assert second.process.wait(60) == 2
    assert ("newer" in second.err, second.err.count("\n")) == (True, 1)
    assert (rig.data_dir / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize("jump", [30 * 86400, -3600])
def test_after_a_jump_of_the_wall_clock_records_follow_it_and_none_are_lost(rig, jump):
    offset = rig.folder / "offset"
    offset.write_text("0")
    began, daemon = time.time(), serving(rig, command=[sys.executable, "-c", WITH_CLOCK_FILE, str(offset)])
    before = eventually(lambda: sample_times(daemon, began - 1))
    (rig.folder / "new").write_text(str(jump))
    (rig.folder / "new").replace(offset)
    eventually(lambda: len(sample_times(daemon, began + jump, began + jump + 300)) > 1, "samples at the new time")
    assert (daemon.status()["phase"], daemon.source("nvml")["state"], daemon.incidents()) == ("idle", "up", [])

    failed_at = time.time()
    rig.write_log(vllm_log.prefill_oom())
    (incident,) = daemon.wait_incidents()
    assert failed_at - 1 <= incident["time"] - jump <= time.time() + 1
    assert set(before) <= set(sample_times(daemon, began - 1))


def test_fifty_slow_or_greedy_clients_leave_no_gap_in_the_samples(rig):
    daemon, done = serving(rig), threading.Event()
    address, began = urlsplit(daemon.url), time.time()

    def greedy(path):
        while not done.is_set():
            with contextlib.suppress(OSError):
                daemon.text(path)

    paths = itertools.cycle(["/api/v1/timeline?start=0", "/metrics", "/", "/api/v1/status", "/api/v1/incidents"])
    clients = [threading.Thread(target=greedy, args=(path,)) for path in itertools.islice(paths, 25)]
    with contextlib.ExitStack() as stack:
        stack.callback(done.set)
        for _ in range(25):
            stack.enter_context(socket.create_connection((address.hostname, address.port))).sendall(b"GET /metrics HT")
        for client in clients:
            client.start()
        rig.gpus.use(21 * GIB)
        time.sleep(5)
        assert daemon.text("/healthz")
    for client in clients:
        client.join()
    timeline = eventually(lambda: (found := daemon.timeline(began))["peaks"] and found)
    assert {later["time"] - one["time"] for one, later in itertools.pairwise(timeline["samples"])} == {1}
    assert 21 * GIB in [peak["used_bytes"] for peak in timeline["peaks"]]

"""`oomwatch watch` as a process, on a simulated server."""

import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest

from oomwatch.records.units import GIB
from tests.support import vllm_log
from tests.support.daemon import LOOPBACK, OOMWATCH, eventually
from tests.support.metrics_endpoint import exposition

SECRET = "sk-4f9a1c77d2e8b605"


def test_it_follows_a_server_from_load_to_its_failure_and_remembers(rig):
    began, daemon = time.time(), rig.watch()
    daemon.wait_source("nvml", "up")
    rig.write_log(vllm_log.start_up(arguments=f"'api_key': ['{SECRET}']"))
    daemon.wait_phase("load")
    rig.gpus.use(21 * GIB)
    eventually(lambda: daemon.timeline(began)["peaks"], "the peak of the load")
    rig.write_log(vllm_log.ready())
    rig.endpoint.start()
    daemon.wait_phase("idle")
    rig.endpoint.text = exposition(running=1, prefix_queries=8000, kv_usage=0.1)
    daemon.wait_phase("prefill")
    rig.gpus.use(23 * GIB)
    eventually(lambda: daemon.status()["gpus"][0]["rise_bytes"].get("prefill") == 2 * GIB, "the growth in prefill")
    rig.write_log(vllm_log.prefill_oom())
    rig.end_server(0)

    (incident,) = daemon.wait_incidents()
    assert (incident["cause"], incident["phase"]) == ("prefill_activations", "prefill")
    assert incident["ledger"]["weights_bytes"] == 14.25 * GIB
    assert 'oomwatch_incidents_total{cause="prefill_activations",fatal="true"} 1' in daemon.text("/metrics")
    report = daemon.json(f"/api/v1/incidents/{incident['id']}/report?format=json")
    assert {"load", "idle", "prefill"} <= {span["phase"] for span in report["timeline"]["phases"]}
    served = daemon.text("/api/v1/status")
    assert daemon.stop() == 0
    assert incident["title"] in daemon.err
    assert [printed["id"] for printed in daemon.printed_incidents()] == [incident["id"]]
    stored = b"".join(path.read_bytes() for path in rig.data_dir.rglob("*") if path.is_file())
    assert SECRET not in served + str(report) + daemon.out + daemon.err + stored.decode("latin-1")

    again = rig.watch()
    again.wait_source("log", "up")
    rig.write_log(vllm_log.start_up(12, "11:00:00") + vllm_log.prefill_oom(12, "11:05:00"))
    first, second = again.wait_incidents(2)
    assert (first["id"], first["time"]) == (incident["id"], incident["time"])
    assert (second["repeat"]["count"], second["repeat"]["first_time"]) == (2, incident["time"])


def test_started_late_it_has_the_ledger_from_the_backlog(rig):
    rig.write_log(vllm_log.start_up() + vllm_log.ready())
    rig.gpus.use(21 * GIB)
    rig.endpoint.start()
    daemon = rig.watch()
    daemon.wait_phase("idle")
    ledger = eventually(lambda: (found := daemon.status()["ledger"])["weights_bytes"] and found["gpu"] == 0 and found)
    parts = [size for name, size in ledger.items() if name.endswith("_bytes") and name != "total_bytes" and size]
    assert sum(parts) == ledger["total_bytes"] == rig.gpus.total_bytes


def test_without_a_log_it_says_how_to_give_one(rig):
    source = rig.watch(log=False).source("log")
    assert source["state"] == "off"
    assert "--log" in source["remedy"]


def test_a_token_from_a_file_guards_all_but_the_health_check(rig):
    (rig.folder / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    daemon = rig.watch("--token-file", rig.folder / "token")
    daemon.text("/healthz")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        daemon.text("/metrics")
    request = urllib.request.Request(f"{daemon.url}/metrics", headers={"Authorization": "Bearer sesame"})
    assert b"oomwatch_phase" in LOOPBACK.open(request).read()


def refusal(rig, *arguments):
    own = {
        "--vllm-url": rig.endpoint.url,
        "--pid": rig.server.pid,
        "--listen": "127.0.0.1:0",
        "--data-dir": rig.data_dir,
    }
    others = [f"{flag}={value}" for flag, value in own.items() if flag not in arguments]
    done = subprocess.run(
        [*OOMWATCH, "watch", *others, *map(str, arguments)], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--listen", "nowhere"], "--listen"),
        (["--listen", "127.0.0.1:99999"], "--listen"),
        (["--vllm-url", "ftp://127.0.0.1"], "--vllm-url"),
        (["--gpu", "first"], "--gpu"),
        (["--pid", "0"], "--pid"),
        (["--retention-days", "nan"], "--retention-days"),
        (["--token", ""], "token"),
        (["--token-file", "absent"], "absent"),
        (["--pod", "a"], "--kubernetes-container"),
        (["--log", "."], "directory"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_a_bad_argument_gets_one_line(rig, arguments, named):
    assert named in refusal(rig, *arguments)


@pytest.mark.parametrize("start", ["", "file:///", "http://[", "http:///", "http://127.0.0.1:"])
def test_a_bad_webhook_url_is_refused_without_being_quoted(rig, start):
    line = refusal(rig, "--webhook-url", start + SECRET)
    assert "--webhook-url" in line and SECRET not in line


def test_a_busy_port_gets_one_line(rig):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert str(port) in refusal(rig, "--listen", f"127.0.0.1:{port}")


def test_a_folder_that_cannot_be_made_gets_one_line(rig):
    assert str(rig.log) in refusal(rig, "--data-dir", rig.log / "data")


def test_a_second_daemon_on_the_folder_is_refused(rig):
    first = rig.watch()
    assert str(rig.data_dir) in refusal(rig)
    assert first.status()["storage"]["writable"]

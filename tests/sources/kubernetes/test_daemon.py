"""A real `oomwatch watch` beside a simulated pod."""

import socket

import pytest

from oomwatch.records.units import GIB
from tests.support.daemon import Rig, eventually
from tests.support.deployed_log import LOADING, PROMPT_LOGPROBS_OOM, SERVING
from tests.support.kubernetes import CONTAINER, NAMESPACE, POD, FakeCluster
from tests.support.webhook import WebhookReceiver


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def cluster(rig):
    cluster = rig.enter_context(FakeCluster(rig.folder, resources={"limits": {"memory": "16Gi"}}))
    cluster.start(ago=60)
    cluster.write(LOADING)
    return cluster


def watch(rig, cluster):
    return rig.watch("--kubernetes-container", CONTAINER, "--pod", POD, env=cluster.env, log=False)


def loading(rig, cluster):
    daemon = watch(rig, cluster)
    eventually(lambda: daemon.status()["ledger"]["weights_bytes"], "the log to be read")
    return daemon


def serving(rig, cluster):
    daemon = loading(rig, cluster)
    cluster.write(SERVING)
    rig.endpoint.start()
    daemon.wait_phase("idle")
    return daemon


def die(rig, cluster, exit_code, reason="Error"):
    rig.end_server(exit_code)
    cluster.end(exit_code, reason)


def evidence(incident):
    return " ".join(line["text"] for line in incident["evidence"])


def test_oom_killed_is_host_memory_with_the_pods_limit(rig, cluster):
    daemon = serving(rig, cluster)
    die(rig, cluster, 137, "OOMKilled")
    cluster.start()
    cluster.write(LOADING)
    [incident] = daemon.wait_incidents()
    assert (incident["cause"], incident["fatal"]) == ("host_memory", True)
    assert "OOMKilled" in evidence(incident)
    assert incident["host"]["cgroup_limit_bytes"] == 16 * GIB
    daemon.wait_phase("load")


def test_exit_137_without_a_reason_is_only_a_kill(rig, cluster):
    daemon = serving(rig, cluster)
    die(rig, cluster, 137)
    [incident] = daemon.wait_incidents()
    assert incident["cause"] == "killed"
    assert "exit code 137" in evidence(incident)


def test_a_slow_load_that_a_probe_killed_is_not_memory(rig, cluster):
    daemon = loading(rig, cluster)
    cluster.record_event("Killing", "Container vllm failed startup probe, will be restarted")
    die(rig, cluster, 137)
    cluster.backing_off = True
    [incident] = daemon.wait_incidents()
    assert (incident["cause"], incident["phase"]) == ("not_memory", "load")
    assert "probe" in incident["summary"]


def test_a_deletion_is_no_incident_even_where_it_ends_in_a_kill(rig, cluster):
    daemon = serving(rig, cluster)
    cluster.delete()
    die(rig, cluster, 137)
    daemon.wait_phase("down")
    daemon.wait_source("log", "waiting")
    # On its way out the daemon judges every end that is still open.
    assert daemon.stop() == 0
    assert daemon.printed_incidents() == []


def test_restarts_of_the_daemon_lose_no_incident_and_repeat_none(rig, cluster):
    daemon = serving(rig, cluster)
    cluster.write(PROMPT_LOGPROBS_OOM)
    cluster.end(0, "Completed")
    cluster.backing_off = True
    rig.endpoint.stop()
    [first] = daemon.wait_incidents()
    assert first["cause"] == "logprobs"
    daemon.wait_source("log", "waiting")
    daemon.stop()

    daemon = watch(rig, cluster)
    cluster.start()
    cluster.write(LOADING)
    daemon.wait_phase("load")
    daemon.stop()
    assert daemon.printed_incidents() == []

    cluster.end(137, "OOMKilled")
    cluster.start()
    cluster.write(LOADING)
    daemon = watch(rig, cluster)
    daemon.wait_incidents(2)
    daemon.wait_phase("load")
    assert [incident["cause"] for incident in daemon.incidents()] == ["logprobs", "host_memory"]
    daemon.stop()
    assert [incident["cause"] for incident in daemon.printed_incidents()] == ["host_memory"]


def test_a_denial_shows_with_its_remedy_and_a_rotated_token_is_taken_up(rig, cluster):
    cluster.faults["pods/log"] = 403
    daemon = watch(rig, cluster)
    state = daemon.wait_source("log", "down")
    assert "denied" in state["reason"]
    assert "get pods/log" in state["remedy"]
    cluster.rotate_token("second-token")
    cluster.faults.clear()
    daemon.wait_source("log", "up")
    cluster.write(SERVING + PROMPT_LOGPROBS_OOM)
    assert daemon.wait_incidents()[0]["cause"] == "logprobs"
    assert "second-token" not in daemon.out + daemon.err + daemon.text("/api/v1/status")


def test_the_origin_and_a_link_that_opens_reach_every_destination(rig, cluster):
    cluster.node, cluster.address, cluster.cannot_follow = "gpu-3", "127.0.0.1", "failed to create fsnotify watcher: x"
    cluster.metadata["labels"] = {"leaderworkerset.sigs.k8s.io/name": "chat"}
    receiver = rig.enter_context(WebhookReceiver())
    cluster.env |= {"OOMWATCH_WEBHOOK_URL": receiver.url, "OOMWATCH_KUBERNETES_EVENTS": "true"}
    daemon = loading(rig, cluster)
    state = eventually(lambda: (found := daemon.source("log"))["reason"] and found, "the kubelet's complaint")
    assert state["state"] == "up" and "fsnotify" in state["reason"]
    cluster.write(SERVING + PROMPT_LOGPROBS_OOM)
    die(rig, cluster, 1)
    [message] = eventually(lambda: receiver.delivered, "the webhook")
    [printed] = eventually(daemon.printed_incidents, "the line")
    origin = {"host": socket.gethostname(), "namespace": NAMESPACE, "pod": POD, "node": "gpu-3", "workload": "chat"}
    assert [each["origin"] for each in (message, printed, *daemon.incidents(), daemon.status())] == [origin] * 4
    assert message["cause"] == "logprobs"
    assert "pod serving/vllm-0, workload chat" in daemon.text(message["report_url"].removeprefix(daemon.url))
    assert message["report_url"] in eventually(lambda: cluster.events, "the event")[0]["message"]

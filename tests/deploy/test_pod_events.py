"""A real daemon writes its verdict to a real kube-apiserver."""

import json
import shutil

import pytest

from tests.support.daemon import eventually
from tests.support.deployed_log import LOADING, PROMPT_LOGPROBS_OOM, SERVING
from tests.support.kubernetes import CONTAINER, FakeCluster

pytestmark = pytest.mark.deploy

NAMESPACE, POD = "pod-events", "chat-7d9f8b6c5d-x7k2p"


def test_the_verdict_shows_in_describe_pod_once_the_permission_is_there(api_server, tmp_path, rig):
    def kubectl(command, **options):
        return api_server.kubectl(*command.split(), "--namespace", NAMESPACE, **options)

    def allow(name, verb, resources):
        kubectl(f"create role {name} --verb={verb} --resource={resources}")
        kubectl(f"create rolebinding {name} --role={name} --serviceaccount={NAMESPACE}:sidecar")

    kubectl(f"create namespace {NAMESPACE}")
    kubectl("create serviceaccount sidecar")
    allow("read", "get,list", "pods,events")
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "chat-7d9f8b6c5d", "uid": "1", "controller": True}
    metadata = {"name": POD, "labels": {"pod-template-hash": "7d9f8b6c5d"}, "ownerReferences": [owner]}
    spec = {"serviceAccountName": "sidecar", "nodeName": "gpu-3", "containers": [{"name": CONTAINER, "image": "vllm"}]}
    kubectl("create", objects=[{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}])
    address = {"status": {"podIP": "fd00::7", "podIPs": [{"ip": "fd00::7"}]}}
    kubectl(f"patch pod {POD} --subresource=status --type=merge -p {json.dumps(address, separators=(',', ':'))}")

    # Only its folder is used, as the service account's.
    account = rig.enter_context(FakeCluster(tmp_path))
    account.rotate_token(kubectl("create token sidecar").strip())
    shutil.copy(api_server.folder / "ca.crt", account.account)
    env = {**account.env, "KUBERNETES_SERVICE_PORT": str(api_server.port), "OOMWATCH_KUBERNETES_EVENTS": "true"}
    daemon = rig.watch("--kubernetes-container", CONTAINER, "--pod", POD, "--namespace", NAMESPACE, env=env)
    daemon.wait_source("kubernetes", "up")
    rig.write_log(LOADING + SERVING + PROMPT_LOGPROBS_OOM)
    [incident] = daemon.wait_incidents()
    assert incident["origin"] | {"host": None} == {
        "host": None,
        "namespace": NAMESPACE,
        "pod": POD,
        "node": "gpu-3",
        "workload": "chat",
    }
    eventually(lambda: 'cannot create resource "events"' in daemon.err, "the refusal")

    allow("write", "create", "events")
    # The first incident may have been given up by now.
    rig.write_log(LOADING + SERVING + PROMPT_LOGPROBS_OOM)
    daemon.wait_incidents(2)
    shown = eventually(lambda: "VLLMOutOfMemory" in (text := kubectl(f"describe pod {POD}")) and text, "the event")
    [line] = [line for line in shown.splitlines() if "VLLMOutOfMemory" in line]
    assert line.split()[0] == "Warning" and " oomwatch " in line and incident["title"] in line
    assert f"Report: http://[fd00::7]:{daemon.url.rpartition(':')[2]}/api/v1/incidents/" in line
    assert daemon.err.count("--events") == 1

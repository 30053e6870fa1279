import socket
import subprocess
import sys

import pytest

from oomwatch.daemon.place import Place
from oomwatch.daemon.settings import Settings
from oomwatch.records.origin import Origin
from oomwatch.sources.source import Unavailable
from tests.support.kubernetes import CONTAINER, NAMESPACE, POD, FakeCluster

HOST = "chat-7d9f8b6c5d-x7k2p"


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: HOST)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with FakeCluster(tmp_path) as cluster:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        cluster.metadata["ownerReferences"] = [
            {"kind": "ConfigMap", "name": "other"},
            {"kind": "StatefulSet", "name": "vllm", "controller": True},
        ]
        cluster.node, cluster.address = "gpu-3", "10.1.2.3"
        yield cluster


def place(**settings):
    return Place(Settings("0.0.0.0:9877", "", **settings), 9877)


def read_pod(found):
    found.pod.sources(None, lambda: 0.0)[0].poll(lambda _: None)


def test_a_plain_machine_has_only_a_host_and_no_link():
    assert (place().origin(), place().public_url()) == (Origin(HOST), None)


def test_the_pods_object_gives_what_the_settings_dont(cluster):
    plain = place(kubernetes_container=CONTAINER, pod=POD)
    told = place(kubernetes_container=CONTAINER, pod=POD, node="n", workload="w", pod_ip="fd00::7")
    assert (plain.origin(), plain.public_url()) == (Origin(HOST, NAMESPACE, POD), None)
    for each in (plain, told):
        read_pod(each)
    assert (plain.origin(), plain.public_url()) == (
        Origin(HOST, NAMESPACE, POD, "gpu-3", "vllm"),
        "http://10.1.2.3:9877",
    )
    assert (told.origin(), told.public_url()) == (Origin(HOST, NAMESPACE, POD, "n", "w"), "http://[fd00::7]:9877")


def test_a_refused_api_leaves_what_the_pod_knows_of_itself(cluster):
    found = place(kubernetes_container=CONTAINER, node="gpu-3")
    assert found.origin().workload is None
    cluster.token = "another"
    with pytest.raises(Unavailable):
        read_pod(found)
    assert found.origin() == Origin(HOST, NAMESPACE, HOST, "gpu-3", "chat")


def test_a_pod_is_named_without_the_api_too(cluster):
    assert place().origin() == Origin(HOST, NAMESPACE, HOST, None, "chat")
    (cluster.account / "namespace").unlink()
    assert place(node=HOST).origin() == Origin(HOST, node=HOST)
    assert cluster.requests == []


@pytest.mark.parametrize(
    ("template", "url"),
    [
        ("https://ops.test/a%20b/", "https://ops.test/a%20b/"),
        ("https://ops.test/{namespace}/{pod}:{port}/{workload}", "https://ops.test/serving/vllm-0:9877/a%2Fb%3F"),
        ("http://{address}:30080/{host}", f"http://[fd00::7]:30080/{HOST}"),
        ("http://{node}", None),
    ],
)
def test_a_template_is_filled_or_gives_no_link(template, url):
    assert (
        place(public_url=template, pod=POD, namespace=NAMESPACE, workload="a/b?", pod_ip="fd00::7").public_url() == url
    )


def test_the_daemon_loads_no_code_for_kubernetes_until_it_needs_it():
    code = "import sys, oomwatch.daemon.supervised; sys.exit('oomwatch.sources.kubernetes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

import io
import time
from contextlib import closing

import pytest

from oomwatch.daemon.pod_events import pod_events
from oomwatch.notify import notifier as notifier_module
from oomwatch.notify import schedule
from oomwatch.notify.notifier import Notifier
from oomwatch.records.batch import Batch
from oomwatch.records.incident import Repeat
from oomwatch.records.postmortem import PostMortem
from oomwatch.sources.kubernetes import WatchedPod
from oomwatch.sources.kubernetes.pod import read_pod
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.daemon import eventually
from tests.support.kubernetes import CONTAINER, NAMESPACE, POD, UID, FakeCluster


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(notifier_module, "FILE_FORMATS", {})
    with FakeCluster(tmp_path) as cluster:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        yield cluster


@pytest.fixture
def pod(cluster):
    pod = WatchedPod(NAMESPACE, POD, CONTAINER)
    pod.shared.view = read_pod(cluster.pod(), CONTAINER, 0)
    return pod


@pytest.fixture
def err():
    return io.StringIO()


@pytest.fixture
def announce(tmp_path, pod, err):
    def announce(id, **fields):
        report = PostMortem(reports.incident(id=id, time=time.time(), **fields))
        store.write(Batch(reports=[report]))
        notifier.publish(report, first=True)

    with (
        Store.open(tmp_path / "data") as store,
        closing(Notifier(store, receivers=[pod_events(pod)], out=None, err=err)) as notifier,
    ):
        yield announce


def tries(cluster):
    return [resource for resource, _ in cluster.requests].count("create events")


def test_a_crash_loop_makes_one_event_and_another_failure_a_second(cluster, announce):
    announce("a0")
    eventually(lambda: cluster.events)
    for number in range(1, 20):
        announce(f"a{number}")
    announce("b", fingerprint="other", cause="killed", repeat=Repeat(3, reports.START))
    eventually(lambda: len(cluster.events) > 1)
    first, second = cluster.events
    assert (first["reason"], first["involvedObject"]["uid"]) == ("VLLMOutOfMemory", UID)
    assert (second["reason"], second["count"], second["firstTimestamp"]) == ("VLLMFailed", 3, "2026-05-28T20:26:40Z")


def test_a_refusal_is_said_once_with_its_remedy(cluster, announce, err):
    cluster.faults["create events"] = 403
    for number, id in enumerate("ab", 1):
        announce(id, fingerprint=id)
        eventually(lambda: tries(cluster) == number * schedule.MAX_REFUSALS)  # noqa: B023
    cluster.faults.clear()
    announce("c", fingerprint="c")
    eventually(lambda: "delivering again" in err.getvalue())
    [refusal, _] = [line for line in err.getvalue().splitlines() if "Kubernetes Events" in line]
    assert "to create events in namespace serving" in refusal and "--events" in refusal


def test_an_event_waits_for_the_pods_uid(cluster, pod, announce, err):
    view, pod.shared.view = pod.shared.view, None
    announce("a")
    eventually(lambda: "uid is unknown" in err.getvalue())
    assert tries(cluster) == 0
    pod.shared.view = view
    eventually(lambda: cluster.events)


def test_a_second_try_makes_no_second_event(cluster, pod):
    send = pod_events(pod).send
    assert [send(reports.incident(), None, 1) for _ in range(2)] == [None, None]
    assert (tries(cluster), len(cluster.events)) == (2, 1)

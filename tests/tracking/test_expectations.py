"""What a simulated server is meant to do and to have."""

import pytest

from oomwatch.records.launch import Launch
from oomwatch.records.observation import PodSurvey
from oomwatch.records.units import GIB
from oomwatch.tracking.expectations import budget_bytes
from tests.support import vllm_log
from tests.support.analysis import Scripted

SHARE = "--gpu-memory-utilization"


def state(server):
    snapshot = server.second(20).snapshot()
    return snapshot.phase, snapshot.should_serve


def test_a_server_should_serve_even_after_an_orderly_stop():
    assert state(Scripted().serve().log(vllm_log.shutdown()).exit(status=0)) == ("down", True)


@pytest.mark.parametrize("fails", [False, True])
def test_a_job_may_end_but_not_fail(fails):
    job = Scripted()
    job.argv = ["python", "batch.py"]
    job.second().log(vllm_log.lines("Initializing a V1 LLM engine (v0.11.0) with config: model='example/model'"))
    job.second(5).log(vllm_log.prefill_oom() if fails else "")
    assert state(job.exit(status=int(fails))) == ("down", fails)


def test_a_headless_worker_leaves_serving_to_its_leader():
    worker = Scripted()
    worker.argv.append("--headless")
    assert not state(worker)[1]
    assert state(worker.exit(status=1)) == ("down", False)


@pytest.mark.parametrize("restarts", [0, 3])
def test_a_pod_may_wait_for_its_first_start_only(restarts):
    pod = Scripted()
    pod.server = None
    pod.observe(PodSurvey(0, pod.argv, restarts=restarts))
    assert state(pod) == ("down", restarts > 0)
    assert state(pod.restart()) == ("load", True)


@pytest.mark.parametrize(
    ("version", "flags", "budget"),
    [
        ("0.19.0", {}, 900),
        ("0.35.0", {SHARE: "0.45"}, 450),
        pytest.param("0.35.0", {}, None, id="it takes what is free"),
        pytest.param("0.8.5", {SHARE: "0.9"}, None, id="the share covers the neighbours too"),
        pytest.param(
            "0.19.0", {"--kv-cache-memory-bytes": "5"}, 900, id="a pinned pool still needs the share to start"
        ),
    ],
)
def test_the_budget_is_what_neighbours_must_leave(version, flags, budget):
    assert budget_bytes(Launch(version, "V1", flags=flags, flags_complete=True), 1000) == budget


def test_a_sleeping_server_has_lent_its_budget():
    server = Scripted()
    server.argv += [SHARE, "0.5"]
    assert server.serve(11 * GIB).snapshot().gpus[0].budget_bytes == 12 * GIB
    assert server.second(3, asleep=True).snapshot().gpus[0].budget_bytes is None

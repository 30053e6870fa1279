import pytest

from oomwatch.records.case import Trend
from oomwatch.records.failure import Allocation, Failure, Figures
from oomwatch.records.machine import HostProcess, HostState, StaleFile
from tests.support.made_cases import advised, diagnosed, gib, launch, new_values, oom


def died(status):
    return Failure("process_died", "", figures=Figures(exit_status=status))


def test_an_oom_kill_asks_for_a_higher_limit():
    incident = diagnosed(Failure("host_oom_kill", "OOMKilled"), launch(), host=HostState(cgroup_limit_bytes=gib(16)))
    assert (incident.cause, incident.confidence) == ("host_memory", "high")
    assert "try 24 GiB" in incident.fixes[0].why
    assert not any(change.startswith("--") for change in advised(incident))


def test_only_v0_gives_up_its_swap_space():
    assert "--swap-space:down" in advised(diagnosed(Failure("host_oom_kill", ""), launch(version="0.6.3")))
    assert "--swap-space:down" not in advised(diagnosed(Failure("host_oom_kill", ""), launch(version="0.12.0")))


def test_a_refused_swap_space():
    incident = diagnosed(
        Failure("swap_space_too_large", "", figures=Figures(swap_bytes=gib(4))), launch(version="0.9.2")
    )
    assert (incident.cause, incident.phase) == ("host_memory", "load")
    assert incident.fixes[0].command == "vllm serve org/model --swap-space 0"


def test_a_cache_error_without_sizes_points_to_pinned_host_memory():
    where = "vllm/worker/cache_engine.py:_allocate_kv_cache"
    assert diagnosed(oom(where, message="CUDA error: out of memory", allocation=None)).cause == "host_memory"
    assert diagnosed(oom(where)).cause == "utilization_too_high"


def test_on_the_cpu_the_utilization_is_a_share_of_host_ram():
    figures = Allocation(total_bytes=gib(32), free_bytes=gib(20))
    failure = Failure("free_memory_check", "less than desired CPU memory utilization", allocation=figures)
    incident = diagnosed(failure, launch(version="0.32.0"))
    assert incident.cause == "host_memory" and incident.ledger.total_bytes is None
    assert new_values(incident.fixes[0]) == {"--gpu-memory-utilization": 0.5}


@pytest.mark.parametrize(
    ("status", "host", "cause"),
    [
        (-9, None, "killed"),
        (137, HostState(tree_bytes=gib(15.8), cgroup_limit_bytes=gib(16)), "host_memory"),
        (137, HostState(tree_bytes=gib(4), cgroup_used_bytes=gib(16), cgroup_limit_bytes=gib(16)), "killed"),
        (137, HostState(gib(4), gib(16), gib(16), cgroup_unreclaimable_bytes=gib(5)), "killed"),
        (137, HostState(gib(4), gib(16), gib(16), cgroup_unreclaimable_bytes=gib(15.8)), "host_memory"),
        (-11, HostState(tree_bytes=gib(15.8), cgroup_limit_bytes=gib(16)), "killed"),
        (-7, None, "shared_memory"),
        (-7, HostState(shm_used_bytes=0, shm_total_bytes=gib(8)), "killed"),
        (None, None, "killed"),
    ],
)
def test_a_silent_death_is_memory_only_with_evidence(status, host, cause):
    incident = diagnosed(died(status), host=host)
    assert incident.cause == cause and incident.confidence != "high"
    assert bool(incident.fixes) == (cause != "killed")


def test_a_host_creep_is_a_leak_only_where_memory_ended_the_process():
    trends = [Trend("host", gib(4) / 86400, 86400)]
    assert diagnosed(Failure("host_oom_kill", ""), trends=trends).cause == "memory_leak"
    assert diagnosed(died(-15), trends=trends).cause == "killed"


def test_a_kill_without_creep_names_the_largest_process():
    host = HostState(processes=[HostProcess(9, "VLLM::Worker_TP1", gib(12), gib(30), gib(0.1))])
    summary = diagnosed(Failure("host_oom_kill", ""), host=host).summary
    assert "The largest process was VLLM::Worker_TP1, with 12 GiB of anonymous memory." in summary


@pytest.mark.parametrize("kind", ["host_oom_kill", "shared_memory"])
def test_stale_files_count_and_a_doubt_is_told(kind):
    files = [StaleFile("/dev/shm/vllm_offload_1.mmap", gib(16))]
    incident = diagnosed(Failure(kind, ""), host=HostState(stale_files=files, stale_bytes=gib(16)))
    assert "An earlier vLLM left 16 GiB" in incident.summary
    incident = diagnosed(Failure(kind, ""), host=HostState(shm_used_bytes=1, unknown={"stale_bytes": "in doubt"}))
    assert "earlier" not in incident.summary and any("in doubt" in gap.what for gap in incident.not_observed)


def test_a_growing_shm_is_told_where_it_ran_full():
    incident = diagnosed(Failure("shared_memory", ""), trends=[Trend("shm", gib(1) / 1800, 1800)])
    assert incident.cause == "shared_memory" and "Use of /dev/shm had risen by 1 GiB in 30 min." in incident.summary


def test_nccl_can_do_without_shared_memory_and_vllms_queue_cannot():
    assert "env:NCCL_SHM_DISABLE:set" in advised(diagnosed(Failure("shared_memory", "/dev/shm/nccl-abc")))
    assert advised(diagnosed(Failure("shared_memory", "Insufficient space"))) == {"action:raise_shm:None"}


@pytest.mark.parametrize(
    ("serving", "phase", "words"), [(False, "load", "slow start"), (True, "unknown", "not a lack")]
)
def test_a_probe_kill_is_not_memory_and_says_so(serving, phase, words):
    incident = diagnosed(Failure("probe_kill", "Liveness probe failed", serving=serving))
    assert (incident.cause, incident.phase) == ("not_memory", phase)
    assert words in incident.summary and "startupProbe" in incident.fixes[0].why


def test_another_error_is_quoted_and_gets_no_fix():
    incident = diagnosed(Failure("other_error", "ValueError: 32 heads can't be split 3 ways"))
    assert (incident.cause, incident.confidence, incident.fixes) == ("not_memory", "high", [])
    assert "32 heads can't be split 3 ways" in incident.summary


def test_a_wrapper_alone_rules_nothing_out():
    incident = diagnosed(Failure("other_error", "Engine core initialization failed. See root cause above."))
    assert incident.confidence == "low" and incident.not_observed

import pytest

from oomwatch.records.case import Trend
from oomwatch.records.failure import Allocation, FailedStep, Failure, Figures
from oomwatch.records.machine import GpuProcess, GpuState
from tests.support.made_cases import (
    BUSY_LOOP,
    SHAPE_7B,
    WORKER,
    advised,
    allocation,
    diagnosed,
    gib,
    launch,
    memory,
    new_values,
    oom,
    started,
)


def refusal(free, total=24):
    return Failure("free_memory_check", "", allocation=Allocation(total_bytes=gib(total), free_bytes=gib(free)))


def gpu_with(size, owner="other", used=23.9):
    processes = [GpuProcess(7, "vllm", "VLLM::EngineCore", gib(used - size)), GpuProcess(42, owner, "train", gib(size))]
    return GpuState(0, total_bytes=gib(24), used_bytes=gib(used), other_bytes=gib(size), processes=processes)


def test_a_desktop_asks_for_a_lower_utilization_that_passes_the_check():
    incident = diagnosed(refusal(free=21.2), launch())
    assert (incident.cause, incident.phase, incident.stage) == ("utilization_too_high", "load", "init")
    assert 0.8 <= new_values(incident.fixes[0])["--gpu-memory-utilization"] < 21.2 / 24


def test_more_than_a_desktop_is_another_process():
    incident = diagnosed(refusal(free=20.8), launch())
    assert incident.cause == "other_process"
    assert new_values(incident.fixes[0]) == {"action:free_gpu": None}


def test_a_small_leftover_worker_is_named():
    incident = diagnosed(refusal(free=21.2), launch(), gpus=[gpu_with(2.3, "leftover", used=2.8)], live=True)
    assert incident.cause == "other_process"
    assert "a leftover vLLM process (PID 42, 2.3 GiB)" in incident.summary
    assert incident.fixes[0].why.startswith("stopping PID 42, or moving")


def test_a_pid_is_not_promised_memory_that_unlisted_processes_hold():
    gpu = gpu_with(10, used=10.5)
    gpu.processes[1] = GpuProcess(42, "other", "train", gib(2))
    incident = diagnosed(refusal(free=13.5), launch(), gpus=[gpu], live=True)
    assert incident.fixes[0].why.startswith("stopping the other processes")


@pytest.mark.parametrize(("free", "other_change"), [(12, "--quantization"), (18, "--max-model-len")])
def test_sharing_the_gpu_takes_more_than_a_lower_utilization(free, other_change):
    freeing, *sharing = map(new_values, diagnosed(refusal(free), launch("--max-model-len 32768"), shape=SHAPE_7B).fixes)
    assert freeing == {"action:free_gpu": None} and any(other_change in fix for fix in sharing)
    assert all(len(fix) > 1 and fix["--gpu-memory-utilization"] < free / 24 for fix in sharing)


def test_a_refusal_without_figures_gives_a_direction():
    incident = diagnosed(Failure("free_memory_check", ""))
    assert incident.confidence == "low"
    assert incident.fixes[0].changes[0].direction == "down" and incident.fixes[0].command is None


def test_a_large_neighbour_wins_over_the_work_that_failed():
    incident = diagnosed(oom(BUSY_LOOP, allocation=allocation(others=5), step=FailedStep(1, 2048)))
    assert (incident.cause, incident.phase) == ("other_process", "prefill")
    assert "5 GiB of this GPU's 24 GiB" in incident.summary


def test_a_small_neighbour_is_only_a_later_fix():
    incident = diagnosed(oom(BUSY_LOOP, allocation=allocation(others=0.8), step=FailedStep(1, 2048)))
    assert incident.cause == "prefill_activations"
    assert "action:free_gpu:None" in advised(incident)


def test_live_a_neighbour_that_took_most_of_the_headroom_is_the_cause():
    failure = oom(BUSY_LOOP, allocation=allocation(others=1.6), step=FailedStep(1, 2048))
    incident = diagnosed(failure, launch(), started(), gpus=[gpu_with(1.6)], live=True)
    assert incident.cause == "other_process"
    assert any(line.source == "nvml" and "PID 42" in line.text for line in incident.evidence)


def test_a_growing_neighbour_is_the_cause():
    failure = oom(BUSY_LOOP, allocation=allocation(others=1.1))
    assert diagnosed(failure, trends=[Trend("neighbour", 1e6, 600)], live=True).cause == "other_process"


def test_a_fix_beside_a_growing_neighbour_says_what_it_assumes():
    failure, state = oom(BUSY_LOOP, allocation=allocation(others=1.6)), {"gpus": [gpu_with(1.6)], "live": True}
    for trends in ([], [Trend("neighbour", 1e6, 600)]):
        freeing, sharing, *_ = diagnosed(failure, launch(), started(), trends=trends, **state).fixes
        assert "stops growing" not in freeing.cost and ("stops growing" in sharing.cost) == bool(trends)


@pytest.mark.parametrize("logged", [None, started(total=80, kv_pool=58, free_at_start=79.5)])
def test_an_extensible_pool_is_no_neighbour(logged):
    figures = Allocation(0, gib(0.9), gib(80), gib(1), None, [(7, gib(79))], gib(19), gib(0.4), allowed_bytes=gib(19.6))
    incident = diagnosed(oom(BUSY_LOOP, allocation=figures, step=FailedStep(1, 8000)), launch(version="0.35.0"), logged)
    assert incident.cause == "prefill_activations" and not incident.ledger.other_processes_bytes


def test_on_a_gpu_shared_by_plan_the_work_is_the_cause():
    failure = oom(BUSY_LOOP, "r.py:_get_prompt_logprobs_dict", allocation=allocation(others=6))
    assert diagnosed(failure, launch("--gpu-memory-utilization 0.5")).cause == "logprobs"


def test_a_gpu_that_is_full_before_anything_loaded():
    incident = diagnosed(oom(f"{WORKER}:init_device", allocation=None))
    assert (incident.cause, incident.confidence) == ("other_process", "medium")


def test_a_disturbed_profile():
    incident = diagnosed(Failure("profiling_disturbed", ""))
    assert (incident.cause, incident.stage) == ("other_process", "profile")


def test_only_versions_that_charge_neighbours_to_the_pool_blame_them_for_an_empty_one():
    def cause(version):
        logged = memory(total=24, weights=14, kv_pool=-1)
        return diagnosed(Failure("no_kv_blocks", ""), launch(version=version), logged, gpus=[gpu_with(7)]).cause

    assert (cause("0.8.5"), cause("0.35.0"), cause("0.7.3")) == ("other_process", "other_process", "no_kv_budget")


@pytest.mark.parametrize(("second_check", "cause"), [(True, "other_process"), (False, "context_exceeds_kv")])
def test_a_neighbour_shrinks_only_the_final_size_of_an_extensible_pool(second_check, cause):
    logged = memory(total=24, weights=14.2, kv_pool=0.5)
    logged.pool_committed = second_check
    failure = Failure("context_too_long", "", figures=Figures(gib(1.75), gib(0.5), 9000))
    assert diagnosed(failure, launch(version="0.35.0"), logged, gpus=[gpu_with(7)]).cause == cause


def test_non_torch_memory_beyond_any_context_is_a_neighbour():
    def cause(non_torch):
        return diagnosed(Failure("no_kv_blocks", ""), memory=memory(total=80, non_torch=non_torch, kv_pool=-3)).cause

    assert (cause(50), cause(5)) == ("other_process", "no_kv_budget")

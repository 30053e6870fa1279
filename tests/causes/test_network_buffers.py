"""vLLM's own network buffers lie outside PyTorch, as a neighbour's memory does."""

import pytest

from oomwatch.records.failure import Allocation, Failure
from oomwatch.records.machine import GpuProcess, GpuState
from tests.support.made_cases import BUSY_LOOP, MODEL_FORWARD, diagnosed, gib, launch, memory, oom

TWO_NODES = "-tp 16 --nnodes 2 --master-addr head --gpu-memory-utilization 0.95"
DEEP_EP = "-dp 8 --enable-expert-parallel --all2all-backend deepep_low_latency"
NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""


def refusal(held):
    return Failure("free_memory_check", "", allocation=Allocation(total_bytes=gib(80), free_bytes=gib(80 - held)))


def watched(own, other=0, unlisted=0):
    processes = [
        GpuProcess(7, "vllm", "VLLM::Worker", gib(own)),
        *[GpuProcess(42, "other", "train", gib(other))] * bool(other),
    ]
    sizes = map(gib, (80, own + other + unlisted, own, other, unlisted))
    return {"gpus": [GpuState(0, "GPU-0", "H100", *sizes, processes=processes)], "live": True}


@pytest.mark.parametrize(
    ("flags", "held", "seen", "verdict"),
    [
        (TWO_NODES, 7, {}, ("utilization_too_high", "medium")),
        (TWO_NODES, 30, {}, ("other_process", "high")),
        (TWO_NODES, 7, watched(2, other=5), ("other_process", "high")),
        ("-tp 2", 12, watched(12), ("utilization_too_high", "high")),
        ("-tp 2", 12, watched(2, unlisted=10), ("other_process", "high")),
        # One GPU has no communicator, and NIXL starts after the check.
        (NIXL, 7, {}, ("other_process", "high")),
    ],
)
def test_what_is_held_before_the_weights(flags, held, seen, verdict):
    incident = diagnosed(refusal(held), launch(flags), **seen)
    assert (incident.cause, incident.confidence) == verdict
    assert (incident.fixes[0].changes[0].name == "action:free_gpu") == (incident.cause == "other_process")


@pytest.mark.parametrize(
    ("flags", "non_torch", "seen", "cause"),
    [
        (DEEP_EP, 14, {}, "no_kv_budget"),
        (DEEP_EP, 30, {}, "other_process"),
        (DEEP_EP, 14, watched(60, other=12), "other_process"),
        ("", 14, {}, "other_process"),
        ("", 14, watched(74), "no_kv_budget"),
    ],
)
def test_what_the_profile_charges_outside_pytorch(flags, non_torch, seen, cause):
    logged = memory(total=80, weights=74 - non_torch, activation=2, non_torch=non_torch, kv_pool=-4)
    incident = diagnosed(Failure("no_kv_blocks", ""), launch(flags), logged, **seen)
    assert incident.cause == cause
    assert ("own buffers for DeepEP" in incident.summary) == (flags == DEEP_EP and cause == "no_kv_budget")


@pytest.mark.parametrize(("flags", "is_neighbour"), [(DEEP_EP, False), (NIXL, False), (TWO_NODES, False), ("", True)])
def test_what_lies_outside_pytorch_when_an_error_lists_no_process(flags, is_neighbour):
    sizes = {"requested": 2, "total": 80, "free": 1, "torch_allocated": 64, "torch_unallocated": 0.1}
    failure = oom(BUSY_LOOP, MODEL_FORWARD, allocation=Allocation(**{f"{k}_bytes": gib(v) for k, v in sizes.items()}))
    assert (diagnosed(failure, launch(flags)).cause == "other_process") == is_neighbour

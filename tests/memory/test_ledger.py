import pytest

from oomwatch.memory.holders import others_in
from oomwatch.memory.ledger import build_ledger
from oomwatch.records.failure import Allocation
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.machine import GpuProcess, GpuState
from tests.support.made_cases import allocation, gib, launch, memory, started


def gpu(used, total=24, others=None):
    return GpuState(3, "GPU-abc", total_bytes=gib(total), used_bytes=gib(used), other_bytes=gib(others))


def in_gib(ledger):
    """The known parts, after checking what holds of every ledger."""
    known = {part: size for part in LEDGER_PARTS if (size := getattr(ledger, part)) is not None}
    assert ledger.total_bytes in (None, sum(known.values())) and min(known.values(), default=0) >= 0
    assert known.keys() <= ledger.basis.keys() and set(LEDGER_PARTS) - known.keys() <= ledger.unknown.keys()
    return {part.removesuffix("_bytes"): round(size / 2**30, 2) for part, size in known.items()}


def test_a_complete_log_leaves_an_estimated_headroom():
    ledger = build_ledger(launch(), started())
    expected = {"weights": 14.2, "kv_pool": 6, "cuda_graph": 0.6, "context": 0.5, "non_torch": 0.1, "activation": 1.3}
    assert in_gib(ledger) == expected | {"headroom": 1.3}
    assert [part for part, basis in ledger.basis.items() if basis == "estimated"] == ["headroom_bytes"]


def test_without_the_profiles_line_the_peak_is_the_budgets_remainder():
    ledger = build_ledger(launch(), memory(total=24, weights=14.2, kv_pool=6))
    assert in_gib(ledger)["activation"] == 1.4 and ledger.basis["activation_bytes"] == "estimated"


def test_live_the_worst_peak_sets_the_headroom():
    ledger = build_ledger(launch(), started(), gpu(22.8, others=0.4), gib(23.5))
    parts = in_gib(ledger)
    assert (parts["headroom"], parts["other_processes"], ledger.gpu, ledger.uuid) == (0.5, 0.4, 3, "GPU-abc")
    assert ledger.basis["headroom_bytes"] == "measured"


def test_live_without_a_log_nothing_is_invented():
    assert in_gib(build_ledger(Launch(), StartupMemory(), gpu(22, others=1))) == {
        "other_processes": 1,
        "unattributed": 21,
        "headroom": 2,
    }


def test_an_idle_servers_profiled_peak_comes_out_of_the_headroom():
    parts = in_gib(build_ledger(launch(), started(), gpu(21.9)))
    assert (parts["activation"], parts["kv_pool"], parts["headroom"]) == (1.3, 6, 1.3)


@pytest.mark.parametrize("free", [0.1 * tenth for tenth in range(0, 240, 7)])
def test_at_a_failure_a_measured_part_is_whole_or_unknown_and_no_estimate_is_nothing(free):
    logged = started()
    logged.free_at_start_bytes = None
    ledger = build_ledger(launch(), logged, allocation=Allocation(total_bytes=gib(24), free_bytes=gib(free)))
    assert in_gib(ledger)["headroom"] == round(free, 2) and ledger.context_bytes != 0
    for part in ("weights_bytes", "kv_pool_bytes", "activation_bytes"):
        size = getattr(ledger, part)
        assert size == pytest.approx(getattr(logged, part), abs=gib(0.02)) or "measured at" in ledger.unknown[part]


def test_a_pool_that_was_only_planned_is_in_no_ledger():
    ledger = build_ledger(launch(), started(), gpu(16.9), allocation=Allocation(), pool_allocated=False)
    assert (in_gib(ledger)["activation"], ledger.kv_pool_bytes, ledger.kv_tokens) == (1.3, None, None)
    assert ledger.unknown["kv_pool_bytes"].endswith("it had planned 6 GiB")


def test_a_reading_from_before_the_pool_is_no_headroom():
    ledger = build_ledger(launch(), started(), gpu(0.3))
    assert in_gib(ledger)["headroom"] == 1.3 and ledger.basis["headroom_bytes"] == "estimated"


def test_the_log_of_a_larger_gpu_is_set_aside():
    ledger = build_ledger(launch(), memory(weights=15, kv_pool=55), gpu(20))
    assert in_gib(ledger) == {"unattributed": 20, "headroom": 4}
    assert "another" in ledger.unknown["weights_bytes"]


def test_a_failed_allocation_beats_a_pasted_reading():
    parts = in_gib(build_ledger(launch(), started(), gpu(0.3, others=0), allocation=allocation(others=0.9)))
    assert (parts["headroom"], parts["other_processes"]) == (0.1, 0.9)


def test_an_overdrawn_pool_is_empty():
    assert in_gib(build_ledger(launch(), started(kv_pool=-2)))["kv_pool"] == 0


def test_the_cpu_backend_ignores_a_gpu_that_it_does_not_use():
    ledger = build_ledger(launch(platform="cpu"), memory(2592, total=23.5, kv_pool=0.11), gpu(5))
    assert (in_gib(ledger), ledger.total_bytes, ledger.kv_tokens) == ({"kv_pool": 0.11}, None, 2592)


def test_blocks_become_tokens():
    assert build_ledger(launch("--block-size 32"), StartupMemory(kv_blocks=100)).kv_tokens == 3200


@pytest.mark.parametrize(
    ("own", "listed", "in_torch", "others"),
    [
        (20, [3.9], 19, 3.9),
        (None, [23.9], 23, 0),  # itself, under its host PID
        (None, [3.9, 20], 19, 3.9),
        (None, [18, 5.9], 5, 18),
        (None, [18], 5, 18),  # only the neighbour is visible
        (None, [], 10, 13.4),
        (None, [], 21, None),
        (2**34, [], 21, None),  # WSL
        (None, [20, 3.9], None, 3.9),
    ],
)
def test_others_are_told_from_the_failing_process(own, listed, in_torch, others):
    processes = [(pid, gib(size)) for pid, size in enumerate(listed)]
    found = others_in(Allocation(0, 1, gib(24), gib(0.1), gib(own), processes, gib(in_torch)), gib(0.5))
    assert (found and round(found[0] / 2**30, 1)) == others


def test_a_line_that_vllm_never_prints_with_these_flags_is_not_called_missing():
    unknown = build_ledger(launch("--enforce-eager --kv-cache-memory-bytes 1G"), memory(total=24, weights=14)).unknown
    assert not any("seen" in unknown[part] for part in ("cuda_graph_bytes", "non_torch_bytes", "activation_bytes"))


@pytest.mark.parametrize(("flags", "is_own"), [("-tp 2", False), ("-tp 2 --nnodes 2", True)])
def test_network_buffers_across_nodes_are_no_neighbour(flags, is_own):
    at_start = build_ledger(launch(flags), memory(total=80, free_at_start=73))
    assert (at_start.context_bytes == gib(7), at_start.other_processes_bytes is None) == (is_own, is_own)
    failed = Allocation(0, 1, gib(80), gib(0.1), None, [], gib(68))
    assert (build_ledger(launch(flags), memory(), allocation=failed).other_processes_bytes is None) == is_own


@pytest.mark.parametrize(("owner", "others"), [("vllm", 0), ("other", 4)])
def test_another_rank_on_this_gpu_is_no_neighbour(owner, others):
    failed = Allocation(0, 1, gib(24), gib(0.125), gib(19.875), [(12, gib(4))], gib(19))
    gpu = GpuState(0, processes=[GpuProcess(12, owner)])
    assert build_ledger(launch("-tp 2"), memory(), gpu, allocation=failed).other_processes_bytes == gib(others)

from dataclasses import replace

import pytest

from oomwatch.engine import budget
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.units import GIB

LEDGER = Ledger(
    total_bytes=100 * GIB,
    weights_bytes=30 * GIB,
    activation_bytes=8 * GIB,
    non_torch_bytes=2 * GIB,
    context_bytes=1 * GIB,
    cuda_graph_bytes=3 * GIB,
    other_processes_bytes=5 * GIB,
)


def rules(version, **more):
    return budget.budget_rules(Launch(version=version, flags_complete=True, **more))


@pytest.mark.parametrize(
    ("version", "pool_gib", "free_check"),
    [
        ("0.6.3", 35, False),
        ("0.6.4", 29, False),
        ("0.7.3", 35, False),
        ("0.9.0", 29, False),
        ("0.9.1", 35, True),
        ("0.19.0", 35, True),
        ("0.20.0", 32, True),
        ("0.34.0", 32, False),
    ],
)
def test_each_versions_formula(version, pool_gib, free_check):
    assert budget.pool_for_utilization(rules(version), LEDGER, 0.75) == pool_gib * GIB
    assert budget.inside_bytes(rules(version), LEDGER) + budget.outside_bytes(rules(version), LEDGER) == 49 * GIB
    assert rules(version).free_check is free_check


def test_the_graph_estimate_follows_its_variable():
    variable = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"
    assert rules("0.19.0", env={variable: "1"}).graphs_inside
    assert not rules("0.24.0", env={variable: "0"}).graphs_inside


def test_the_extensible_cache_keeps_its_margin_and_yields_to_neighbours():
    pool = budget.pool_for_utilization(rules("0.35.0"), LEDGER, 1.0)
    assert budget.headroom_for_pool(rules("0.35.0"), LEDGER, pool) == 6 * GIB
    alone = replace(LEDGER, other_processes_bytes=0)
    assert budget.pool_for_utilization(rules("0.35.0"), alone, 1.0) == pool + 5 * GIB


def test_pinning_turns_the_extensible_cache_off_and_the_free_check_on():
    pinned = rules("0.35.0", flags={"--kv-cache-memory-bytes": "4G"})
    assert (pinned.pinned, pinned.extensible, pinned.free_check) == (True, False, True)

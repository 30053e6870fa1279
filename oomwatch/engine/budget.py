"""How each version of vLLM turns `--gpu-memory-utilization` into a KV pool.

The functions take a Ledger and count its unknown parts as nothing, so their answers are upper limits on the pool
where parts are missing.
"""

import math
from dataclasses import dataclass

from oomwatch.engine.flags import effective, effective_bool
from oomwatch.engine.releases import EXTENSIBLE_POOL, likely_version
from oomwatch.engine.version import engine_of
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.units import GIB

# It sizes the pool of the CPU backend, in GiB.
CPU_POOL = "VLLM_CPU_KVCACHE_SPACE"
# KV_CACHE_NON_TORCH_RESERVE_BYTES in vllm/v1/worker/extensible_kv_cache.py: PyTorch is capped to leave it free.
TORCH_CAP_RESERVE_BYTES = GIB // 2


@dataclass(frozen=True, slots=True)
class BudgetRules:
    """Weights, the profiled peak and non-torch memory are always charged to the budget. The rest depends."""

    context_inside: bool = False
    other_processes_inside: bool = False
    graphs_inside: bool = False
    # Start-up is refused unless total x utilization is free.
    free_check: bool = False
    # The pool is sized last, from what is really free, and a margin is kept.
    extensible: bool = False
    # A flag sets the pool's size, so utilization doesn't, and no saving goes to the pool.
    pinned: bool = False


def budget_rules(launch: Launch) -> BudgetRules:
    version, engine = likely_version(launch), engine_of(launch)
    charges_device = version < (0, 9, 1) if engine == "V1" else version == (0, 6, 4)
    pinned = any(effective(launch, flag) for flag in ("--kv-cache-memory-bytes", "--num-gpu-blocks-override"))
    pinned = pinned or launch.platform == "cpu"
    switched_off = effective_bool(launch, "--enable-extensible-kv-cache") is False
    extensible = version in EXTENSIBLE_POOL and not pinned and not switched_off
    estimate = launch.env.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "1" if version >= (0, 20, 0) else "0")
    return BudgetRules(
        context_inside=charges_device,
        other_processes_inside=charges_device,
        graphs_inside=extensible or (version >= (0, 18, 0) and estimate == "1"),
        free_check=engine != "V0" and version >= (0, 9, 1) and not extensible,
        extensible=extensible,
        pinned=pinned,
    )


def inside_bytes(rules: BudgetRules, ledger: Ledger) -> int:
    """What is charged to total x utilization before the pool gets the rest."""
    always = (ledger.weights_bytes or 0) + (ledger.activation_bytes or 0) + (ledger.non_torch_bytes or 0)
    return always + sum(size or 0 for size, inside in _movable_parts(rules, ledger) if inside)


def outside_bytes(rules: BudgetRules, ledger: Ledger) -> int:
    """What has to fit into total x (1 - utilization)."""
    return sum(size or 0 for size, inside in _movable_parts(rules, ledger) if not inside)


def pool_for_utilization(rules: BudgetRules, ledger: Ledger, utilization: float) -> int | None:
    """The pool in bytes, were it not pinned; negative where the budget is overdrawn. None without a total."""
    if not ledger.total_bytes:
        return None
    budget = math.ceil(ledger.total_bytes * utilization)
    spared = outside_bytes(rules, ledger) + extensible_margin(ledger.activation_bytes or 0) if rules.extensible else 0
    return min(budget, ledger.total_bytes - spared) - inside_bytes(rules, ledger)


def headroom_for_pool(rules: BudgetRules, ledger: Ledger, pool_bytes: int) -> int | None:
    """What stays free at the profiled peak with a pool of this size."""
    if not ledger.total_bytes:
        return None
    return ledger.total_bytes - inside_bytes(rules, ledger) - outside_bytes(rules, ledger) - pool_bytes


def extensible_margin(activation_bytes: int) -> int:
    """What the extensible cache leaves free beyond the profiled peak."""
    return max(GIB, activation_bytes * 3 // 4)


def _movable_parts(rules: BudgetRules, ledger: Ledger) -> list[tuple[int | None, bool]]:
    return [
        (ledger.context_bytes, rules.context_inside),
        (ledger.other_processes_bytes, rules.other_processes_inside),
        (ledger.cuda_graph_bytes, rules.graphs_inside),
    ]

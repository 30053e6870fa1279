"""How each version of vLLM turns `--gpu-memory-utilization` into a KV pool.

The functions take a Ledger and count its unknown parts as nothing, so their answers are upper limits on the pool
where parts are missing. Where the pool is known, `pool_after` needs no other part.
"""

import math
from dataclasses import dataclass

from oomwatch.engine.flags import effective, effective_bool
from oomwatch.engine.version import NEWEST, Version, engine_of, parse_version
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.units import GIB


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
    # False where the version is unknown and these are only the commonest rules.
    certain: bool = True


def budget_rules(launch: Launch) -> BudgetRules:
    known, engine = parse_version(launch.version), engine_of(launch)
    version: Version = known or ((0, 7, 3) if engine == "V0" else (0, 19, 0))
    charges_device = version < (0, 9, 1) if engine == "V1" else version == (0, 6, 4)
    pinned = any(effective(launch, flag) for flag in ("--kv-cache-memory-bytes", "--num-gpu-blocks-override"))
    extensible = (
        version >= (0, 34, 0)
        and not pinned
        and launch.platform != "cpu"
        and effective_bool(launch, "--enable-extensible-kv-cache") is not False
    )
    estimate = launch.env.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "1" if version >= (0, 20, 0) else "0")
    return BudgetRules(
        context_inside=charges_device,
        other_processes_inside=charges_device,
        graphs_inside=extensible or (version >= (0, 18, 0) and estimate == "1"),
        free_check=engine != "V0" and version >= (0, 9, 1) and not extensible,
        extensible=extensible,
        pinned=pinned,
        certain=known is not None and known[:2] <= NEWEST[:2],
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
    return min(budget, _budget_limit(rules, ledger, ledger.total_bytes)) - inside_bytes(rules, ledger)


def utilization_for_pool(rules: BudgetRules, ledger: Ledger, pool_bytes: int) -> float | None:
    """The least utilization that gives this pool, unrounded. Compare it with `highest_utilization`."""
    if not ledger.total_bytes:
        return None
    return (pool_bytes + inside_bytes(rules, ledger)) / ledger.total_bytes


def pool_after(rules: BudgetRules, ledger: Ledger, utilization: float, new_utilization: float) -> int | None:
    """The ledger's own pool, which `utilization` gave, moved to `new_utilization`."""
    if ledger.kv_pool_bytes is None or not ledger.total_bytes:
        return pool_for_utilization(rules, ledger, new_utilization)
    if rules.pinned:
        return ledger.kv_pool_bytes
    before, after = (pool_for_utilization(rules, ledger, share) or 0 for share in (utilization, new_utilization))
    return ledger.kv_pool_bytes + after - before


def headroom_for_pool(rules: BudgetRules, ledger: Ledger, pool_bytes: int) -> int | None:
    """What stays free at the profiled peak with a pool of this size."""
    if not ledger.total_bytes:
        return None
    return ledger.total_bytes - inside_bytes(rules, ledger) - outside_bytes(rules, ledger) - pool_bytes


def highest_utilization(rules: BudgetRules, ledger: Ledger, headroom_bytes: int = 0) -> float | None:
    """The most that passes the free-memory check and leaves `headroom_bytes` at the peak, rounded down to 0.01."""
    if not ledger.total_bytes:
        return None
    budget = ledger.total_bytes - outside_bytes(rules, ledger) - headroom_bytes
    budget = min(budget, _budget_limit(rules, ledger, ledger.total_bytes))
    return max(0, math.floor(100 * budget / ledger.total_bytes + 1e-9)) / 100


def extensible_margin(activation_bytes: int) -> int:
    """What the extensible cache leaves free beyond the profiled peak."""
    return max(GIB, activation_bytes * 3 // 4)


def _budget_limit(rules: BudgetRules, ledger: Ledger, total_bytes: int) -> int:
    if not rules.extensible:
        return total_bytes
    return total_bytes - outside_bytes(rules, ledger) - extensible_margin(ledger.activation_bytes or 0)


def _movable_parts(rules: BudgetRules, ledger: Ledger) -> list[tuple[int | None, bool]]:
    return [
        (ledger.context_bytes, rules.context_inside),
        (ledger.other_processes_bytes, rules.other_processes_inside),
        (ledger.cuda_graph_bytes, rules.graphs_inside),
    ]

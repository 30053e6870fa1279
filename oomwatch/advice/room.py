"""How much memory there is to give to the KV pool, or to take back from it."""

from dataclasses import replace

from oomwatch.engine.budget import highest_utilization
from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.ledger import typical_context_bytes
from oomwatch.records.units import GIB


def ceiling(ctx: FailureContext, reserve: int) -> float | None:
    """The highest utilization, counting a likely size for what hasn't been allocated or logged yet."""
    context = ctx.ledger.context_bytes or typical_context_bytes(ctx.launch, ctx.total)
    ledger = replace(ctx.ledger, cuda_graph_bytes=graph_bytes(ctx), context_bytes=context)
    return highest_utilization(ctx.rules, ledger, reserve)


def reserve_bytes(total: int) -> int:
    """Left free for what the profile doesn't cover."""
    return max(GIB // 4, total // 50)


def measured_room(ctx: FailureContext) -> int | None:
    ledger = ctx.ledger
    if not ctx.point.serving or ledger.basis.get("headroom_bytes") != "measured" or not ctx.total:
        return None
    return max(0, (ledger.headroom_bytes or 0) - reserve_bytes(ctx.total))


def room_for_pinned_pool(ctx: FailureContext) -> int | None:
    if ctx.on_cpu:
        return _host_room(ctx)
    if not ctx.total or ctx.case.memory.weights_bytes is None:
        return measured_room(ctx)
    rooms = (-overdraft(ctx, graph_bytes(ctx)) - reserve_bytes(ctx.total), measured_room(ctx))
    return max(0, min(room for room in rooms if room is not None))


def overdraft(ctx: FailureContext, graphs: int) -> int:
    """By how much the budget, and what lives outside it, exceed the GPU. Negative where they fit, or it isn't known."""
    memory, total, rules = ctx.case.memory, ctx.total or 0, ctx.rules
    if not total:
        return 0
    context, others = typical_context_bytes(ctx.launch, total), ctx.ledger.other_processes_bytes or 0
    held = max(context + others, total - (memory.free_at_start_bytes or total))
    if rules.pinned:
        # A pinned pool skips the profile, so its peak may not have been logged.
        peak = total // 20 if memory.activation_bytes is None else memory.activation_bytes
        pool = memory.kv_pool_bytes or ctx.ledger.kv_pool_bytes
        parts = (memory.weights_bytes, pool, memory.non_torch_bytes, peak, graphs, held)
        return sum(size or 0 for size in parts) - total
    if rules.extensible:
        return 0
    outside = (0 if rules.context_inside else held) + (0 if rules.graphs_inside else graphs)
    return round((ctx.likely_utilization or 0) * total) + outside - total


def graph_bytes(ctx: FailureContext) -> int:
    memory = ctx.case.memory
    if ctx.switch("--enforce-eager"):
        return 0
    if logged := memory.cuda_graph_bytes or memory.cuda_graph_estimate_bytes:
        return logged
    if rank := expected(ctx):
        return rank.parts.cuda_graph.size + rank.parts.cuda_graph.error
    return max(GIB // 4, (ctx.total or 0) // 50)


def _host_room(ctx: FailureContext) -> int | None:
    """Half of what the host, or the cgroup, has left."""
    host = ctx.case.host
    if host is None:
        return None
    limited = (host.cgroup_limit_bytes or 0) - (host.tree_bytes or host.cgroup_used_bytes or 0)
    rooms = (host.available_bytes, limited if host.cgroup_limit_bytes else None)
    return min((max(0, room) // 2 for room in rooms if room is not None), default=None)

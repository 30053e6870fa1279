"""How much memory there is to give to the KV pool, or to take back from it."""

from dataclasses import replace

from oomwatch.engine.budget import highest_utilization
from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import Scene
from oomwatch.memory.ledger import typical_context_bytes
from oomwatch.records.units import GIB


def ceiling(scene: Scene, reserve: int) -> float | None:
    """The highest utilization, counting a likely size for what hasn't been allocated or logged yet."""
    context = scene.ledger.context_bytes or typical_context_bytes(scene.launch, scene.total)
    ledger = replace(scene.ledger, cuda_graph_bytes=graph_bytes(scene), context_bytes=context)
    return highest_utilization(scene.rules, ledger, reserve)


def reserve_bytes(total: int) -> int:
    """Left free for what the profile doesn't cover."""
    return max(GIB // 4, total // 50)


def measured_room(scene: Scene) -> int | None:
    ledger = scene.ledger
    if not scene.place.serving or ledger.basis.get("headroom_bytes") != "measured" or not scene.total:
        return None
    return max(0, (ledger.headroom_bytes or 0) - reserve_bytes(scene.total))


def room_for_pinned_pool(scene: Scene) -> int | None:
    if scene.on_cpu:
        return _host_room(scene)
    if not scene.total or scene.case.memory.weights_bytes is None:
        return measured_room(scene)
    rooms = (-overdraft(scene, graph_bytes(scene)) - reserve_bytes(scene.total), measured_room(scene))
    return max(0, min(room for room in rooms if room is not None))


def overdraft(scene: Scene, graphs: int) -> int:
    """By how much the budget, and what lives outside it, exceed the GPU. Negative where they fit, or it isn't known."""
    memory, total, rules = scene.case.memory, scene.total or 0, scene.rules
    if not total:
        return 0
    context, others = typical_context_bytes(scene.launch, total), scene.ledger.other_processes_bytes or 0
    held = max(context + others, total - (memory.free_at_start_bytes or total))
    if rules.pinned:
        # A pinned pool skips the profile, so its peak may not have been logged.
        peak = total // 20 if memory.activation_bytes is None else memory.activation_bytes
        pool = memory.kv_pool_bytes or scene.ledger.kv_pool_bytes
        parts = (memory.weights_bytes, pool, memory.non_torch_bytes, peak, graphs, held)
        return sum(size or 0 for size in parts) - total
    if rules.extensible:
        return 0
    outside = (0 if rules.context_inside else held) + (0 if rules.graphs_inside else graphs)
    return round((scene.likely_utilization or 0) * total) + outside - total


def graph_bytes(scene: Scene) -> int:
    memory = scene.case.memory
    if scene.switch("--enforce-eager"):
        return 0
    if logged := memory.cuda_graph_bytes or memory.cuda_graph_estimate_bytes:
        return logged
    if rank := expected(scene):
        return rank.parts.cuda_graph.size + rank.parts.cuda_graph.error
    return max(GIB // 4, (scene.total or 0) // 50)


def _host_room(scene: Scene) -> int | None:
    """Half of what the host, or the cgroup, has left."""
    host = scene.case.host
    if host is None:
        return None
    limited = (host.cgroup_limit_bytes or 0) - (host.tree_bytes or host.cgroup_used_bytes or 0)
    rooms = (host.available_bytes, limited if host.cgroup_limit_bytes else None)
    return min((max(0, room) // 2 for room in rooms if room is not None), default=None)

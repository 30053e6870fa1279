"""`other_process`: memory that was gone before vLLM could use it."""

from oomwatch.causes.hints import allocation_shortage, pool_shortage
from oomwatch.causes.sentences import ledger_figure, needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.engine.network import most_network_bytes
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES, beyond_own_overhead
from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.units import GIB, format_bytes, listing
from oomwatch.records.vocabulary import Confidence

SMALLEST_NEIGHBOUR_BYTES = GIB

REFUSED_HEADLINE = "Too little free GPU memory"
NEIGHBOUR = Shortage("neighbour")


def disturbed_profile(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "profiling_disturbed":
        return None
    if signs.SAME_READINGS.search(ctx.failure.message) or ctx.case.memory.weights_bytes == 0:
        summary = (
            "No memory ran out: vLLM measured no use of the GPU at all. It may have measured the wrong GPU."
            " Choose the GPU with CUDA_VISIBLE_DEVICES, not with `device`."
        )
        return Verdict("not_memory", "medium", [summary], headline="The memory profile measured nothing")
    summary = (
        "The GPU's free memory rose while vLLM measured its own use, which spoiled the measurement. Another process"
        " on this GPU released memory just then. Often that is an earlier server that is still shutting down."
    )
    headline = "A neighbour disturbed the memory profile"
    confidence: Confidence = "high" if signs.says(ctx.failure, *signs.BOTH_READINGS) else "medium"
    return Verdict(
        "other_process", confidence, [summary, who_else(ctx)], [NEIGHBOUR], [holder_gap(ctx)], headline=headline
    )


def neighbour(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "gpu_allocation":
        return None
    others, total = ctx.ledger.other_processes_bytes or 0, ctx.total
    if not total or not _is_to_blame(ctx, others, total):
        return _full_before_loading(ctx)
    summary = [
        f"Other processes held {ledger_figure(ctx, 'other_processes_bytes')} of this GPU's {format_bytes(total)}.",
        who_else(ctx),
        needed_and_free(ctx, "vLLM"),
    ]
    measured = ctx.ledger.basis.get("other_processes_bytes") == "measured"
    shortages = [NEIGHBOUR, allocation_shortage(ctx), Shortage("fragments")]
    return Verdict("other_process", "high" if measured else "medium", summary, shortages, [holder_gap(ctx)])


def charged_for_neighbour(ctx: FailureContext) -> Verdict | None:
    """Some versions take the neighbours' memory out of the pool. All do for one that arrives during the profile."""
    memory, others, needed = ctx.memory, ctx.ledger.other_processes_bytes or 0, ctx.failure.figures.kv_needed_bytes
    if ctx.failure.kind != "no_kv_blocks" and not (needed and ctx.failure.kind == "context_too_long"):
        return None
    deficit, non_torch = (needed or 0) - (memory.kv_pool_bytes or 0), memory.non_torch_bytes or 0
    # An extensible pool's first size takes no notice of them.
    charged = ctx.rules.other_processes_inside or (ctx.rules.extensible and (memory.pool_committed or not needed))
    if charged and others > max(CONTEXT_OR_DESKTOP_BYTES, deficit):
        summary = f"Other processes held {format_bytes(others)}, which this version takes out of the KV pool."
    elif ctx.total and non_torch > deficit and beyond_own_overhead(non_torch, ctx.total):
        if was_alone(ctx) or (non_torch <= most_network_bytes(ctx.launch, ctx.total) and not ctx.neighbours):
            return None
        summary = f"The profile charged {format_bytes(non_torch)} of non-torch memory: too much to be vLLM's own."
    else:
        return None
    sharing = "To share the GPU on this version, the utilization must cover both processes."
    sentences = [
        summary,
        "What was left for the pool doesn't hold one request." if needed else "Nothing was left for the pool.",
        who_else(ctx),
        sharing if ctx.rules.other_processes_inside else None,
    ]
    confidence: Confidence = "high" if ctx.case.live and ctx.neighbours else "medium"
    shortages = [NEIGHBOUR, pool_shortage(ctx, "context" if needed else "budget")]
    return Verdict("other_process", confidence, sentences, shortages, [holder_gap(ctx)], REFUSED_HEADLINE)


def _is_to_blame(ctx: FailureContext, others: int, total: int) -> bool:
    if others < max(SMALLEST_NEIGHBOUR_BYTES, ctx.shortfall or 0):
        return False
    if ctx.point.stage == "weights" and (ctx.weights or 0) > total and others < total / 2:
        return False  # they wouldn't fit an empty GPU either
    share = ctx.utilization
    if share and ctx.point.serving and ctx.point.work and share * total + others < 0.9 * total:
        return False  # the GPU is shared by plan, and vLLM overran its part
    if others > min(CONTEXT_OR_DESKTOP_BYTES, total / 4):
        return True
    growing = any(trend.what == "neighbour" for trend in ctx.case.trends)
    seen = ctx.case.live and ctx.neighbours and ctx.point.stage != "weights"
    return growing or bool(seen and others > total * (1 - (share or 0.9)) / 2)


def _full_before_loading(ctx: FailureContext) -> Verdict | None:
    if ctx.point.stage != "init" or (ctx.allocation.torch_allocated_bytes or 0) > GIB:
        return None
    summary = "The GPU was out of memory before vLLM had loaded anything, so something else must have held it."
    confidence: Confidence = "medium" if ctx.point.certain else "low"
    return Verdict("other_process", confidence, [summary, who_else(ctx)], [NEIGHBOUR], [holder_gap(ctx)])


def was_alone(ctx: FailureContext) -> bool:
    """Whether the driver's list gave all of the GPU's use to vLLM. In a container it may leave neighbours out."""
    gpu = ctx.gpu
    if not (ctx.case.live and gpu and gpu.vllm_bytes) or gpu.other_bytes is None:
        return False
    return gpu.other_bytes + (gpu.unattributed_bytes or 0) < SMALLEST_NEIGHBOUR_BYTES


def who_else(ctx: FailureContext) -> str | None:
    named = [
        f"{'a leftover vLLM process' if process.owner == 'leftover' else (process.name or 'a process')[:60]}"
        f" (PID {process.pid}{f', {format_bytes(process.used_bytes)}' if process.used_bytes else ''})"
        for process in ctx.neighbours[:3]
    ]
    return f"Also on this GPU: {listing(named)}." if named else None


def holder_gap(ctx: FailureContext) -> Gap | None:
    remedy = "run nvidia-smi on the host, where every container's processes are listed; look for old VLLM:: workers"
    return None if ctx.neighbours else Gap("Which program held the memory", remedy)

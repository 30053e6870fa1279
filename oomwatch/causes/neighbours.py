"""`other_process`: memory that was gone before vLLM could use it."""

import re

from oomwatch.advice.actions import expandable_segments, free_gpu
from oomwatch.advice.avoid import RAISING_UTILIZATION
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.room import graph_bytes, overdraft
from oomwatch.advice.sentences import ledger_figure, listing, needed_and_free
from oomwatch.advice.weights import smaller_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import UTILIZATION, FailureContext
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES, beyond_own_overhead
from oomwatch.memory.model_size import weights_per_gpu
from oomwatch.records.incident import Avoid, Change, Fix, Gap
from oomwatch.records.units import GIB, format_bytes
from oomwatch.records.vocabulary import Confidence

SMALLEST_NEIGHBOUR_BYTES = GIB

REFUSED_HEADLINE = "Too little free GPU memory"
NO_HIGHER_SHARE = Avoid(RAISING_UTILIZATION, "it is a share of the whole GPU, not of what is free")
_SAME_READINGS = re.compile(r"Initial \w+ memory ([\d.]+)(?: GiB)?, current\D{1,20}\1(?: GiB|\.\s)")


def disturbed_profile(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "profiling_disturbed":
        return None
    if _SAME_READINGS.search(ctx.failure.message) or ctx.case.memory.weights_bytes == 0:
        summary = (
            "vLLM saw none of its own use of the GPU, so no memory ran out. It may have measured"
            " another GPU than the one with the model: choose it with CUDA_VISIBLE_DEVICES, not with `device`."
        )
        return Verdict("not_memory", "medium", [summary], headline="The memory profile measured nothing")
    summary = (
        "The GPU's free memory rose while vLLM measured its own use, so the measurement was void. Another process on"
        " this GPU released memory just then: often an earlier server that was still shutting down."
    )
    fix = Fix(
        [Change("action:free_gpu")],
        "start vLLM once the GPU's other processes have ended or settled; start servers that share a GPU one by one",
        "a later start",
    )
    avoid = Avoid(f"changing {UTILIZATION}", "the measurement fails at any value")
    headline = "A neighbour disturbed the memory profile"
    confidence: Confidence = "high" if "current" in ctx.failure.message else "medium"  # both readings were seen
    return Verdict(
        "other_process", confidence, [summary, who_else(ctx)], [fix], [avoid], [holder_gap(ctx)], headline=headline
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
    pool_exists = ctx.point.stage not in ("init", "weights", "profile")
    # Sharing the GPU takes a budget that fits beside the neighbour.
    over = overdraft(ctx, graph_bytes(ctx))
    wanted = over + total // 50 if over > total // 20 and not ctx.point.serving else None
    fixes = [free_gpu(ctx), shrink_pool(ctx, wanted) if pool_exists else None, expandable_segments(ctx)]
    measured = ctx.ledger.basis.get("other_processes_bytes") == "measured"
    return Verdict(
        "other_process", "high" if measured else "medium", summary, fixes, [NO_HIGHER_SHARE], [holder_gap(ctx)]
    )


def charged_for_neighbour(ctx: FailureContext) -> Verdict | None:
    """Some versions take the neighbours' memory out of the pool. All do for one that arrives during the profile."""
    if ctx.failure.kind != "no_kv_blocks":
        return None
    memory, others = ctx.case.memory, ctx.ledger.other_processes_bytes or 0
    deficit, non_torch = -(memory.kv_pool_bytes or 0), memory.non_torch_bytes or 0
    if (ctx.rules.other_processes_inside or ctx.rules.extensible) and others > max(CONTEXT_OR_DESKTOP_BYTES, deficit):
        summary = f"Other processes held {format_bytes(others)}, which this version takes out of the KV pool."
    elif ctx.total and non_torch > deficit and beyond_own_overhead(non_torch, ctx.total):
        summary = f"The profile charged {format_bytes(non_torch)} of non-torch memory: too much to be vLLM's own."
    else:
        return None
    sharing = "To share the GPU on this version, the utilization must cover both processes."
    sentences = [
        summary,
        "Nothing was left for the pool.",
        who_else(ctx),
        sharing if ctx.rules.other_processes_inside else None,
    ]
    confidence: Confidence = "high" if ctx.case.live and ctx.neighbours else "medium"
    fixes = [free_gpu(ctx), smaller_weights(ctx)]
    return Verdict("other_process", confidence, sentences, fixes, gaps=[holder_gap(ctx)], headline=REFUSED_HEADLINE)


def _is_to_blame(ctx: FailureContext, others: int, total: int) -> bool:
    if others < max(SMALLEST_NEIGHBOUR_BYTES, ctx.shortfall or 0):
        return False
    if ctx.point.stage == "weights" and (weights_per_gpu(ctx) or 0) > total and others < total / 2:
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
    return Verdict(
        "other_process",
        confidence,
        [summary, who_else(ctx)],
        [free_gpu(ctx)],
        [NO_HIGHER_SHARE],
        [holder_gap(ctx)],
    )


def who_else(ctx: FailureContext) -> str | None:
    named = [
        f"{'a leftover vLLM process' if process.owner == 'leftover' else (process.name or 'a process')[:60]}"
        f" (PID {process.pid}{f', {format_bytes(process.used_bytes)}' if process.used_bytes else ''})"
        for process in ctx.neighbours[:3]
    ]
    return f"Also on this GPU: {listing(named)}." if named else None


def holder_gap(ctx: FailureContext) -> Gap | None:
    remedy = "run nvidia-smi on the host, where every container's processes are listed; look for old VLLM:: workers"
    return None if ctx.neighbours else Gap("Which process held the memory", remedy)

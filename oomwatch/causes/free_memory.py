"""vLLM's check of the free memory at start-up: `utilization_too_high`, or `other_process`."""

import math

from oomwatch.advice.actions import free_gpu
from oomwatch.advice.fitting import with_fitting_context
from oomwatch.advice.sentences import share_of
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.neighbours import (
    NO_HIGHER_SHARE,
    REFUSED_HEADLINE,
    SMALLEST_NEIGHBOUR_BYTES,
    holder_gap,
    who_else,
)
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import POOL_BYTES, UTILIZATION, FailureContext
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES
from oomwatch.memory.model_size import weights_per_gpu
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import GIB, format_bytes
from oomwatch.records.vocabulary import Confidence

# On the largest GPUs, NCCL's communicators alone take more than a desktop.
_LARGE_CONTEXT_SHARE = 0.025
# What CUDA reports on the 128 GB machines with one memory for host and GPU.
_UNIFIED_MEMORY_GIB = (115, 125)


def free_memory_check(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "free_memory_check":
        return None
    free, total, share = ctx.allocation.free_bytes, ctx.allocation.total_bytes, ctx.utilization
    if free is None or not total:
        lower = Fix([Change(UTILIZATION, share, None, "down")], "asks only for what is free", "a smaller KV pool")
        summary = "Less was free at start-up than the utilization asks for; the figures are cut off."
        return Verdict(
            "utilization_too_high",
            "low",
            [summary],
            [lower, free_gpu(ctx)],
            [NO_HIGHER_SHARE],
            headline=REFUSED_HEADLINE,
        )
    held = total - free
    asked = f"Utilization {share:g} asks for {format_bytes(share * total)}" if share else "vLLM asked for more"
    missing = f": {format_bytes(share * total - free)} too little" if share and share * total > free else ""
    facts = f"{asked}, but {share_of(free, total)} were free at start-up{missing}."
    lower_fix = _fit_into_free(ctx, free, total)
    leftovers = sum(process.used_bytes or 0 for process in ctx.neighbours if process.owner == "leftover")
    own_at_most = min(max(CONTEXT_OR_DESKTOP_BYTES, _LARGE_CONTEXT_SHARE * total), total / 2)
    if held <= own_at_most and leftovers < SMALLEST_NEIGHBOUR_BYTES:
        holder = f"The other {format_bytes(held)} is about what a CUDA context or a desktop holds."
        fixes = [lower_fix, free_gpu(ctx) if held > GIB else None, *([] if lower_fix else lighter_weights(ctx))]
        return Verdict(
            "utilization_too_high", "high", [facts, holder], fixes, [NO_HIGHER_SHARE], headline=REFUSED_HEADLINE
        )
    holder = who_else(ctx) or f"{format_bytes(held)} is more than vLLM's own context takes: another process holds it."
    fixes = [free_gpu(ctx), lower_fix]
    confidence: Confidence = "high" if held > 1.5 * own_at_most or ctx.neighbours else "medium"
    if not ctx.neighbours and _UNIFIED_MEMORY_GIB[0] < total / GIB < _UNIFIED_MEMORY_GIB[1] and held < total / 4:
        holder += " On a machine whose GPU shares the host's RAM, that may be the system and its page cache."
        fixes, confidence = [lower_fix, free_gpu(ctx)], "medium"
    return Verdict(
        "other_process",
        confidence,
        [facts, holder],
        fixes,
        [NO_HIGHER_SHARE],
        [holder_gap(ctx)],
        headline=REFUSED_HEADLINE,
    )


def _fit_into_free(ctx: FailureContext, free: int, total: int) -> Fix | None:
    """Ask for what is free, less room for the CUDA graphs and the peaks that the profile misses."""
    share = math.floor(100 * (free - max(GIB / 5, total / 25)) / total) / 100
    share = min(share, round((ctx.utilization or 1) - 0.01, 2))
    budget, pinned = share * total, ctx.count(POOL_BYTES) or 0
    if share < 0.1 or budget < 1.1 * (weights_per_gpu(ctx) or 0) + pinned:
        return None
    why = f"asks for {format_bytes(budget)} of the {format_bytes(free)} that are free"
    cost = "the weights, the activations and the KV pool must fit into that"
    fix = Fix([Change(UTILIZATION, ctx.utilization, share, "down")], why, cost)
    return fix if ctx.rules.pinned else with_fitting_context(ctx, fix)

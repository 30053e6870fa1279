"""`fragmentation` and `undetermined`: failed GPU allocations that no step of vLLM's work accounts for."""

import math

from oomwatch.advice import avoid
from oomwatch.advice.actions import expandable_segments, free_gpu, free_gpu_if_enough
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, shorter_context, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.media import fewer_media, takes_pictures
from oomwatch.advice.sentences import needed_and_free, outside_budget, pool_share
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.frames import has_function
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.memory.model_size import weights_per_gpu
from oomwatch.records.incident import Fix, Gap
from oomwatch.records.units import GIB, MIB, format_bytes

# Some cache is always in pieces. It is the cause only where it is this much of the GPU.
_STRANDED_SHARE = 0.04
_STRANDED_SHARE_AMONG_WEIGHTS = 0.15
# Loading frees next to nothing, so PyTorch's cache is nearly empty; any forward pass leaves more.
_UNUSED_CACHE_BYTES = 64 * MIB
_TINY_BUDGET_SHARE = 0.15
_FAR_BEYOND_BUDGET_SHARE = 0.25


def fragmented_weights(ctx: FailureContext) -> Verdict | None:
    too_large = (weights_per_gpu(ctx) or 0) > (ctx.total or 0)
    if ctx.point.stage != "weights" or too_large:
        return None
    return _fragmentation(ctx, _STRANDED_SHARE_AMONG_WEIGHTS, lighter_weights(ctx))


def fragmentation(ctx: FailureContext) -> Verdict | None:
    return _fragmentation(ctx, _STRANDED_SHARE, [shrink_pool(ctx), with_pool_held(ctx, fewer_tokens(ctx))])


def undetermined(ctx: FailureContext) -> Verdict:
    summary = [needed_and_free(ctx, "An allocation"), pool_share(ctx), outside_budget(ctx)]
    gap = Gap("What vLLM was doing", "give the whole log, from the launch command through the last traceback")
    if ctx.point.serving or has_graphs(ctx.allocation) or ctx.ledger.kv_pool_bytes:
        summary.append("The KV pool was in place, but nothing shows which work needed more than it left.")
        large, may_warm_up = (ctx.allocation.requested_bytes or 0) > GIB, not (ctx.point.serving or ctx.on_v0)
        if large:
            first = "the sampler's warm-up, " if may_warm_up else ""
            summary.append(f"That size suggests {first}a long prompt, prompt logprobs or a large picture.")
        sampling = ctx.point.work == "sampler"
        smaller = fewer_sequences(ctx, "the sampler's buffers shrink") if sampling else fewer_tokens(ctx)
        fixes = [shrink_pool(ctx), with_pool_held(ctx, smaller), expandable_segments(ctx)]
        if large and may_warm_up and not sampling:
            fewer = with_pool_held(ctx, fewer_sequences(ctx, "the sampler's buffers shrink"))
            fixes.insert(2, _conditional("if it failed before serving", fewer))
        tempting = avoid.when_headroom_ran_out(ctx)
        return Verdict("undetermined", "low", summary, [*fixes, free_gpu_if_enough(ctx)], tempting, [gap])
    if (ctx.allocation.requested_bytes or 0) > (ctx.total or math.inf):
        summary.append("That is more than the whole GPU, so only a smaller input can fit.")
    places = "starting or serving" if ctx.point.work else "loading the weights, profiling or serving"
    places = "loading the weights, profiling or warming up" if ctx.point.serving is False else places
    places = "profiling, allocating the KV pool or warming up" if _past_the_weights(ctx) else places
    summary.append(f"Nothing shows whether it was {places}, and each has its own fix.")
    return Verdict("undetermined", "low", summary, _by_likelihood(ctx), gaps=[gap])


def stranded_bytes(ctx: FailureContext, share: float = _STRANDED_SHARE) -> int | None:
    """PyTorch's unused cache, where it is large enough to be worth blaming."""
    stranded, requested = ctx.allocation.torch_unallocated_bytes, ctx.allocation.requested_bytes
    if ctx.failure.kind != "gpu_allocation" or not stranded or not requested:
        return None
    return stranded if stranded >= max(requested, GIB, share * (ctx.total or 0)) else None


def _fragmentation(ctx: FailureContext, share: float, other_fixes: list[Fix | None]) -> Verdict | None:
    stranded = stranded_bytes(ctx, share)
    if stranded is None:
        return None
    summary = [
        needed_and_free(ctx, "An allocation"),
        f"PyTorch held another {format_bytes(stranded)} unused, but not in one piece.",
    ]
    tempting = avoid.before_the_pool(ctx) if ctx.point.stage == "weights" else avoid.when_headroom_ran_out(ctx)
    return Verdict("fragmentation", "medium", summary, [expandable_segments(ctx), *other_fixes], tempting)


def _by_likelihood(ctx: FailureContext) -> list[Fix | None]:
    """One fix for each place where it may have failed."""
    allocation, weights, total = ctx.allocation, weights_per_gpu(ctx), ctx.total or 0
    may_be_loading = ctx.point.work is None and not (weights and weights < 0.7 * total)
    may_be_loading |= (
        ctx.point.work is None and ctx.case.memory.weights_bytes is None and _pool_cannot_have_filled_it(ctx)
    )
    lighter = next((fix for fix in lighter_weights(ctx) if fix and may_be_loading), None)
    loading = _conditional("if it failed while loading the weights", lighter)
    step = (shorter_context(ctx) if ctx.may_be_unchunked else None) or fewer_tokens(ctx)
    computing = _conditional("if it failed in the profile or on a long prompt", step)
    later = _conditional("if it failed after the KV pool was sized", shrink_pool(ctx))
    requested, held = allocation.requested_bytes or 0, allocation.torch_allocated_bytes
    if requested > total > 0 or _past_the_weights(ctx):
        loading = None  # no single weight is that large, or they had loaded
    if ctx.point.work == "sampler":
        return [fewer_sequences(ctx, "the sampler's buffers shrink"), later]
    if _pool_cannot_have_filled_it(ctx):
        return [computing, loading, later] if requested > GIB else [loading, computing, later]
    if requested > max(GIB, total / 25):
        if takes_pictures(ctx):
            return [computing, _conditional("if it failed on a picture", fewer_media(ctx)), later, loading]
        media = fewer_media(ctx) if requested > (total or 16 * GIB) / 4 else None
        return [computing, later, _conditional("if the model takes pictures", media), loading]
    if held is None:
        return [later, loading or computing, computing, _conditional("if the GPU is shared", free_gpu(ctx))]
    unused_cache = (
        allocation.torch_unallocated_bytes is not None and allocation.torch_unallocated_bytes < _UNUSED_CACHE_BYTES
    )
    return [loading, later, computing] if unused_cache or held > 0.95 * total else [later, computing, loading]


def _past_the_weights(ctx: FailureContext) -> bool:
    return has_function(ctx.failure.frames, "_initialize_kv_caches", "_init_cache")


def _pool_cannot_have_filled_it(ctx: FailureContext) -> bool:
    """The pool ends at the budget, and the budget was tiny, or PyTorch held far more than it."""
    share, held, total = ctx.utilization, ctx.allocation.torch_allocated_bytes, ctx.total
    if share is None or ctx.rules.pinned or (ctx.allocation.requested_bytes or 0) > (total or 16 * GIB) / 4:
        return False
    return share <= _TINY_BUDGET_SHARE or bool(held and total and held / total > share + _FAR_BEYOND_BUDGET_SHARE)


def _conditional(condition: str, fix: Fix | None) -> Fix | None:
    return fix and Fix(fix.changes, f"{condition}: {fix.why}", fix.cost)

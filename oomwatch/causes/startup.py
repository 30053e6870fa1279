"""`sampler_warmup` and `utilization_too_high`: failed allocations in the pool, or in the warm-up after it."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import expandable_segments, free_gpu_if_enough
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.room import overdraft
from oomwatch.advice.sentences import needed_and_free, outside_budget, pool_share, weights_share
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import says
from oomwatch.records.vocabulary import Confidence

# Room for several buffers of this size would cost much of the pool, so fewer sequences come first.
_DEAR_SAMPLER_SHARE = 0.05


def sampler_warmup(ctx: FailureContext) -> Verdict | None:
    stage = ctx.point.stage
    in_profile = stage == "profile" and says(ctx.case, "warming up")
    if not ctx.failed_loading("warmup", "profile") or ctx.point.work != "sampler":
        return None
    if stage == "profile" and not in_profile:
        return None
    fewer = fewer_sequences(ctx, "the sampler's buffers shrink")
    summary: list[str | None] = [needed_and_free(ctx, "The sampler")]
    if in_profile:
        fixes = [fewer, *lighter_weights(ctx)]
        return Verdict("sampler_warmup", "high", [*summary, weights_share(ctx)], fixes, avoid.before_the_pool(ctx))
    summary += [pool_share(ctx), outside_budget(ctx) or "It warms up last, in what the pool and the graphs left."]
    fixes = [shrink_pool(ctx), with_pool_held(ctx, fewer)]
    if ctx.total and (ctx.allocation.requested_bytes or 0) > _DEAR_SAMPLER_SHARE * ctx.total:
        fixes.reverse()
    fixes.append(free_gpu_if_enough(ctx))
    return Verdict("sampler_warmup", ctx.point.confidence, summary, fixes, avoid.when_headroom_ran_out(ctx))


def pool_left_no_room(ctx: FailureContext) -> Verdict | None:
    """The pool itself, or the kernels' warm-up after it."""
    if not ctx.failed_loading("kv_alloc", "warmup", "graph_capture"):
        return None
    allocating = ctx.point.stage == "kv_alloc"
    summary = [
        needed_and_free(ctx, "Allocating the KV pool" if allocating else "Warming up the kernels"),
        "The pool was sized larger than what was really free." if allocating else pool_share(ctx),
        outside_budget(ctx),
    ]
    fixes = [shrink_pool(ctx, _unallocated_pool(ctx) if allocating else None), free_gpu_if_enough(ctx)]
    fixes += [] if allocating else [with_pool_held(ctx, fewer_tokens(ctx)), expandable_segments(ctx)]
    confidence: Confidence = "medium" if ctx.point.certain else "low"
    return Verdict("utilization_too_high", confidence, summary, fixes, avoid.when_headroom_ran_out(ctx))


def _unallocated_pool(ctx: FailureContext) -> int | None:
    """The pool is allocated layer by layer, so more is missing than the one request that failed."""
    if not ctx.total:
        return None
    planned, allocated = ctx.case.memory.kv_pool_bytes, ctx.ledger.kv_pool_bytes or 0
    missing = planned - allocated if planned else ctx.total // 20
    return max(missing, ctx.shortfall or 0, overdraft(ctx, graphs=0)) + ctx.total // 20

"""`sampler_warmup` and `utilization_too_high`: failed allocations in the pool, or in the warm-up after it."""

from oomwatch.causes.hints import allocation_shortage
from oomwatch.causes.sentences import needed_and_free, outside_budget, pool_share, weights_share
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.vocabulary import Confidence


def sampler_warmup(ctx: FailureContext) -> Verdict | None:
    stage, work = ctx.point.stage, ctx.point.work
    in_profile = stage == "profile" and signs.says(ctx.failure, *signs.SAMPLER_WARM_UP)
    if not ctx.failed_loading("warmup", "profile") or work not in ("sampler", "logprobs"):
        return None
    if stage == "profile" and not in_profile:
        return None
    summary: list[str | None] = [needed_and_free(ctx, "The sampler" if work == "sampler" else "Warming up logprobs")]
    if in_profile or ctx.rules.extensible:
        summary.append(weights_share(ctx))
    else:
        summary += [pool_share(ctx), outside_budget(ctx) or "It warms up last, in what the pool and the graphs left."]
    shortage = Shortage("profile", work) if in_profile else allocation_shortage(ctx)
    return Verdict("sampler_warmup", "high" if in_profile else ctx.point.confidence, summary, [shortage])


def pool_left_no_room(ctx: FailureContext) -> Verdict | None:
    """The pool itself, or the kernels' warm-up after it."""
    if not ctx.failed_loading("kv_alloc", "warmup", "graph_capture"):
        return None
    confidence: Confidence = "medium" if ctx.point.certain else "low"
    if ctx.rules.extensible and not ctx.memory.pool_committed:
        # No pool exists yet, so the warm-up's dummy batches failed as the profile's would.
        summary = [needed_and_free(ctx, "A dummy batch of the warm-up"), weights_share(ctx)]
        return Verdict("profile_activations", confidence, summary, [Shortage("profile"), Shortage("fragments")])
    allocating = ctx.point.stage == "kv_alloc"
    summary = [
        needed_and_free(ctx, "Allocating the KV pool" if allocating else "Warming up the kernels"),
        "The pool was sized larger than what was really free." if allocating else pool_share(ctx),
        outside_budget(ctx),
    ]
    shortage = allocation_shortage(ctx) if allocating else Shortage("serving", "prefill")
    return Verdict("utilization_too_high", confidence, summary, [shortage, Shortage("fragments")])

"""`undetermined`: a failed GPU allocation that no step of vLLM's work accounts for."""

import math

from oomwatch.causes.hints import may_take_pictures
from oomwatch.causes.sentences import needed_and_free, outside_budget, pool_share
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.engine.frames import Work
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.units import GIB, MIB

# Loading frees next to nothing, so PyTorch's cache is nearly empty; any forward pass leaves more.
_UNUSED_CACHE_BYTES = 64 * MIB
_TINY_BUDGET_SHARE = 0.15
_FAR_BEYOND_BUDGET_SHARE = 0.25


def undetermined(ctx: FailureContext) -> Verdict:
    summary = [needed_and_free(ctx, "An allocation"), pool_share(ctx), outside_budget(ctx)]
    gap = Gap("Which work needed the memory", "give the whole log, from the launch command through the last traceback")
    if ctx.point.serving or has_graphs(ctx.allocation) or ctx.ledger.kv_pool_bytes:
        summary.append("The KV pool was allocated already, but the log doesn't show which work ran out of memory.")
        large, may_warm_up = (ctx.allocation.requested_bytes or 0) > GIB, not (ctx.point.serving or ctx.on_v0)
        if large:
            first = "the sampler's warm-up, " if may_warm_up else ""
            summary.append(f"That size suggests {first}a long prompt, prompt logprobs or a large picture.")
        return Verdict(
            "undetermined",
            "low",
            summary,
            [Shortage("serving", ctx.point.work or "prefill"), Shortage("fragments")],
            [gap],
        )
    if (ctx.allocation.requested_bytes or 0) > (ctx.total or math.inf):
        summary.append("That is more than the whole GPU, so only a smaller input can fit.")
    places = "starting or serving" if ctx.point.work else "loading the weights, profiling or serving"
    places = "loading the weights, profiling or warming up" if ctx.point.serving is False else places
    places = "profiling, allocating the KV pool or warming up" if _past_the_weights(ctx) else places
    summary.append(f"Nothing shows whether it was {places}. Each has its own fix.")
    return Verdict("undetermined", "low", summary, _by_likelihood(ctx), [gap])


def _by_likelihood(ctx: FailureContext) -> list[Shortage | None]:
    """Return the steps at which it may have failed, the likeliest first."""
    allocation, weights, total = ctx.allocation, ctx.weights, ctx.total or 0
    requested, held, unused = (
        allocation.requested_bytes or 0,
        allocation.torch_allocated_bytes,
        allocation.torch_unallocated_bytes,
    )
    large = requested > max(GIB, total / 25)
    may_be_loading = ctx.point.work is None and not (requested > total > 0 or _past_the_weights(ctx))
    may_be_loading &= not (weights and weights < 0.7 * total) or _pool_cannot_have_filled_it(ctx)
    loading = Shortage("weights", condition="if it failed while loading the weights") if may_be_loading else None
    work: Work = "sampler" if ctx.point.work == "sampler" else "prefill"
    computing = Shortage("profile", work, condition="if it failed in the profile or on a large step")
    later = Shortage("serving", condition="if it failed after the KV pool was sized")
    if large or work == "sampler":
        media = Shortage("media", condition="if it failed on a picture") if may_take_pictures(ctx) else None
        return [computing, media, later, loading]
    if _pool_cannot_have_filled_it(ctx):
        return [loading, computing, later]
    if held is None:
        return [later, loading, computing, Shortage("neighbour", condition="if the GPU is shared")]
    only_weights = (unused is not None and unused < _UNUSED_CACHE_BYTES) or held > 0.95 * total
    return [loading, later, computing] if only_weights else [later, computing, loading]


def _past_the_weights(ctx: FailureContext) -> bool:
    return signs.passes_through(ctx.failure, signs.PAST_THE_WEIGHTS)


def _pool_cannot_have_filled_it(ctx: FailureContext) -> bool:
    """The pool ends at the budget, and the budget was tiny, or PyTorch held far more than it."""
    share, held, total = ctx.utilization, ctx.allocation.torch_allocated_bytes, ctx.total
    if share is None or ctx.rules.pinned or (ctx.allocation.requested_bytes or 0) > (total or 16 * GIB) / 4:
        return False
    return share <= _TINY_BUDGET_SHARE or bool(held and total and held / total > share + _FAR_BEYOND_BUDGET_SHARE)

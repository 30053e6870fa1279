"""`cuda_graphs`: out of memory while capturing them."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import free_gpu_if_enough
from oomwatch.advice.batch import fewer_sequences, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.room import overdraft
from oomwatch.advice.sentences import needed_and_free, outside_budget, pool_share, weights_share
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.records.incident import Change, Fix

_EAGER = "--enforce-eager"


def cuda_graphs(ctx: FailureContext) -> Verdict | None:
    estimating = ctx.failed_loading("profile") and ctx.point.work == "graphs"
    if not estimating and not (ctx.failed_loading("graph_capture") and not ctx.switch(_EAGER)):
        return None
    cost = "slower decoding, most of all for small models and small batches"
    eager = Fix([Change(_EAGER, ctx.switch(_EAGER), True, "set")], "captures no graphs", cost)
    summary: list[str | None] = [needed_and_free(ctx, "Capturing CUDA graphs")]
    if estimating:
        summary += ["vLLM was measuring the graphs, before it sized the KV pool.", weights_share(ctx)]
        fixes = [eager, fewer_sequences(ctx, "the graphs' buffers shrink"), *lighter_weights(ctx)]
        return Verdict("cuda_graphs", "high", summary, fixes, avoid.before_the_pool(ctx))
    summary += [pool_share(ctx), outside_budget(ctx) or "Graphs are captured in what the KV pool leaves over."]
    fixes = [shrink_pool(ctx), _with_room_for_warmup(ctx, eager), free_gpu_if_enough(ctx)]
    return Verdict("cuda_graphs", ctx.point.confidence, summary, fixes, avoid.when_headroom_ran_out(ctx))


def _with_room_for_warmup(ctx: FailureContext, eager: Fix) -> Fix | None:
    """Dropping the graphs isn't enough where the context alone fills what the budget leaves."""
    missing = overdraft(ctx, graphs=0) + (ctx.total or 0) // 100 if not ctx.rules.extensible else 0
    if missing <= 0:
        return with_pool_held(ctx, eager) if ctx.rules.graphs_inside else eager
    room = shrink_pool(ctx, missing)
    return room and Fix([*eager.changes, *room.changes], f"{eager.why}, and {room.why}", f"{eager.cost}; {room.cost}")

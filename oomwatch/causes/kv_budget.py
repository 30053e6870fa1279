"""`no_kv_budget`: nothing was left for the pool."""

import math

from oomwatch.advice import avoid
from oomwatch.advice.actions import free_gpu
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, shorter_context
from oomwatch.advice.capacity import larger_pool_fix
from oomwatch.advice.fitting import with_fitting_context
from oomwatch.advice.media import fewer_media, takes_pictures
from oomwatch.advice.pool import is_pinned, pool_of
from oomwatch.advice.resize import larger
from oomwatch.advice.sentences import ledger_figure, listing, share_of
from oomwatch.advice.weights import lighter_weights, offload
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.model_size import likely_size, weights_per_gpu
from oomwatch.records.incident import Avoid, Change, Fix
from oomwatch.records.units import GIB, format_bytes

# The share of the profiled peak that a step a quarter of the size is counted on to save.
_PEAK_SAVED = 0.5
# More than a few hundredths of utilization can make up for.
_LARGE_GRAPH_BYTES = 8 * GIB


def no_kv_budget(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "no_kv_blocks":
        return None
    pool, weights, total = pool_of(ctx), weights_per_gpu(ctx), ctx.total
    summary = [_budget(ctx), _spent(ctx) or likely_size(ctx), _left(pool.size)]
    room, smaller_profile = _larger_budget(ctx), _smaller_profile(ctx)
    lighter = lighter_weights(ctx)
    if weights and total and weights > 0.9 * total:
        fixes = [*lighter, offload(ctx)]
    elif _charged_graphs(ctx) > max(_LARGE_GRAPH_BYTES, (total or 0) / 10):
        fixes = [_without_graphs(ctx), room, smaller_profile, *lighter]
    elif _only_a_neighbour_explains(ctx):
        fixes = [room, free_gpu(ctx), smaller_profile]
    else:
        fixes = [room, smaller_profile, _fewer_dummy_items(ctx), _without_graphs(ctx), *lighter]
    tempting = [
        *avoid.when_the_pool_is_too_small(ctx),
        None if ctx.on_cpu else Avoid(avoid.FP8_CACHE, "it packs the pool better, but there is no pool"),
    ]
    return Verdict("no_kv_budget", "high", summary, fixes, tempting, headline="No memory left for the KV pool")


def _larger_budget(ctx: FailureContext) -> Fix | None:
    pool = pool_of(ctx)
    resize = larger(ctx, pool, None)
    return with_fitting_context(ctx, larger_pool_fix(ctx, pool, resize), resize.size) if resize else None


def _smaller_profile(ctx: FailureContext) -> Fix | None:
    """Whatever the dummy batch no longer needs goes to the pool."""
    size, peak = pool_of(ctx).size, ctx.case.memory.activation_bytes or ctx.ledger.activation_bytes
    if (weights_per_gpu(ctx) or 0) > (ctx.utilization or 1) * (ctx.total or math.inf):
        return None
    tokens = (shorter_context(ctx) if ctx.may_be_unchunked else None) or fewer_tokens(ctx)
    parts = [fix for fix in (fewer_sequences(ctx, "the peak falls"), tokens) if fix]
    if is_pinned(ctx) or not parts:
        return None
    changes = [change for fix in parts for change in fix.changes]
    why = "the profile runs a dummy batch of this size, and what it no longer needs goes to the KV pool"
    fix = Fix(changes, why, "; ".join(fix.cost for fix in parts))
    if not peak or size is None:
        return with_fitting_context(ctx, fix, None)
    before, after = expected(ctx), expected(ctx, changes)
    saved = 1 - after.parts.activation.size / before.parts.activation.size if before and after else _PEAK_SAVED
    fix.why += f": about {format_bytes(saved * peak)} of its {format_bytes(peak)}"
    return with_fitting_context(ctx, fix, size + round(saved * peak))


def _fewer_dummy_items(ctx: FailureContext) -> Fix | None:
    fix = fewer_media(ctx) if takes_pictures(ctx) and not is_pinned(ctx) else None
    why = "the profile encodes the largest pictures and videos allowed, and what it no longer needs goes to the KV pool"
    return with_fitting_context(ctx, fix and Fix(fix.changes, why, fix.cost))


def _without_graphs(ctx: FailureContext) -> Fix | None:
    size, graphs = pool_of(ctx).size, _charged_graphs(ctx)
    if is_pinned(ctx) or not graphs:
        return None
    why = f"the {format_bytes(graphs)} set aside for CUDA graphs go to the KV pool"
    fix = Fix([Change("--enforce-eager", False, True, "set")], why, "slower decoding")
    return with_fitting_context(ctx, fix, None if size is None else size + graphs)


def _charged_graphs(ctx: FailureContext) -> int:
    """Of the versions that log an estimate, all but the first take it out of the pool."""
    charged = ctx.rules.graphs_inside or ctx.launch.version is None
    return (ctx.case.memory.cuda_graph_estimate_bytes or 0) if charged else 0


def _only_a_neighbour_explains(ctx: FailureContext) -> bool:
    """Small weights leave most of a usual budget, and no figure shows what took the rest."""
    memory = ctx.case.memory
    unmeasured = memory.activation_bytes is None and ctx.ledger.other_processes_bytes is None and not ctx.on_cpu
    return unmeasured and 0 < (memory.weights_bytes or 0) < GIB and (ctx.utilization or 1) > 0.5


def _budget(ctx: FailureContext) -> str | None:
    if not ctx.total or not ctx.utilization or ctx.rules.pinned:
        return None
    budget = share_of(round(ctx.total * ctx.utilization), ctx.total)
    return f"Utilization {ctx.utilization:g} gives vLLM {budget}."


def _spent(ctx: FailureContext) -> str | None:
    parts = (("weights", "weights_bytes"), ("activations", "activation_bytes"), ("non-torch memory", "non_torch_bytes"))
    known = [f"{name} {ledger_figure(ctx, part)}" for name, part in parts if getattr(ctx.ledger, part)]
    if graphs := _charged_graphs(ctx):
        known.append(f"an estimate of {format_bytes(graphs)} for CUDA graphs")
    return f"Charged to the budget: {listing(known)}." if known else None


def _left(size: int | None) -> str:
    if size is not None and size < 0:
        return f"The budget was overdrawn by {format_bytes(-size)} before the KV pool got anything."
    return "What the memory profile counted, weights included, left nothing for the KV pool."

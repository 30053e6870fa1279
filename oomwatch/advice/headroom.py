"""Making room on the GPU for a failed allocation by giving up part of the KV pool."""

from oomwatch.advice.pool import (
    IF_REFUSED,
    SHORTEST_USEFUL_CONTEXT,
    Pool,
    context_for,
    holds_a_request,
    is_pinned,
    pool_of,
    within_state_blocks,
)
from oomwatch.advice.resize import Resize, smaller
from oomwatch.advice.room import graph_bytes, overdraft
from oomwatch.advice.sentences import share_of, tokens_of
from oomwatch.memory.failure_context import CONTEXT, POOL_BYTES, UTILIZATION, FailureContext
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import format_bytes

# The failed tensor is seldom the step's last: a few more of its size usually follow.
_TENSORS_IN_A_STEP = 3
_LEAST_SHARE_FREED = 0.05
# With the pool's size unknown, taking more than this share of the GPU may leave none.
_MOST_SHARE_FREED_BLINDLY = 0.3
_MOST_SHARE_FREED = 0.7
_HOLDING_STEP = 0.02


def shrink_pool(ctx: FailureContext, wanted: int | None = None, blind_step: float = _LEAST_SHARE_FREED) -> Fix | None:
    """Free `wanted` bytes; by default, enough for the failed step and for whatever start-up has yet to allocate."""
    pool, total = pool_of(ctx), ctx.total or 0
    least = wanted or ctx.shortfall or 0
    if wanted is None:
        if ctx.point.serving is False and total:
            least = max(least, overdraft(ctx, graph_bytes(ctx)) + total // 100)
        step_bytes = _TENSORS_IN_A_STEP * (ctx.allocation.requested_bytes or 0) - (ctx.allocation.free_bytes or 0)
        wanted = max(step_bytes, least + total // 100, int(blind_step * total))
    if pool.size is None and total:
        wanted = min(wanted, max(least, int(_MOST_SHARE_FREED_BLINDLY * total)))
        if wanted > _MOST_SHARE_FREED * total:
            return None
    # The generous cut comes first, but a smaller one that keeps the context length beats it.
    sizes = [size for size in (wanted, wanted * 3 // 5, wanted // 3) if size == wanted or size >= 1.5 * least]
    resizes = [resize for size in sizes if (resize := smaller(ctx, pool, size or None, blind_step))]
    fixes = [fix for resize in resizes if (fix := smaller_pool_fix(ctx, pool, resize))]
    return next((fix for fix in fixes[:2] if len(fix.changes) == 1), fixes[0] if fixes else None)


def smaller_pool_fix(ctx: FailureContext, pool: Pool, resize: Resize) -> Fix | None:
    """The resize, with a shorter context where the smaller pool no longer holds one request."""
    changes, why = [resize.change], _frees(ctx, resize)
    if resize.size is None or pool.size is None:
        return Fix(changes, why, f"a smaller KV pool, so fewer requests at once; {IF_REFUSED}")
    if resize.size <= 0:
        return None
    keeps = "the pool keeps about" if pool.guessed else "the pool keeps"
    if pool.tokens:
        cost = f"{keeps} {tokens_of(pool.tokens * resize.size // pool.size, pool.tokens)}"
    else:
        cost = f"{keeps} {share_of(resize.size, pool.size)}"
    if pool.request_bytes is None:
        return Fix(changes, why, f"{cost}; {IF_REFUSED}")
    if not holds_a_request(pool, resize.size):
        length, present = context_for(ctx, pool, resize.size), ctx.count(CONTEXT)
        if length is not None and length < min(SHORTEST_USEFUL_CONTEXT, present or SHORTEST_USEFUL_CONTEXT):
            return None
        if length is None or present is None or length < present:
            changes.append(Change(CONTEXT, present, length, "down"))
            cost += f", so requests are limited to {length:,} tokens" if length else ", too few for the present context"
    return within_state_blocks(ctx, Fix(changes, why, cost), resize.size)


def hold_pool(ctx: FailureContext) -> tuple[list[Change], str]:
    """Changes that stop vLLM from handing a saving to the KV pool, and the end of a sentence that says so."""
    pool = pool_of(ctx)
    if is_pinned(ctx):
        return [], ""
    # Pinning turns the extensible cache off and the free-memory check on, which utilization 1.0 can't pass.
    can_pin = ctx.has_flag(POOL_BYTES) and not ctx.rules.extensible
    if can_pin and pool.size and pool.size > 0 and not pool.guessed:
        return [Change(POOL_BYTES, None, pool.size, "set")], "; pinning the pool keeps the saving out of it"
    resize = smaller(ctx, pool, None, _HOLDING_STEP)
    if resize is None or (resize.size is not None and not holds_a_request(pool, resize.size)):
        return [], "; part of the saving will go to the KV pool"
    return [resize.change], "; the lower utilization keeps the saving out of the pool"


def _frees(ctx: FailureContext, resize: Resize) -> str:
    if resize.change.to is not None or resize.change.name != UTILIZATION:
        return f"frees {format_bytes(resize.moved)}" if resize.moved else "frees what it takes from the KV pool"
    if resize.moved and ctx.total:
        return f"lowering it by {resize.moved / ctx.total:.2f} frees {format_bytes(resize.moved)}"
    return "each 0.05 less frees 5% of the GPU"

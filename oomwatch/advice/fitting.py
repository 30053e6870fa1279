"""A fix that gives vLLM a new KV pool must also let one request fit into it."""

from oomwatch.advice.pool import (
    IF_REFUSED,
    SHORTEST_USEFUL_CONTEXT,
    context_for,
    holds_a_request,
    pool_of,
    round_context,
    within_state_blocks,
)
from oomwatch.engine.version import parse_version
from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import CONTEXT, FailureContext
from oomwatch.records.incident import Change, Fix

_AUTO_LENGTH_SINCE = (0, 14, 0)


def with_fitting_context(ctx: FailureContext, fix: Fix | None, size: int | None = None) -> Fix | None:
    """`size` is the pool after the fix, where the ledger tells. None where no useful context would fit."""
    if fix is None or (size is not None and size <= 0):
        return None
    pool, length = pool_of(ctx), None
    fix = within_state_blocks(ctx, fix, size or 0)
    if size is not None and pool.request_bytes is not None:
        if holds_a_request(pool, size):
            return fix
        length = context_for(ctx, pool, size)
    elif all(change.to is not None for change in fix.changes) and (rank := expected(ctx, fix.changes)):
        length = round_context(rank.layout.longest_context(size or rank.pool.size - rank.pool.error))
        if length >= (ctx.count(CONTEXT) or (ctx.case.shape and ctx.case.shape.max_positions) or 0):
            return fix
    if length is None:
        return _without_figures(ctx, fix)
    if length < SHORTEST_USEFUL_CONTEXT:
        return None
    return _limited(ctx, fix, length, f"requests are limited to {length:,} tokens")


def _without_figures(ctx: FailureContext, fix: Fix) -> Fix:
    version = parse_version(ctx.launch.version)
    # In place of a limit that the user set, `auto` might raise it.
    if version and version >= _AUTO_LENGTH_SINCE and ctx.at_default(CONTEXT):
        return _limited(ctx, fix, "auto", "the context is cut to what the pool holds, if it must be")
    return Fix(fix.changes, fix.why, f"{fix.cost}; {IF_REFUSED}")


def _limited(ctx: FailureContext, fix: Fix, length: int | str, cost: str) -> Fix:
    others = [change for change in fix.changes if change.name != CONTEXT]
    limits = [change.to for change in fix.changes if change.name == CONTEXT and isinstance(change.to, int)]
    if limits and (isinstance(length, str) or limits[0] <= length):
        return fix
    return Fix([*others, Change(CONTEXT, ctx.count(CONTEXT), length, "down")], fix.why, f"{fix.cost}; {cost}")

"""`context_exceeds_kv` and `state_cache_too_small`: the pool is too small for what the flags promise."""

import math

from oomwatch.advice import avoid
from oomwatch.advice.capacity import eight_bit_cache, larger_pool_fix
from oomwatch.advice.pool import (
    START_TO_START,
    Pool,
    context_for,
    is_pinned,
    pool_of,
    round_context,
    within_state_blocks,
)
from oomwatch.advice.resize import larger
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import CONTEXT, SEQUENCES, FailureContext
from oomwatch.memory.failure_point import says
from oomwatch.records.incident import Avoid, Change, Fix
from oomwatch.records.units import GIB, format_bytes
from oomwatch.records.vocabulary import Confidence

_TOO_SHORT_TO_COME_FIRST = 1024
# Under 2, for states and windows that an 8-bit cache doesn't shrink.
_EIGHT_BIT_GAIN = 1.8
# What a few hundredths more of utilization can add, where the GPU's size isn't known.
_TOKENS_IN_A_FEW_HUNDREDTHS = 8192
_BYTES_IN_A_FEW_HUNDREDTHS = 4 * GIB


def context_exceeds_kv(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "context_too_long":
        return None
    pool, length = pool_of(ctx), ctx.count(CONTEXT)
    fitting = ctx.failure.figures.fitting_tokens or pool.tokens
    if ctx.point.serving:
        return _prompt_turned_away(ctx, pool)
    shorter, grown = _shorter(ctx, pool, fitting), _grown(ctx, pool)
    fits_in_eight_bits = _times_too_large(ctx, pool) < _EIGHT_BIT_GAIN
    short = shorter is None or (isinstance(to := shorter.changes[0].to, int) and to < _TOO_SHORT_TO_COME_FIRST)
    fixes = [
        *([grown, shorter] if short else [shorter, grown]),
        eight_bit_cache(ctx, pool) if fits_in_eight_bits else None,
        *([] if is_pinned(ctx) else lighter_weights(ctx)),
    ]
    tempting = [
        *avoid.when_the_pool_is_too_small(ctx),
        Avoid(f"lowering {SEQUENCES}", "the check is for a single request") if is_pinned(ctx) else None,
    ]
    summary = [
        _arithmetic(pool, length, fitting),
        "No limit was set, so vLLM took the model's own." if ctx.at_default(CONTEXT) else None,
    ]
    # Frames of vLLM's check, without its words, could also be those of an empty pool.
    confidence: Confidence = "high" if fitting or pool.size or says(ctx.case, "seq len", "KV cache") else "low"
    return Verdict(
        "context_exceeds_kv", confidence, summary, fixes, tempting, headline="Context too long for the KV pool"
    )


def state_cache_too_small(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "state_cache":
        return None
    blocks, present, pool = ctx.failure.figures.state_blocks, ctx.count(SEQUENCES), pool_of(ctx)
    summary = "A hybrid model keeps one block of Mamba state for each running request."
    if blocks:
        summary += f" The pool has {blocks:,}, and {SEQUENCES} {f'is {present:,}' if present else 'asks for more'}."
    new = max(1, int(blocks * 0.95)) if blocks and blocks < (present or math.inf) else None
    cost = f"at most {new:,} requests at a time" if new else "fewer requests at a time"
    fewer = Fix([Change(SEQUENCES, present, new, "down")], "every running request has a state block", cost)
    grown = None
    if blocks and present and pool.size and present > blocks:
        wanted = math.ceil(pool.size * (present / blocks * START_TO_START - 1))
        resize = larger(ctx, pool, wanted)
        grown = larger_pool_fix(ctx, pool, resize) if resize and (resize.moved or 0) >= wanted else None
    tempting = [*avoid.when_the_pool_is_too_small(ctx), Avoid(f"lowering {CONTEXT}", "a state's size is fixed")]
    headline = "Too few Mamba state blocks"
    return Verdict("state_cache_too_small", "high", [summary], [fewer, grown], tempting, headline=headline)


def _prompt_turned_away(ctx: FailureContext, pool: Pool) -> Verdict:
    """V0 may start with a pool that its longest prompts don't fit, and then drops them one by one."""
    size = f" of {pool.tokens:,} tokens" if pool.tokens else ""
    summary = f"A prompt needed more than the whole KV pool{size}. vLLM gave it an empty answer, and went on serving."
    resize = larger(ctx, pool, None)
    shorter = _shorter(ctx, pool, pool.tokens)
    if shorter:
        shorter.why = "such a prompt then gets an error instead, and a smaller profile leaves more for the pool"
    grown = larger_pool_fix(ctx, pool, resize) if resize else None
    fixes = [grown, shorter, *([] if is_pinned(ctx) else lighter_weights(ctx))]
    tempting = avoid.when_the_pool_is_too_small(ctx)
    return Verdict("context_exceeds_kv", "high", [summary], fixes, tempting, headline="Prompt too long for the KV pool")


def _arithmetic(pool: Pool, length: int | None, fitting: int | None) -> str:
    request = f"One request of {length:,} tokens" if length else f"One request of {CONTEXT}"
    if pool.request_bytes and pool.size:
        enough = f", enough for {fitting:,} tokens" if fitting else ""
        needed = format_bytes(pool.request_bytes)
        return f"{request} needs {needed} of KV cache; the pool has {format_bytes(pool.size)}{enough}."
    return f"{request} doesn't fit the KV pool" + (f", which holds {fitting:,}." if fitting else ".")


def _times_too_large(ctx: FailureContext, pool: Pool) -> float:
    if pool.size and pool.size > 0 and pool.request_bytes:
        return pool.request_bytes / pool.size
    length = ctx.count(CONTEXT)
    return length / pool.tokens if length and pool.tokens else math.inf


def _shorter(ctx: FailureContext, pool: Pool, fitting: int | None) -> Fix | None:
    if fitting:
        new: int | None = round_context(fitting * (1 if is_pinned(ctx) else 1 / START_TO_START))
    else:
        new = context_for(ctx, pool, pool.size) if pool.size else None
    present = ctx.count(CONTEXT)
    if new == 0 and not is_pinned(ctx):
        return None
    if not new or (present and new >= present):
        new = None
    cost = f"prompt and answer together are limited to {new:,} tokens" if new else "longer requests are refused"
    fix = Fix([Change(CONTEXT, present, new, "down")], "one request then fits the pool as it is", cost)
    return within_state_blocks(ctx, fix, pool.size or 0)


def _grown(ctx: FailureContext, pool: Pool) -> Fix | None:
    """Only where it is enough for the whole context, or may be."""
    length = ctx.count(CONTEXT)
    if not pool.size or not pool.request_bytes:
        times = _times_too_large(ctx, pool)
        within_reach = times < 1.5 or (length or math.inf) <= _TOKENS_IN_A_FEW_HUNDREDTHS
        resize = larger(ctx, pool, None, times / 0.9) if is_pinned(ctx) and 1 < times < math.inf else None
        resize = resize or (larger(ctx, pool, None) if within_reach and not is_pinned(ctx) else None)
        return larger_pool_fix(ctx, pool, resize) if resize else None
    # The message rounds both sizes to 0.01 GiB.
    wanted = max(1, math.ceil(pool.request_bytes * START_TO_START) + GIB // 100 - pool.size)
    resize = larger(ctx, pool, wanted)
    if resize is None or (resize.moved is not None and resize.moved < wanted):
        return None
    fix = larger_pool_fix(ctx, pool, resize)
    if resize.moved is None:
        if wanted > _BYTES_IN_A_FEW_HUNDREDTHS:
            return None
        fix.why += f"; the whole context needs {format_bytes(wanted)} more"
    return fix

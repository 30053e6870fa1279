"""`context_exceeds_kv` and `state_cache_too_small`: the pool is too small for what the flags promise."""

from oomwatch.causes.hints import pool_shortage
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import CONTEXT, SEQUENCES, FailureContext
from oomwatch.records.units import format_bytes
from oomwatch.records.vocabulary import Confidence

_SECOND_CHECK = "That is the pool's first size: after the warm-up vLLM makes it smaller, and checks again."


def context_exceeds_kv(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "context_too_long":
        return None
    facts, shortages = ctx.facts(), [pool_shortage(ctx, "context")]
    fitting, pool = ctx.failure.figures.fitting_tokens or facts.pool_tokens, ctx.memory.kv_pool_bytes
    if ctx.point.serving:
        # V0 may start with a pool that its longest prompts don't fit, and then drops them one by one.
        size = f" of {fitting:,} tokens" if fitting else ""
        dropped = f"A prompt needed more than the whole KV pool{size}. vLLM gave it an empty answer, and went on."
        return Verdict("context_exceeds_kv", "high", [dropped], shortages, headline="Prompt too long for the KV pool")
    length, needed = ctx.count(CONTEXT), facts.request_bytes
    request = f"One request of {length:,} tokens" if length else f"One request of {CONTEXT}"
    arithmetic = f"{request} doesn't fit the KV pool" + (f", which holds {fitting:,}." if fitting else ".")
    if needed and pool:
        enough = f", enough for {fitting:,} tokens" if fitting else ""
        arithmetic = f"{request} needs {format_bytes(needed)} of KV cache; the pool has {format_bytes(pool)}{enough}."
    summary = [
        arithmetic,
        "No limit was set, so vLLM took the model's own." if ctx.at_default(CONTEXT) else None,
        _SECOND_CHECK if shortages[0].step == "provisional" else None,
    ]
    # Frames of vLLM's check, without its words, could also be those of an empty pool.
    confidence: Confidence = "high" if fitting or pool or signs.says(ctx.failure, *signs.CONTEXT_REFUSED) else "low"
    return Verdict("context_exceeds_kv", confidence, summary, shortages, headline="Context too long for the KV pool")


def state_cache_too_small(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "state_cache":
        return None
    blocks, present = ctx.failure.figures.state_blocks, ctx.count(SEQUENCES)
    summary = "A hybrid model keeps one block of Mamba state for each running request."
    if blocks:
        summary += f" The pool has {blocks:,}, and {SEQUENCES} {f'is {present:,}' if present else 'asks for more'}."
    shortage = pool_shortage(ctx, "state")
    return Verdict("state_cache_too_small", "high", [summary], [shortage], headline="Too few Mamba state blocks")

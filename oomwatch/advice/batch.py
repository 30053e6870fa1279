"""Making a step smaller: fewer tokens, or fewer sequences."""

from oomwatch.advice.headroom import hold_pool
from oomwatch.engine.flags import LARGE_GPU_BYTES
from oomwatch.engine.frames import has_function
from oomwatch.memory.failure_context import BATCH, CHUNKING, CONTEXT, SEQUENCES, FailureContext
from oomwatch.records.incident import Change, Fix

_LOWEST_DEFAULT_SEQUENCES, _HIGHEST_DEFAULT_SEQUENCES = 256, 1024
_V0_CHUNK_TOKENS = 2048
_LOGPROB_ROWS = 1024
_SMALLEST_CHUNK_TOKENS = 64
_BLIND_CONTEXT_TOKENS = 8192


def fewer_tokens(ctx: FailureContext, what: str = "activations") -> Fix | None:
    """Cut the tokens of one step. `what` grows with them."""
    present, length = ctx.count(BATCH), ctx.count(CONTEXT)
    chunked = ctx.switch(CHUNKING)
    if chunked is False or (chunked is None and ctx.on_v0):
        return _chunk_prompts(ctx, what) if ctx.on_v0 else shorter_context(ctx)
    step = ctx.failure.step
    seen = step.prefill_tokens + step.decode_tokens if step else 0
    # The newer model runner already computes prompt logprobs in pieces.
    pieces = _LOGPROB_ROWS if has_function(ctx.failure.frames, "compute_prompt_logprobs_with_chunking") else None
    size = min(filter(None, (present, seen, pieces)), default=None)
    cost = "long prompts take more steps, so their first token comes later"
    if size is None:
        needs = f" (before vLLM 0.8, with {CHUNKING})" if ctx.may_be_unchunked else ""
        return Fix([Change(BATCH, direction="down")], f"{what} shrink with the tokens of a step{needs}", cost)
    new = _power_of_two_below(size / (4 if size >= 8192 or what != "activations" else 2))
    # vLLM refuses a step smaller than a hybrid model's block, the number of sequences, or some models' pictures.
    encoder = ctx.case.shape.encoder if ctx.case.shape else None
    large_gpu = (ctx.total or 0) >= LARGE_GPU_BYTES
    sequences = sequence_limit(ctx) or (_HIGHEST_DEFAULT_SEQUENCES if large_gpu else _LOWEST_DEFAULT_SEQUENCES)
    floors = (ctx.count("--block-size"), sequences, encoder.max_tokens if encoder else None)
    new = max(new, _SMALLEST_CHUNK_TOKENS, *(floor or 0 for floor in floors))
    if new >= size or (length and ctx.on_v0 and new > length):
        return None
    why = f"a step computes at most {new:,} tokens instead of {size:,}, so its {what} are {size / new:.2g}x smaller"
    return Fix([Change(BATCH, present, new, "down")], why, cost)


def shorter_context(ctx: FailureContext) -> Fix | None:
    """Where prompts aren't split, the context length is the size of the largest step."""
    present = ctx.count(CONTEXT)
    if present is not None and present <= 1024:
        return None
    new = _power_of_two_below(present / 2) if present else None
    changes = [Change(CONTEXT, present, new, "down")]
    batch = ctx.count(BATCH) if BATCH in ctx.launch.flags else None
    if batch and new and batch > max(new, sequence_limit(ctx) or 0):
        changes.append(Change(BATCH, batch, max(new, sequence_limit(ctx) or 0), "down"))
    why = "without chunked prefill a whole prompt is one step, and its activations grow with its length"
    if new is None:
        return Fix(changes, f"{why}; try {_BLIND_CONTEXT_TOKENS:,} if it is now longer", "longer requests are refused")
    return Fix(changes, why, f"requests are limited to {new:,} tokens")


def sequence_limit(ctx: FailureContext) -> int | None:
    return ctx.count(SEQUENCES) or ctx.failure.figures.warmup_requests


def fewer_sequences(ctx: FailureContext, what: str, seen: int | None = None) -> Fix | None:
    """Cut the sequences of one step to a quarter of the limit, or to half of those `seen` in the failed one."""
    present = sequence_limit(ctx)
    size = present or (_LOWEST_DEFAULT_SEQUENCES if ctx.at_default(SEQUENCES) else None)
    new = min(size or seen, seen) // 2 if seen else size // 4 or size // 2 if size else None
    if new == 0:
        return None
    cost = f"at most {new:,} requests at a time" if new else "fewer requests at a time"
    return Fix([Change(SEQUENCES, present, new, "down")], f"{what} in proportion to the sequences of a step", cost)


def with_pool_held(ctx: FailureContext, fix: Fix | None) -> Fix | None:
    if fix is None:
        return None
    changes, reason = hold_pool(ctx)
    if fix.changes[0].to is not None and any(change.to is None for change in changes):
        changes, reason = [], "; also lower the utilization by 0.02, or the saving goes to the KV pool"
    return Fix([*fix.changes, *changes], fix.why + reason, fix.cost)


def still_chunked(ctx: FailureContext, fix: Fix) -> Fix:
    """V0 chunks prompts by itself only above 32K, so a shorter context would silently turn that off."""
    names = {change.name for change in fix.changes}
    if not ctx.on_v0 or not names & {CONTEXT, BATCH} or CHUNKING in names | ctx.launch.flags.keys():
        return fix
    if not ctx.switch(CHUNKING):
        return fix
    why = f"{fix.why}; {CHUNKING} keeps on what V0 turns on by itself only for long contexts"
    return Fix([*fix.changes, Change(CHUNKING, None, True, "set")], why, fix.cost)


def _chunk_prompts(ctx: FailureContext, what: str) -> Fix | None:
    present = ctx.count(BATCH)
    new = max(_V0_CHUNK_TOKENS, sequence_limit(ctx) or 0)
    if present is not None and present <= new:
        new = max(present // 4, sequence_limit(ctx) or 0, _SMALLEST_CHUNK_TOKENS)
    if not ctx.has_flag(CHUNKING) or (present is not None and new >= present):
        return shorter_context(ctx)
    whole = f"up to {present:,}" if present else "a whole prompt's"
    return Fix(
        [Change(CHUNKING, ctx.switch(CHUNKING), True, "set"), Change(BATCH, present, new, "down")],
        f"a step computes {new:,} tokens instead of {whole}, and its {what} shrink in proportion",
        "long prompts take more steps; some multimodal and pooling models can't be chunked on this engine",
    )


def _power_of_two_below(number: float) -> int:
    return 1 << (max(1, int(number)).bit_length() - 1)

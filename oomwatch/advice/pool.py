"""The KV pool's size, and what a pool of another size would hold."""

import math
from dataclasses import dataclass

from oomwatch.engine.flags import parse_int
from oomwatch.engine.kv_cache import kv_bytes_per_token, kv_layout, longest_context, request_bytes
from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import CONTEXT, POOL_BYTES, SEQUENCES, FailureContext
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import GIB

CPU_POOL = "VLLM_CPU_KVCACHE_SPACE"
BLOCKS = "--num-gpu-blocks-override"
# The profiled peak and non-torch memory seldom take more of a GPU.
_USUAL_PEAK_SHARE = 0.08
SHORTEST_USEFUL_CONTEXT = 512
# A profiled pool's size varies a little from one start to the next.
START_TO_START = 1.02
IF_REFUSED = f"if vLLM then refuses the context length, lower {CONTEXT} to the figure that it prints"


@dataclass(frozen=True, slots=True)
class Pool:
    # Negative where the budget is overdrawn.
    size: int | None
    tokens: int | None
    # What one request of `--max-model-len` takes.
    request_bytes: int | None
    # The size is a cautious guess, good for checking a fix but not for pinning.
    guessed: bool = False


def pool_of(ctx: FailureContext) -> Pool:
    memory, figures, shape = ctx.case.memory, ctx.failure.figures, ctx.case.shape
    length, tokens = ctx.count(CONTEXT), ctx.ledger.kv_tokens or figures.fitting_tokens
    # On the CPU the log rounds a small pool to 0.01 GiB; the flag is exact.
    sizes = (_pinned_bytes(ctx), memory.kv_pool_bytes, figures.kv_available_bytes)
    size = next((size for size in sizes if size is not None), None)
    if size is None and tokens and shape:
        size = tokens * kv_bytes_per_token(shape, ctx.launch)
    guessed = size is None and ctx.failure.kind in ("gpu_allocation", "kv_pressure") and not is_pinned(ctx)
    if guessed:
        size = _likely_size(ctx)
    needed = figures.kv_needed_bytes
    if needed is None and size and size > 0:
        concurrency = memory.max_concurrency or (tokens / length if tokens and length else None)
        needed = math.ceil(size / concurrency) if concurrency else None
    if needed is None and shape and length:
        needed = request_bytes(shape, ctx.launch, length, ctx.total)
    return Pool(size, tokens, needed, guessed)


def holds_a_request(pool: Pool, size: int) -> bool:
    return size > START_TO_START * (pool.request_bytes or 0)


def context_for(ctx: FailureContext, pool: Pool, size: int) -> int | None:
    """A round context length that a pool of `size` holds."""
    length, shape = ctx.count(CONTEXT), ctx.case.shape
    estimates = []
    if pool.tokens and pool.size and pool.size > 0:
        estimates.append(pool.tokens * size / pool.size)
    if length and pool.request_bytes:
        estimates.append(length * size / pool.request_bytes)
    if shape:
        estimates.append(longest_context(shape, ctx.launch, size, ctx.total))
    # Sliding windows and Mamba states make the need fall more slowly than the length.
    return round_context(0.9 * min(estimates)) if estimates else None


def within_state_blocks(ctx: FailureContext, fix: Fix, size: int) -> Fix:
    """A hybrid model also refuses to start with fewer blocks in the pool than `--max-num-seqs`."""
    shape, present = ctx.case.shape, ctx.count(SEQUENCES)
    if shape is None or shape.recurrence is None or ctx.on_v0 or present is None:
        return fix
    most = int(kv_layout(shape, ctx.launch, ctx.total).blocks(size) / START_TO_START) - 1
    if not 0 < most < present or any(change.name == SEQUENCES for change in fix.changes):
        return fix
    cost = f"{fix.cost}; it holds Mamba states for {most:,} requests"
    return Fix([*fix.changes, Change(SEQUENCES, present, most, "down")], fix.why, cost)


def round_context(tokens: float) -> int:
    step = 1024 if tokens >= 16384 else 256 if tokens >= 2048 else 64 if tokens >= 64 else 1
    return max(0, int(tokens) // step * step)


def is_pinned(ctx: FailureContext) -> bool:
    return ctx.rules.pinned or ctx.on_cpu


def _pinned_bytes(ctx: FailureContext) -> int | None:
    if ctx.on_cpu and (gibibytes := parse_int(ctx.launch.env.get(CPU_POOL))):
        return gibibytes * GIB
    return None if ctx.count(BLOCKS) else ctx.count(POOL_BYTES)


def _likely_size(ctx: FailureContext) -> int | None:
    """On the low side, so that a cut is sure to leave one request's worth."""
    weights = ctx.case.memory.weights_bytes
    if rank := expected(ctx):
        size = rank.pool.size - rank.pool.error
    elif weights and ctx.total and ctx.utilization and ctx.ledger.kv_tokens:
        size = round((ctx.utilization - _USUAL_PEAK_SHARE) * ctx.total) - weights
    else:
        return None
    return size if size > 0 else None

"""vLLM's check of the free memory at start-up: `utilization_too_high`, or `other_process`."""

from oomwatch.causes.neighbours import (
    NEIGHBOUR,
    REFUSED_HEADLINE,
    SMALLEST_NEIGHBOUR_BYTES,
    holder_gap,
    was_alone,
    who_else,
)
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.network import most_network_bytes
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES
from oomwatch.memory.shortage import Shortage
from oomwatch.records.units import GIB, format_bytes, share_of
from oomwatch.records.vocabulary import Confidence

_CHECK = Shortage("free_check")
# On the largest GPUs, in a replica over many nodes, NCCL's buffers alone take 4 to 5 GiB of 178.
_LARGE_CONTEXT_SHARE = 0.03
# What CUDA reports on the 128 GB machines with one memory for host and GPU.
_UNIFIED_MEMORY_GIB = (115, 125)


def free_memory_check(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "free_memory_check":
        return None
    free, total, share = ctx.allocation.free_bytes, ctx.allocation.total_bytes, ctx.utilization
    if free is None or not total:
        summary = "At start-up, less memory was free than the utilization asks for. The log's figures are cut off."
        return Verdict("utilization_too_high", "low", [summary], [_CHECK, NEIGHBOUR], headline=REFUSED_HEADLINE)
    held = total - free
    asked = f"Utilization {share:g} asks for {format_bytes(share * total)}" if share else "vLLM asked for more"
    missing = f": {format_bytes(share * total - free)} too little" if share and share * total > free else ""
    facts = f"{asked}, but {share_of(free, total)} were free at start-up{missing}."
    leftovers = sum(process.used_bytes or 0 for process in ctx.neighbours if process.owner == "leftover")
    own_at_most = min(max(CONTEXT_OR_DESKTOP_BYTES, _LARGE_CONTEXT_SHARE * total), total / 2)
    if held <= own_at_most and leftovers < SMALLEST_NEIGHBOUR_BYTES:
        holder = f"The other {format_bytes(held)} is about what a CUDA context or a desktop holds."
        shortages = [_CHECK, NEIGHBOUR if held > GIB else None]
        return Verdict(
            "utilization_too_high", "high", [facts, holder, who_else(ctx)], shortages, headline=REFUSED_HEADLINE
        )
    if was_alone(ctx) and (own := ctx.gpu and ctx.gpu.vllm_bytes) and held - own < SMALLEST_NEIGHBOUR_BYTES:
        holder = f"vLLM itself held the other {format_bytes(held)}, for its CUDA context and its network buffers."
        return Verdict("utilization_too_high", "high", [facts, holder], [_CHECK], headline=REFUSED_HEADLINE)
    seen = sum(process.used_bytes or SMALLEST_NEIGHBOUR_BYTES for process in ctx.neighbours)
    if held <= most_network_bytes(ctx.launch, total, before_weights=True) and seen < SMALLEST_NEIGHBOUR_BYTES:
        holder = f"The other {format_bytes(held)} may be vLLM's own network buffers, or another process."
        shortages, gaps = [_CHECK, NEIGHBOUR], [holder_gap(ctx)]
        return Verdict("utilization_too_high", "medium", [facts, holder], shortages, gaps, REFUSED_HEADLINE)
    holder = who_else(ctx) or f"{format_bytes(held)} is more than vLLM's own context takes: another process holds it."
    shortages = [NEIGHBOUR, _CHECK]
    confidence: Confidence = "high" if held > 1.5 * own_at_most or ctx.neighbours else "medium"
    if not ctx.neighbours and _UNIFIED_MEMORY_GIB[0] < total / GIB < _UNIFIED_MEMORY_GIB[1] and held < total / 4:
        holder += " On a machine whose GPU shares the host's RAM, that may be the system and its page cache."
        shortages, confidence = [_CHECK, NEIGHBOUR], "medium"
    return Verdict("other_process", confidence, [facts, holder], shortages, [holder_gap(ctx)], REFUSED_HEADLINE)

"""`fragmentation`: PyTorch held enough unused memory, but not in one piece."""

from oomwatch.causes.hints import allocation_shortage
from oomwatch.causes.sentences import needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.probed import larger_survivor
from oomwatch.memory.shortage import Shortage
from oomwatch.records.units import GIB, format_bytes

# Some cache is always in pieces. It is the cause only where it is this much of the GPU.
_STRANDED_SHARE = 0.04
_STRANDED_SHARE_AMONG_WEIGHTS = 0.15


def measured_fragmentation(ctx: FailureContext) -> Verdict | None:
    """A step that had fitted before failed, with much memory cached: the work is not to blame."""
    earlier = larger_survivor(ctx.case.probe) if ctx.case.probe else None
    if earlier is None or (sentence := stranded(ctx)) is None:
        return None
    summary = [
        needed_and_free(ctx, "An allocation"),
        sentence,
        f"An earlier step, at least as large, had taken {format_bytes(earlier.working_bytes)} without failing.",
    ]
    return Verdict("fragmentation", "high", summary, [Shortage("fragments"), allocation_shortage(ctx)])


def fragmented_weights(ctx: FailureContext) -> Verdict | None:
    too_large = (ctx.weights or 0) > (ctx.total or 0)
    if ctx.point.stage != "weights" or too_large:
        return None
    return fragmentation(ctx, _STRANDED_SHARE_AMONG_WEIGHTS)


def fragmentation(ctx: FailureContext, share: float = _STRANDED_SHARE) -> Verdict | None:
    if (sentence := stranded(ctx, share)) is None:
        return None
    summary = [needed_and_free(ctx, "An allocation"), sentence]
    return Verdict("fragmentation", "medium", summary, [Shortage("fragments"), allocation_shortage(ctx)])


def stranded(ctx: FailureContext, share: float = _STRANDED_SHARE) -> str | None:
    """Return a sentence on PyTorch's unused cache, where that is large enough to be worth blaming."""
    size, requested = ctx.cached_bytes, ctx.allocation.requested_bytes
    if ctx.failure.kind != "gpu_allocation" or not size or not requested:
        return None
    if size < max(requested, GIB, share * (ctx.total or 0)):
        return None
    allocator = ctx.probed.allocator if ctx.probed else None
    pieces = f"in pieces of at most {format_bytes(allocator.largest_free_block_bytes)}" if allocator else None
    return f"PyTorch held another {format_bytes(size)} unused, but {pieces or 'not in one piece'}."

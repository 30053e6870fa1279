"""`weights_too_large`."""

from oomwatch.causes.sentences import likely_size, needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.memory.shortage import Shortage
from oomwatch.records.units import MIB, share_of
from oomwatch.records.vocabulary import Confidence

# Loading frees little. A larger unused cache hints at later work, whose lines the paste left out.
_MOST_CACHE_AFTER_LOADING_BYTES = 256 * MIB


def weights_too_large(ctx: FailureContext) -> Verdict | None:
    confidence = _confidence(ctx)
    if confidence is None:
        return None
    held, total = ctx.allocation.torch_allocated_bytes, ctx.total
    converting = signs.passes_through(ctx.failure, signs.CONVERTING_WEIGHTS)
    summary = [
        f"The weights had taken {share_of(held, total)}." if held and total else None,
        needed_and_free(ctx, "Converting them to the kernel's layout" if converting else "Loading the model"),
        likely_size(ctx),
        "To quantize while loading, vLLM first needs room for the 16-bit weights."
        if converting and "--quantization" in ctx.launch.flags and ctx.text("--quantization") == "fp8"
        else None,
    ]
    unseen = Shortage("neighbour", condition="if the GPU is shared") if total is None else None
    shortages = [Shortage("weights"), unseen, Shortage("fragments")]
    return Verdict("weights_too_large", confidence, summary, shortages, phase="load")


def _confidence(ctx: FailureContext) -> Confidence | None:
    point, weights, total = ctx.point, ctx.weights, ctx.total
    if ctx.failure.kind != "gpu_allocation" or point.serving:
        return None
    if point.stage == "weights":
        if not point.certain and (ctx.allocation.torch_unallocated_bytes or 0) > _MOST_CACHE_AFTER_LOADING_BYTES:
            return "low"
        # Without sizes, a neighbour can't be ruled out.
        return "high" if point.certain and ctx.allocation.torch_allocated_bytes else "medium"
    if point.stage is not None or point.work is not None or has_graphs(ctx.allocation):
        return None
    if ctx.case.memory.weights_bytes is not None or not weights or not total:
        return None
    # Weights come in small pieces, so they fail only once the GPU is nearly full.
    return "low" if weights > 0.95 * total and (ctx.allocation.free_bytes or 0) < total / 5 else None

"""Work that needed more than the headroom: the multimodal encoder, a prefill or a decode batch."""

from collections.abc import Sequence

from oomwatch.advice import avoid
from oomwatch.advice.actions import expandable_segments, free_gpu_if_enough
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, shorter_context, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.media import fewer_media, smaller_media
from oomwatch.advice.sentences import counted, needed_and_free, outside_budget, pool_share
from oomwatch.causes.unexplained import stranded_bytes
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.records.incident import Fix
from oomwatch.records.units import MIB, format_bytes
from oomwatch.records.vocabulary import Cause, Confidence, Phase

# A thousand sequences through the widest MLP stay below this.
_LARGEST_DECODE_TENSOR_BYTES = 256 * MIB


def encoder(ctx: FailureContext) -> Verdict | None:
    if not ctx.failed_serving() or ctx.point.work != "encoder":
        return None
    summary = [needed_and_free(ctx, "Encoding a request's images, audio or video")]
    fixes = [fewer_media(ctx), smaller_media(ctx)]
    if ctx.point.serving or has_graphs(ctx.allocation):
        return _verdict(ctx, "multimodal_encoder", "high", "prefill", summary, fixes)
    # A lower utilization helps only while serving; these two help in the profile too.
    summary.append("The traceback is cut, so these may have been the memory profile's dummy items.")
    return Verdict("multimodal_encoder", "medium", summary, [*fixes, shrink_pool(ctx)], phase="unknown")


def prefill(ctx: FailureContext) -> Verdict | None:
    confidence = _prefill_confidence(ctx) if ctx.failed_serving() else None
    if confidence is None:
        return None
    step = ctx.failure.step
    if step and step.prefill_tokens:
        longest = max(step.longest_context_tokens or 0, step.longest_prompt_tokens or 0)
        depth = f", in a context of {longest:,}" if longest > step.prefill_tokens else ""
        subject, doubt = f"A step of {counted(step.prefill_tokens, 'prompt token')}{depth}{depth and ','}", None
    elif ctx.point.work == "prefill":
        subject, doubt = "A prefill kernel", None
    else:
        subject, doubt = "A step", "No scheduler dump shows its batch, but " + _sign_of_prefill(ctx)
    smaller = [
        with_pool_held(ctx, fewer_tokens(ctx)),
        with_pool_held(ctx, shorter_context(ctx)) if ctx.may_be_unchunked else None,
        fewer_media(ctx) if step and step.multimodal else None,
    ]
    return _verdict(ctx, "prefill_activations", confidence, "prefill", [needed_and_free(ctx, subject), doubt], smaller)


def decode(ctx: FailureContext) -> Verdict | None:
    step, work = ctx.failure.step, ctx.point.work
    dumped = step is not None and step.decode_tokens > 0
    if not ctx.failed_serving() or not (dumped or work in ("decode", "sampler") or ctx.case.phase == "decode"):
        return None
    workload = ctx.failure.workload
    sequences = step.decode_requests + step.prefill_requests if step else workload.running if workload else None
    doing = "Sampling" if work == "sampler" else "Decoding"
    summary = [needed_and_free(ctx, f"{doing} {counted(sequences, 'sequence')}" if sequences else doing)]
    confidence: Confidence = "high" if dumped else "medium" if work in ("decode", "sampler") else "low"
    fewer = with_pool_held(ctx, fewer_sequences(ctx, "the step's buffers shrink", sequences))
    return _verdict(ctx, "decode_batch", confidence, "decode", summary, [fewer])


def _verdict(
    ctx: FailureContext,
    cause: Cause,
    confidence: Confidence,
    phase: Phase,
    summary: Sequence[str | None],
    own: list[Fix | None],
) -> Verdict:
    usage = ctx.failure.workload.kv_usage if ctx.failure.workload else None
    unused = (
        f"The pool was only {usage:.0%} full, but other work can't use its memory." if usage and usage < 0.7 else None
    )
    fixes = [shrink_pool(ctx), *own, expandable_segments(ctx), free_gpu_if_enough(ctx)]
    if stranded := stranded_bytes(ctx):
        fixes.insert(0, expandable_segments(ctx))
        summary = [*summary, f"PyTorch held another {format_bytes(stranded)} unused, but not in one piece."]
    summary = [*summary, pool_share(ctx), outside_budget(ctx), unused]
    return Verdict(cause, confidence, summary, fixes, avoid.when_headroom_ran_out(ctx), phase=phase)


def _prefill_confidence(ctx: FailureContext) -> Confidence | None:
    step, work = ctx.failure.step, ctx.point.work
    if step and (step.prefill_tokens or step.decode_tokens):
        if work == "sampler" and step.decode_requests > 8 * max(1, step.prefill_requests):
            return None
        return "high" if step.prefill_tokens > step.decode_tokens else "medium" if work == "prefill" else None
    if work in ("prefill", "decode", "sampler"):
        return None if work != "prefill" else "high" if ctx.point.serving else "medium"
    large = (ctx.allocation.requested_bytes or 0) > _LARGEST_DECODE_TENSOR_BYTES
    if ctx.case.phase in ("prefill", "idle") or (large and (work == "forward" or ctx.case.live)):
        return "medium"
    return "low" if work == "forward" and ctx.case.phase != "decode" else None


def _sign_of_prefill(ctx: FailureContext) -> str:
    if ctx.case.phase == "prefill":
        return "prompts were being computed just before."
    if ctx.case.phase == "idle":
        return "the server was idle just before, and a request begins with its prompt."
    if (ctx.allocation.requested_bytes or 0) > _LARGEST_DECODE_TENSOR_BYTES:
        return "decoding needs no tensor of that size."
    return "it failed inside the model, whose peaks come from prompts far more often than from decoding."

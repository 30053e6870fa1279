"""Work that needed more than the headroom: the multimodal encoder, a prefill or a decode batch."""

import math
from collections.abc import Sequence

from oomwatch.causes.fragmentation import stranded
from oomwatch.causes.sentences import needed_and_free, outside_budget, pool_share
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.frames import Work
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.memory.shortage import Shortage
from oomwatch.memory.stand_ins import USUAL_VOCABULARY
from oomwatch.records.failure import FailedStep
from oomwatch.records.units import MIB, counted
from oomwatch.records.vocabulary import Cause, Confidence, Phase

# A thousand sequences through the widest MLP stay below this.
_LARGEST_DECODE_TENSOR_BYTES = 256 * MIB
# In Llama 3.1 8B, a sequence's float32 logits (501 KiB) take as much as six tokens in its MLP (84 KiB each).
_TOKENS_LIKE_A_SEQUENCE = 6


def encoder(ctx: FailureContext) -> Verdict | None:
    if not ctx.failed_serving() or ctx.point.work != "encoder":
        return None
    summary = [needed_and_free(ctx, "Encoding a request's images, audio or video")]
    if ctx.point.serving or has_graphs(ctx.allocation):
        return _verdict(ctx, "multimodal_encoder", "high", "prefill", summary, "encoder")
    # A lower utilization helps only while serving; fewer and smaller items help in the profile too.
    summary.append("The traceback is cut, so this may have happened at start-up, in the memory profile.")
    shortages = [Shortage("media"), Shortage("serving", "encoder", condition="if it was serving")]
    return Verdict("multimodal_encoder", "medium", summary, shortages, phase="unknown")


def prefill(ctx: FailureContext) -> Verdict | None:
    confidence = _prefill_confidence(ctx) if ctx.failed_serving() else None
    if confidence is None:
        return None
    step, doubt = ctx.failure.step, None
    if step and step.prefill_tokens:
        longest = max(step.longest_context_tokens or 0, step.longest_prompt_tokens or 0)
        depth = f", in a context of {longest:,}" if longest > step.prefill_tokens else ""
        decoded = f" and {counted(step.decode_tokens, 'decode token')}" if step.decode_tokens else ""
        subject = f"A step of {counted(step.prefill_tokens, 'prompt token')}{decoded}{depth}{depth and ','}"
    elif ctx.point.work == "prefill":
        subject = "A prefill kernel"
    else:
        subject, doubt = "A step", "No scheduler dump shows its batch, but " + _sign_of_prefill(ctx)
    return _verdict(
        ctx, "prefill_activations", confidence, "prefill", [needed_and_free(ctx, subject), doubt], "prefill"
    )


def decode(ctx: FailureContext) -> Verdict | None:
    step, work = ctx.failure.step, ctx.point.work
    dumped = step is not None and (step.decode_tokens > 0 or work == "sampler")
    if not ctx.failed_serving() or not (dumped or work in ("decode", "sampler") or ctx.case.phase == "decode"):
        return None
    workload = ctx.failure.workload
    sequences = step.decode_requests + step.prefill_requests if step else workload.running if workload else None
    doing = "Sampling" if work == "sampler" else "Decoding"
    summary = [needed_and_free(ctx, f"{doing} {counted(sequences, 'sequence')}" if sequences else doing)]
    confidence: Confidence = "high" if dumped else "medium" if work in ("decode", "sampler") else "low"
    if step and step.prefill_tokens > step.decode_tokens and work != "sampler":
        prompts = counted(step.prefill_tokens, "prompt token")
        summary.append(f"The step also held {prompts}, which need less memory than sampling that many sequences.")
        confidence = "medium"
    return _verdict(ctx, "decode_batch", confidence, "decode", summary, "decode")


def _verdict(
    ctx: FailureContext,
    cause: Cause,
    confidence: Confidence,
    phase: Phase,
    summary: Sequence[str | None],
    work: Work,
) -> Verdict:
    usage = ctx.failure.workload.kv_usage if ctx.failure.workload else None
    unused = (
        f"The pool was only {usage:.0%} full, but other work can't use its memory." if usage and usage < 0.7 else None
    )
    media = work == "encoder" or (ctx.failure.step and ctx.failure.step.multimodal)
    # Prompt logprobs would have come next in that step.
    work = "logprobs" if work == "prefill" and ctx.failure.step and ctx.failure.step.prompt_logprobs else work
    shortages = [Shortage("serving", work), Shortage("media") if media else None, Shortage("fragments")]
    if in_pieces := stranded(ctx):
        shortages.insert(0, shortages.pop())
        summary = [*summary, in_pieces]
    summary = [*summary, pool_share(ctx), outside_budget(ctx), unused]
    return Verdict(cause, confidence, summary, shortages, phase=phase)


def _prefill_confidence(ctx: FailureContext) -> Confidence | None:
    step, work = ctx.failure.step, ctx.point.work
    if step and (step.prefill_tokens or step.decode_tokens):
        if work == "sampler" and step.decode_requests + step.prefill_requests > 1:
            return None  # its tensors grow with the sequences, whatever else the step holds
        if work != "prefill" and _sampling_needs_more(ctx, step):
            return None
        return "high" if step.prefill_tokens > step.decode_tokens else "medium" if work == "prefill" else None
    if work in ("prefill", "decode", "sampler"):
        return None if work != "prefill" else "high" if ctx.point.serving else "medium"
    large = (ctx.allocation.requested_bytes or 0) > _LARGEST_DECODE_TENSOR_BYTES
    if ctx.case.phase in ("prefill", "idle") or (large and (work == "forward" or ctx.case.live)):
        return "medium"
    return "low" if work == "forward" and ctx.case.phase != "decode" else None


def _sampling_needs_more(ctx: FailureContext, step: FailedStep) -> bool:
    """Return whether the batch's logits outweigh the step's prompts, and the tensor that failed too."""
    vocabulary = ctx.case.shape.vocab_size if ctx.case.shape else USUAL_VOCABULARY
    logits, requested = 4 * vocabulary * step.decode_requests, ctx.allocation.requested_bytes or math.inf
    return requested < logits and step.prefill_tokens < _TOKENS_LIKE_A_SEQUENCE * step.decode_requests


def _sign_of_prefill(ctx: FailureContext) -> str:
    if ctx.case.phase == "prefill":
        return "prompts were being computed just before."
    if ctx.case.phase == "idle":
        return "the server was idle just before, and a request begins with its prompt."
    if (ctx.allocation.requested_bytes or 0) > _LARGEST_DECODE_TENSOR_BYTES:
        return "decoding needs no tensor of that size."
    return "it failed inside the model. There, prompts cause most peaks."

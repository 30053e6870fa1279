"""`logprobs`: logits for every prompt token, which the memory profile doesn't cover."""

from oomwatch.causes.sentences import needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import SEQUENCES, FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.memory.tensors import LARGEST_VOCABULARY
from oomwatch.records.vocabulary import Confidence, Phase

# A sort's scratch space is the largest buffer that sampling takes: 12 bytes a logit.
_SORT_BYTES_PER_LOGIT = 12
_DEFAULT_V0_SEQUENCES = 256


def logprobs(ctx: FailureContext) -> Verdict | None:
    on_host = ctx.failure.kind == "host_allocation" and ctx.on_cpu
    step, work = ctx.failure.step, ctx.point.work
    if not (ctx.failed_serving() or (on_host and ctx.point.serving is not False)):
        return None
    # An evaluation harness scores answers by their prompt logprobs.
    scoring = any("loglikelihood" in frame.function for frame in ctx.failure.frames)
    asked = (scoring or (step is not None and step.prompt_logprobs)) and work in (None, "sampler")
    if work != "logprobs" and not asked and not _too_many_logits(ctx):
        return None
    sampled_only = step is not None and not step.prefill_tokens
    summary = [
        needed_and_free(ctx, "Computing logprobs"),
        "A request asked for logprobs."
        if sampled_only
        else "Prompt logprobs (or echo) take a row of logits for every prompt token of a step.",
        "vLLM's memory profile leaves no room for them.",
    ]
    confidence: Confidence = "high" if work == "logprobs" else "medium"
    phase: Phase = "decode" if sampled_only else "prefill"
    shortages = [Shortage("serving", "sampler" if sampled_only else "logprobs"), Shortage("host") if on_host else None]
    headline = "Out of host memory" if on_host else None
    return Verdict("logprobs", confidence, summary, [*shortages, Shortage("requests")], headline=headline, phase=phase)


def _too_many_logits(ctx: FailureContext) -> bool:
    """V0 runs prompt logprobs through the sampler. A buffer too large for one row a sequence gives them away."""
    shape = ctx.case.shape
    rows = ctx.count(SEQUENCES) or _DEFAULT_V0_SEQUENCES
    largest = rows * (shape.vocab_size if shape else LARGEST_VOCABULARY) * _SORT_BYTES_PER_LOGIT
    return ctx.on_v0 and ctx.point.work == "sampler" and (ctx.allocation.requested_bytes or 0) > 1.05 * largest

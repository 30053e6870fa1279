"""`logprobs`: logits for every prompt token, which the memory profile doesn't cover."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import limit_requests, more_host_memory
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, sequence_limit, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.sentences import needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.frames import has_function
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.tensors import LARGEST_VOCABULARY
from oomwatch.records.incident import Avoid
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
    scoring = has_function(ctx.failure.frames, "loglikelihood", "_loglikelihood_tokens", "loglikelihood_rolling")
    asked = (scoring or (step is not None and step.prompt_logprobs)) and work in (None, "sampler")
    if work != "logprobs" and not asked and not _too_many_logits(ctx):
        return None
    sampled_only = step is not None and not step.prefill_tokens
    summary = [
        needed_and_free(ctx, "Computing logprobs"),
        "A request asked for logprobs, which vLLM's memory profile leaves no room for."
        if sampled_only
        else "Prompt logprobs (or echo) take a row of logits for every prompt token of a step, which vLLM's memory"
        " profile leaves no room for.",
    ]
    smaller = fewer_sequences(ctx, "the logits shrink") if sampled_only else fewer_tokens(ctx, "logits")
    refuse = limit_requests("refuse prompt_logprobs and echo in front of vLLM, or give them their own server")
    confidence: Confidence = "high" if work == "logprobs" else "medium"
    phase: Phase = "decode" if sampled_only else "prefill"
    if on_host:
        fixes = [smaller, more_host_memory(ctx), refuse]
        return Verdict("logprobs", confidence, summary, fixes, headline="Out of host memory", phase=phase)
    fixes = [with_pool_held(ctx, smaller), shrink_pool(ctx), refuse]
    tempting = [Avoid("lowering --max-logprobs", "the whole vocabulary is computed first")]
    return Verdict("logprobs", confidence, summary, fixes, [*avoid.when_headroom_ran_out(ctx), *tempting], phase=phase)


def _too_many_logits(ctx: FailureContext) -> bool:
    """V0 runs prompt logprobs through the sampler. A buffer too large for one row a sequence gives them away."""
    shape = ctx.case.shape
    rows = sequence_limit(ctx) or _DEFAULT_V0_SEQUENCES
    largest = rows * (shape.vocab_size if shape else LARGEST_VOCABULARY) * _SORT_BYTES_PER_LOGIT
    return ctx.on_v0 and ctx.point.work == "sampler" and (ctx.allocation.requested_bytes or 0) > 1.05 * largest

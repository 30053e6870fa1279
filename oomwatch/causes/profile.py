"""`profile_activations` and `multimodal_encoder`: the memory profile's dummy batch didn't fit beside the weights."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import expandable_segments
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, shorter_context
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.media import fewer_media, smaller_media, takes_pictures
from oomwatch.advice.sentences import needed_and_free, weights_share
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.frames import in_file
from oomwatch.memory.failure_context import BATCH, CONTEXT, FailureContext
from oomwatch.memory.model_size import weights_per_gpu
from oomwatch.records.incident import Change, Fix
from oomwatch.records.vocabulary import Confidence

_TEXT_ONLY = "--language-model-only"


def encoder_profile(ctx: FailureContext) -> Verdict | None:
    media_tokens = ctx.failure.figures.multimodal_tokens
    in_encoder = ctx.point.work == "encoder"
    if not ctx.failed_loading("profile", None) or not (in_encoder or _profiled_much_media(ctx)):
        return None
    summary = [
        needed_and_free(ctx, "The multimodal encoder" if in_encoder else "The memory profile"),
        "The profile encodes the most and the largest items that a prompt may hold"
        + (f": {media_tokens:,} tokens' worth." if media_tokens else "."),
        weights_share(ctx),
    ]
    confidence: Confidence = "high" if in_encoder else "medium"
    return Verdict("multimodal_encoder", confidence, summary, _less_media(ctx), avoid.before_the_pool(ctx))


def profile_activations(ctx: FailureContext) -> Verdict | None:
    dummy_batch = ctx.failed_loading(None) and ctx.point.work is not None
    if not dummy_batch and not ctx.failed_loading("profile"):
        return None
    tokens, weights = ctx.count(BATCH), weights_per_gpu(ctx)
    summary = [
        needed_and_free(ctx, f"The profile's dummy batch{f' of {tokens:,} tokens' if tokens else ''}"),
        weights_share(ctx),
        "The traceback is cut: it may have been a later dummy batch, in warm-up." if dummy_batch else None,
    ]
    # V0 allocates a hybrid model's states in the first forward pass.
    per_sequence = ctx.point.work == "sampler" or in_file(ctx.failure.frames, "mamba_cache.py", "minimax_cache.py")
    fixes = [shorter_context(ctx) if ctx.may_be_unchunked else None, fewer_tokens(ctx)]
    fixes = [fewer_sequences(ctx, "this buffer shrinks"), *fixes] if per_sequence else fixes
    if ctx.point.work is None and takes_pictures(ctx):
        summary.append("The traceback is cut before the model, so it may have been the multimodal encoder.")
        fixes = [fix for fix in fixes if fix]
        fixes[1:1] = _less_media(ctx)[:2]
    if weights and ctx.total and weights > 0.9 * ctx.total:  # no batch would leave room for a pool
        fixes = [next(fix for fix in lighter_weights(ctx) if fix), *fixes, *lighter_weights(ctx)]
    else:
        fixes = [*fixes, shrink_pool(ctx) if dummy_batch else None, *lighter_weights(ctx)]
    tempting = [] if dummy_batch else avoid.before_the_pool(ctx)
    return Verdict("profile_activations", ctx.point.confidence, summary, [*fixes, expandable_segments(ctx)], tempting)


def _profiled_much_media(ctx: FailureContext) -> bool:
    """Signs of the encoder where the traceback is cut before the model."""
    oversized = (ctx.failure.figures.multimodal_tokens or 0) > (ctx.count(CONTEXT) or 0)
    encoder_decoder = ctx.failure.figures.profiles_encoder or in_file(ctx.failure.frames, "enc_dec_model_runner.py")
    return ctx.point.work is None and (oversized or encoder_decoder)


def _less_media(ctx: FailureContext) -> list[Fix | None]:
    fewer, smaller = fewer_media(ctx), smaller_media(ctx)
    if not ctx.on_v0:
        text_only = Fix([Change(_TEXT_ONLY, False, True, "set")], "skips the encoder", "text prompts only")
        return [fewer, smaller, fewer_tokens(ctx), text_only if ctx.has_flag(_TEXT_ONLY) else None]
    sequences = fewer_sequences(ctx, "the dummy items fall")
    if ctx.failure.figures.multimodal_tokens or ctx.text("--limit-mm-per-prompt"):
        return [fewer, smaller, sequences]
    # By default V0 allows one item a prompt, and profiles up to max_num_seqs prompts.
    return [sequences, fewer, smaller]

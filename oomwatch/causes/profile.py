"""`profile_activations` and `multimodal_encoder`: the memory profile's dummy batch didn't fit beside the weights."""

from oomwatch.causes.hints import may_take_pictures
from oomwatch.causes.sentences import needed_and_free, weights_share
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import BATCH, CONTEXT, FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.vocabulary import Confidence


def encoder_profile(ctx: FailureContext) -> Verdict | None:
    media_tokens = ctx.failure.figures.multimodal_tokens
    in_encoder = ctx.point.work == "encoder"
    if not ctx.failed_loading("profile", None) or not (in_encoder or _profiled_much_media(ctx)):
        return None
    summary = [
        needed_and_free(ctx, "The multimodal encoder" if in_encoder else "The memory profile"),
        "The profile encodes the largest images, audio or video that a prompt may hold.",
        f"They come to {media_tokens:,} tokens." if media_tokens else None,
        weights_share(ctx),
    ]
    confidence: Confidence = "high" if in_encoder else "medium"
    shortages = [Shortage("profile", "encoder"), Shortage("media")]
    # Only the model's config tells what the encoder takes.
    return Verdict("multimodal_encoder", confidence, summary, shortages if ctx.case.shape else shortages[::-1])


def profile_activations(ctx: FailureContext) -> Verdict | None:
    dummy_batch = ctx.failed_loading(None) and ctx.point.work is not None
    if not dummy_batch and not ctx.failed_loading("profile"):
        return None
    tokens = ctx.count(BATCH)
    summary = [
        needed_and_free(ctx, f"The profile's dummy batch{f' of {tokens:,} tokens' if tokens else ''}"),
        weights_share(ctx),
        "The traceback is cut: it may have been a later dummy batch, in warm-up." if dummy_batch else None,
    ]
    in_doubt = ctx.point.work is None and may_take_pictures(ctx)
    if in_doubt:
        summary.append("The traceback is cut before the model, so it may have been the multimodal encoder.")
    shortages = [
        Shortage(
            "profile", "sampler" if signs.passes_through(ctx.failure, signs.STATES_IN_THE_PROFILE) else ctx.point.work
        ),
        Shortage("media") if in_doubt else None,
        Shortage("serving", condition="if it failed after the KV pool was sized") if dummy_batch else None,
        Shortage("fragments"),
    ]
    return Verdict("profile_activations", ctx.point.confidence, summary, shortages)


def _profiled_much_media(ctx: FailureContext) -> bool:
    """Signs of the encoder where the traceback is cut before the model."""
    oversized = (ctx.failure.figures.multimodal_tokens or 0) > (ctx.count(CONTEXT) or 0)
    encoder_decoder = ctx.failure.figures.profiles_encoder or signs.passes_through(ctx.failure, signs.ENCODER_DECODER)
    return ctx.point.work is None and (oversized or encoder_decoder)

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
from oomwatch.memory.failure_context import BATCH, CONTEXT, Scene
from oomwatch.memory.model_size import weights_per_gpu
from oomwatch.records.incident import Change, Fix
from oomwatch.records.vocabulary import Confidence

_TEXT_ONLY = "--language-model-only"


def encoder_profile(scene: Scene) -> Verdict | None:
    media_tokens = scene.failure.figures.multimodal_tokens
    in_encoder = scene.place.work == "encoder"
    if not scene.failed_loading("profile", None) or not (in_encoder or _profiled_much_media(scene)):
        return None
    summary = [
        needed_and_free(scene, "The multimodal encoder" if in_encoder else "The memory profile"),
        "The profile encodes the most and the largest items that a prompt may hold"
        + (f": {media_tokens:,} tokens' worth." if media_tokens else "."),
        weights_share(scene),
    ]
    confidence: Confidence = "high" if in_encoder else "medium"
    return Verdict("multimodal_encoder", confidence, summary, _less_media(scene), avoid.before_the_pool(scene))


def profile_activations(scene: Scene) -> Verdict | None:
    dummy_batch = scene.failed_loading(None) and scene.place.work is not None
    if not dummy_batch and not scene.failed_loading("profile"):
        return None
    tokens, weights = scene.count(BATCH), weights_per_gpu(scene)
    summary = [
        needed_and_free(scene, f"The profile's dummy batch{f' of {tokens:,} tokens' if tokens else ''}"),
        weights_share(scene),
        "The traceback is cut: it may have been a later dummy batch, in warm-up." if dummy_batch else None,
    ]
    # V0 allocates a hybrid model's states in the first forward pass.
    per_sequence = scene.place.work == "sampler" or in_file(scene.failure.frames, "mamba_cache.py", "minimax_cache.py")
    fixes = [shorter_context(scene) if scene.may_be_unchunked else None, fewer_tokens(scene)]
    fixes = [fewer_sequences(scene, "this buffer shrinks"), *fixes] if per_sequence else fixes
    if scene.place.work is None and takes_pictures(scene):
        summary.append("The traceback is cut before the model, so it may have been the multimodal encoder.")
        fixes = [fix for fix in fixes if fix]
        fixes[1:1] = _less_media(scene)[:2]
    if weights and scene.total and weights > 0.9 * scene.total:  # no batch would leave room for a pool
        fixes = [next(fix for fix in lighter_weights(scene) if fix), *fixes, *lighter_weights(scene)]
    else:
        fixes = [*fixes, shrink_pool(scene) if dummy_batch else None, *lighter_weights(scene)]
    tempting = [] if dummy_batch else avoid.before_the_pool(scene)
    return Verdict(
        "profile_activations", scene.place.confidence, summary, [*fixes, expandable_segments(scene)], tempting
    )


def _profiled_much_media(scene: Scene) -> bool:
    """Signs of the encoder where the traceback is cut before the model."""
    oversized = (scene.failure.figures.multimodal_tokens or 0) > (scene.count(CONTEXT) or 0)
    encoder_decoder = scene.failure.figures.profiles_encoder or in_file(scene.failure.frames, "enc_dec_model_runner.py")
    return scene.place.work is None and (oversized or encoder_decoder)


def _less_media(scene: Scene) -> list[Fix | None]:
    fewer, smaller = fewer_media(scene), smaller_media(scene)
    if not scene.on_v0:
        text_only = Fix([Change(_TEXT_ONLY, False, True, "set")], "skips the encoder", "text prompts only")
        return [fewer, smaller, fewer_tokens(scene), text_only if scene.has_flag(_TEXT_ONLY) else None]
    sequences = fewer_sequences(scene, "the dummy items fall")
    if scene.failure.figures.multimodal_tokens or scene.text("--limit-mm-per-prompt"):
        return [fewer, smaller, sequences]
    # By default V0 allows one item a prompt, and profiles up to max_num_seqs prompts.
    return [sequences, fewer, smaller]

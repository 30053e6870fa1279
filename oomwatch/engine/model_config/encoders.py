"""The vision and audio towers of a multimodal model."""

from oomwatch.engine.model_config.section import Section
from oomwatch.records.shape import Encoder

_GATED = ("pixtral", "qwen2_5_vl", "glm4v", "glm4v_moe", "gemma4")
# Qwen's processors allow this much for one picture, whatever the batch.
_ANY_RESOLUTION_TOKENS = 16384


def read_encoder(wrapper: Section, text_hidden: int) -> Encoder | None:
    vision, audio = wrapper.section("vision_config", "visual"), wrapper.section("audio_config")
    if not vision.values and not audio.values:
        return None
    merged = _patches_per_token(wrapper, vision)
    parameters, elements, divided = _tower(vision, wrapper.family, merged, text_hidden)
    any_resolution = vision.has("spatial_merge_size") and not vision.has("image_size")
    return Encoder(
        parameters=parameters + _tower(audio, "", 1, text_hidden)[0],
        elements_per_token=elements * merged,
        divided_per_token=divided * merged,
        max_tokens=_ANY_RESOLUTION_TOKENS if any_resolution else 0,
    )


def _tower(tower: Section, wrapper_family: str, merged: int, text_hidden: int) -> tuple[int, int, int]:
    """Its parameters with the projector's, the elements alive at once for each patch, and its MLP's of those."""
    if not tower.values:
        return 0, 0, 0
    layers = tower.count("num_hidden_layers", "depth", "encoder_layers", "layers", "vt_num_hidden_layers", default=24)
    width = tower.count("embed_dim", "hidden_size", "d_model", "width", "vt_hidden_size", default=1024)
    # GLM's `intermediate_size` is its projector's.
    inner = tower.count("out_hidden_size") if wrapper_family.startswith("glm4") else 0
    inner = inner or tower.count("intermediate_size", "vt_intermediate_size", "encoder_ffn_dim")
    inner = inner or int(width * (tower.number("mlp_ratio") or 4))
    matrices = 3 if tower.family in _GATED or wrapper_family in _GATED else 2
    joined = width * min(merged, 4)
    projector = joined * (joined + text_hidden) * (1 + len(tower.items("deepstack_visual_indexes")))
    if wrapper_family.startswith("glm4"):
        projector += 3 * text_hidden * tower.count("intermediate_size")
    return layers * width * (4 * width + matrices * inner) + projector, matrices * inner + 4 * width, matrices * inner


def _patches_per_token(wrapper: Section, vision: Section) -> int:
    tokens = wrapper.count("mm_tokens_per_image")
    if tokens and vision.has("image_size") and vision.count("patch_size"):
        return max(1, (vision.count("image_size") // vision.count("patch_size")) ** 2 // tokens)
    shrink = vision.number("pixel_shuffle_ratio") or wrapper.number("downsample_ratio") or 1
    side = vision.count("spatial_merge_size", "merge_kernel_size") or wrapper.count("spatial_merge_size")
    return min(side or round(1 / max(shrink, 0.1)) or 1, 16) ** 2

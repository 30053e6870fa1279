"""Reads a model's config.json, in the dialects of the well-known families, into a ModelShape."""

from dataclasses import replace
from typing import Any

from oomwatch.engine.model_config import families
from oomwatch.engine.model_config.encoders import read_encoder
from oomwatch.engine.model_config.layers import (
    is_pruned,
    named_layers,
    read_blocks,
    read_experts,
    read_latent,
    read_layer_kinds,
    read_recurrence,
    read_window,
    unknown_layer_names,
)
from oomwatch.engine.model_config.positions import read_limits, read_position_elements
from oomwatch.engine.model_config.quantization import read_quantization
from oomwatch.engine.model_config.section import Section
from oomwatch.records.errors import UserError
from oomwatch.records.shape import Encoder, ModelShape

MAX_LAYERS = 1024
# Between the small towers of 0.3 and the larger of 0.9 billion parameters.
_USUAL_ENCODER = Encoder(parameters=600_000_000)


def read_shape(values: dict[str, Any]) -> ModelShape:
    """Raises UserError, naming the key, where it describes no decoder."""
    wrapper = Section(values)
    if wrapper.has("thinker_config"):
        wrapper = wrapper.section("thinker_config")
    text = _text_section(wrapper)
    if wrapper.switch("is_encoder_decoder") or families.NO_DECODER.fullmatch(text.family):
        raise UserError(f"a {text.family[:40] or 'model with an encoder and a decoder'} is no decoder-only model")
    shape = _read_decoder(text)
    tied = text.switch("tie_word_embeddings")
    if tied is None:
        tied = bool(wrapper.switch("tie_word_embeddings") or families.TIED_BY_DEFAULT.fullmatch(text.family))
    packing = Section(text.values | values).section("quantization_config", "compression_config")
    shape = replace(
        shape,
        tied_embeddings=tied,
        quantization=read_quantization(packing, shape),
        encoder=read_encoder(wrapper, shape.hidden_size),
    )
    return _with_doubts(shape, wrapper, text, packing)


def _text_section(wrapper: Section) -> Section:
    text = wrapper.section("text_config", "llm_config", "language_config")
    if not text.values:
        # The flat config of a text-only Gemma 3 has the same gaps as a nested one.
        defaults = families.TEXT_DEFAULTS.get(wrapper.family, {}) if wrapper.family.startswith("gemma") else {}
        return Section(defaults | wrapper.values)
    return Section(families.TEXT_DEFAULTS.get(text.family, {}) | text.values)


def _read_decoder(config: Section) -> ModelShape:
    layer_names = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    layers = config.count(*layer_names) or len(named_layers(config)) or config.required(*layer_names)
    if layers > MAX_LAYERS:
        raise UserError(f"{layers} layers are more than the {MAX_LAYERS} that can be planned")
    hidden = config.required("hidden_size", "n_embd", "n_embed", "d_model")
    kinds = read_layer_kinds(config, layers)
    all_recurrent = set(kinds) == {"recurrent"}
    heads = 1 if all_recurrent else config.required("num_attention_heads", "n_head", "n_heads")
    head_size = config.count("head_dim", "kv_channels", "attention_head_dim") or max(1, hidden // heads)
    if config.family == "minicpm3":
        head_size = config.required("qk_nope_head_dim") + config.required("qk_rope_head_dim")
    mlp = _mlp_size(config, hidden)
    own_embeddings = config.count("hidden_size_per_layer_input") * config.count("vocab_size_per_layer_input")
    longest, usual = read_limits(config)
    return ModelShape(
        layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        attention_heads=heads,
        kv_heads=_kv_heads(config, heads),
        head_size=head_size,
        vocab_size=config.required("vocab_size", "padded_vocab_size"),
        max_positions=longest,
        default_positions=usual,
        model_type=config.family[:60],
        gated_mlp=not families.UNGATED_MLP.fullmatch(config.family),
        layer_kinds=kinds,
        window=read_window(config),
        full_layer_heads=_full_layer_heads(config, heads),
        layers_without_mlp=_layers_without_mlp(config, layers, all_recurrent),
        position_elements=read_position_elements(config, hidden, head_size),
        extra_parameters=layers * own_embeddings,
        experts=read_experts(config, layers, mlp),
        latent=read_latent(config),
        recurrence=read_recurrence(config, hidden) if {"recurrent", "parallel"} & set(kinds) else None,
    )


def _mlp_size(config: Section, hidden: int) -> int:
    """The mean, where layers differ."""
    if parts := [block.section("ffn") for block in read_blocks(config)]:
        multiples = sum(part.number("ffn_mult") or 0 for part in parts if not is_pruned(part))
        return max(1, int(2 * hidden * multiples / 3 / len(parts)))
    names = ("intermediate_size_mlp", "block_ff_dim", "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
    size = config.count(*names, default=4 * hidden)
    if config.switch("block_auto_adjust_ff_dim"):
        return max(1, 2 * size // 3)
    # The first Qwen gives the gate and the up projection together.
    return size // 2 if config.family == "qwen" else size


def _kv_heads(config: Section, heads: int) -> int:
    if group := max((block.section("attention").count("n_heads_in_group") for block in read_blocks(config)), default=0):
        return max(1, heads // group)
    if config.switch("multi_query") and not config.switch("new_decoder_architecture"):
        return 1
    stated = config.count("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
    return stated or config.section("attn_config").count("kv_n_heads", default=heads)


def _full_layer_heads(config: Section, heads: int) -> tuple[int, int] | None:
    size = config.count("global_head_dim")
    return (config.count("num_global_key_value_heads") or _kv_heads(config, heads), size) if size else None


def _layers_without_mlp(config: Section, layers: int, all_recurrent: bool) -> tuple[int, ...]:
    if config.family == "nemotron_h":
        return tuple(index for index, name in enumerate(named_layers(config)) if name not in ("-", "E", "mlp", "moe"))
    return tuple(range(layers)) if all_recurrent else ()


def _with_doubts(shape: ModelShape, wrapper: Section, text: Section, packing: Section) -> ModelShape:
    weights, cache = [], []
    if not families.COUNTED.fullmatch(text.family) or text.has("moe_latent_size") or shape.extra_parameters:
        weights.append(f"The family {text.family[:40]!r} was counted as if its layers were the usual ones.")
    if packing.values and shape.quantization is None:
        weights.append(f"The quantization {packing.text('quant_method')[:40]!r} is unknown; it was counted as 16 bits.")
        shape = replace(shape, unknown_quantization=True)
    wrapped = any("ConditionalGeneration" in str(name) for name in wrapper.items("architectures"))
    if wrapped and wrapper.has("text_config") and shape.encoder is None:
        shape = replace(shape, encoder=_USUAL_ENCODER)
    if names := unknown_layer_names(text):
        cache.append(f"Layers of the kind {names[0][:40]!r} were counted as full attention.")
    for key in ("compress_ratios", "block_configs", "cross_attention_layers", "swa_num_key_value_heads"):
        if text.has(key) and not read_blocks(text):
            cache.append(f"The cache of a model with {key} isn't modelled; it was counted as plain attention.")
    if shape.recurrence and not text.has("linear_num_value_heads"):
        cache.append("The state of its recurrent layers follows vLLM's source, but was never compared with a server.")
    return replace(shape, weight_doubts=tuple(weights), cache_doubts=tuple(cache))

"""What kinds of layers a model has: windows, experts, latent and recurrent attention."""

from oomwatch.engine.model_config.families import FULL_LAYER_EVERY
from oomwatch.engine.model_config.section import Section
from oomwatch.records.shape import Experts, LatentAttention, LayerKind, Recurrence

_KINDS: dict[str, LayerKind] = {
    "full_attention": "full",
    "attention": "full",
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    "linear_attention": "recurrent",
    "mamba": "recurrent",
    "conv": "recurrent",
    "*": "full",
    "M": "recurrent",
    "-": "none",
    "E": "none",
    "mlp": "none",
    "moe": "none",
}


def read_window(config: Section) -> int | None:
    if config.switch("use_sliding_window") is False:
        return None
    return config.count("sliding_window", "interleaved_sliding_window", "attention_chunk_size") or None


def read_blocks(config: Section) -> list[Section]:
    """Nemotron's pruned Llamas describe each layer by itself."""
    return [Section(block) for block in config.items("block_configs") if isinstance(block, dict) and "ffn" in block]


def is_pruned(part: Section) -> bool:
    return bool(part.switch("no_op") or part.switch("replace_with_linear"))


def named_layers(config: Section) -> list[str]:
    if blocks := read_blocks(config):
        return ["mlp" if is_pruned(block.section("attention")) else "attention" for block in blocks]
    pattern = config.values.get("hybrid_override_pattern")
    return list(pattern if isinstance(pattern, str) else map(str, config.items("layer_types", "layers_block_type")))


def unknown_layer_names(config: Section) -> list[str]:
    return sorted(set(named_layers(config)) - _KINDS.keys())


def read_layer_kinds(config: Section, layers: int) -> tuple[LayerKind, ...]:
    names, window = named_layers(config), read_window(config)
    kinds: list[LayerKind] = [_KINDS.get(name, "full") for name in names[:layers]]
    if len(kinds) < layers:
        kinds = [_unnamed_kind(config, index, window) for index in range(layers)]
    if window is None:
        kinds = ["full" if kind in ("sliding", "chunked") else kind for kind in kinds]
    borrowed = min(config.count("num_kv_shared_layers"), layers - 1)
    kinds[layers - borrowed :] = ["borrowed"] * borrowed
    return () if set(kinds) == {"full"} else tuple(kinds)


def _unnamed_kind(config: Section, index: int, window: int | None) -> LayerKind:
    if config.family in ("mamba", "mamba2", "falcon_mamba"):
        return "recurrent"
    if config.family == "falcon_h1":
        return "parallel"
    if period := config.count("attn_layer_period"):
        return "full" if index % period == config.count("attn_layer_offset") else "recurrent"
    if full := config.items("attn_layer_indices", "full_attn_idxs"):
        return "full" if index in full else "recurrent"
    if full := config.section("linear_attn_config").items("full_attn_layers"):
        return "full" if index + 1 in full else "recurrent"
    pattern = config.values.get("sliding_window_pattern")
    every = len(pattern) if isinstance(pattern, str) else config.count("sliding_window_pattern")
    every = every or config.count("full_attention_interval") or FULL_LAYER_EVERY.get(config.family, 0)
    if every and (index + 1) % every == 0:
        return "full"
    if config.has("linear_num_value_heads"):
        return "recurrent"
    if window is None or (config.switch("use_sliding_window") and index < config.count("max_window_layers")):
        return "full"
    return "chunked" if config.has("attention_chunk_size") else "sliding"


def read_experts(config: Section, layers: int, dense_size: int) -> Experts | None:
    if config.has("ffn_config"):
        config = Section(config.values | config.section("ffn_config").values)
    count = config.count("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
    if count <= 1:
        return None
    sizes = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size", "ffn_hidden_size")
    size = config.count(*sizes, default=dense_size)
    shared = config.count(
        "shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"
    ) or size * config.count("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts")
    per_token = config.count(
        "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "moe_top_k", "moe_topk", "moe_k",
        "top_k_experts", default=2,
    )  # fmt: skip
    sparse = tuple(index for index in range(layers) if _has_experts(config, index))
    if config.family == "llama4_text":
        shared = size
    # Gemma keeps the dense MLP beside the experts.
    return Experts(count, per_token, size, sparse, dense_size if config.switch("enable_moe_block") else shared)


def _has_experts(config: Section, index: int) -> bool:
    listed = config.items("mlp_layer_types", "moe_layer_freq")
    if listed := named_layers(config) if config.family == "nemotron_h" else listed:
        return index < len(listed) and listed[index] in ("E", "moe", "sparse", 1)
    if period := config.count("expert_layer_period"):
        return index % period == config.count("expert_layer_offset")
    return (
        index >= config.count("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
        and index % config.count("moe_layer_freq", default=1) == 0
        and (index + 1) % config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        and index not in config.items("mlp_only_layers")
    )


def read_latent(config: Section) -> LatentAttention | None:
    # MiniCPM3 has the same keys, but vLLM expands its cache.
    if not config.count("kv_lora_rank") or config.family == "minicpm3":
        return None
    return LatentAttention(
        kv_rank=config.count("kv_lora_rank"),
        query_rank=config.count("q_lora_rank"),
        rope_size=config.count("qk_rope_head_dim"),
        plain_size=config.count("qk_nope_head_dim", default=128),
        value_size=config.count("v_head_dim", default=128),
        index_size=config.count("index_head_dim"),
    )


def read_recurrence(config: Section, hidden: int) -> Recurrence:
    in_float32 = config.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    if value_heads := config.count("linear_num_value_heads"):
        key_size = config.required("linear_key_head_dim")
        values = value_heads * config.required("linear_value_head_dim")
        channels = 2 * config.required("linear_num_key_heads") * key_size + values
        kept = config.count("linear_conv_kernel_dim", default=4) - 1
        return Recurrence(channels * kept, values * key_size, hidden * (channels + 2 * values), in_float32, channels)
    if config.has("linear_attn_config"):
        linear = config.section("linear_attn_config")
        width = linear.required("num_heads") * linear.required("head_dim")
        return Recurrence(9 * width, width * linear.required("head_dim"), 4 * hidden * width, True)
    if config.has("conv_L_cache"):
        return Recurrence(hidden * max(1, config.count("conv_L_cache") - 1), 0, 4 * hidden * hidden)
    inner = config.count("mamba_num_heads") * config.count("mamba_head_dim") or config.count("mamba_d_ssm")
    inner = inner or hidden * config.count("mamba_expand", "expand", default=2)
    state = config.count("mamba_d_state", "ssm_state_size", "state_size", default=16)
    channels = inner + 2 * config.count("mamba_n_groups", "n_groups") * state
    kept = config.count("mamba_d_conv", "conv_kernel", default=4) - 1
    in_float32 = in_float32 or config.family == "nemotron_h"
    return Recurrence(channels * kept, inner * state, hidden * (channels + 2 * inner), in_float32, channels)

"""Shapes, weights and cache layouts. Measured figures are from start-up logs of vLLM 0.19 on H100s."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwatch.engine.kv_cache import kv_bytes_per_token, kv_layout
from oomwatch.engine.model_config import read_shape
from oomwatch.engine.placement import pipeline_stages
from oomwatch.engine.weights import loading_bytes, weight_bytes
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.units import GIB, KIB
from tests.support import model_configs as models

GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
FALCON_7B = {
    "model_type": "falcon",
    "num_hidden_layers": 32,
    "hidden_size": 4544,
    "num_attention_heads": 71,
    "multi_query": True,
    "vocab_size": 65024,
}
LLAVA = {"model_type": "llava", "text_config": {"model_type": "llama"}, "vision_config": {"hidden_size": 1024}}
MISTRAL_7B = models.decoder("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096)
QWEN35_27B = models.decoder(
    "qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144, head_dim=256, full_attention_interval=4,
    linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128, linear_value_head_dim=128,
    mamba_ssm_dtype="float32",
)  # fmt: skip
GEMMA4_26B = {
    "model_type": "gemma4",
    "text_config": models.decoder(
        "gemma4_text", 30, 2816, 2112, 16, 8, 262144, 262144, head_dim=256, global_head_dim=512,
        num_global_key_value_heads=2, sliding_window=1024, sliding_window_pattern=6, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "vision_config": {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304},
}  # fmt: skip


def launch(version="0.19.0", **flags):
    flags = {f"--{name.replace('_', '-')}": str(value) for name, value in flags.items()}
    return Launch(version=version, flags=flags, flags_complete=True)


@pytest.mark.parametrize(
    ("config", "billions"),
    [(GPT2, 0.124), (FALCON_7B, 6.92), (LLAVA, 7.06), (models.MIXTRAL_8X7B, 46.7), (models.QWEN3_NEXT_80B, 79.7)],
)
def test_counts_the_published_number_of_parameters(config, billions):
    assert weight_bytes(read_shape(config), launch()) / 2e9 == pytest.approx(billions, rel=0.005)


@pytest.mark.parametrize(
    ("config", "flags", "kib"),
    [
        (models.LLAMA31_8B, {}, 128),
        (models.LLAMA31_8B, {"kv_cache_dtype": "fp8_e5m2"}, 64),
        (models.LLAMA31_8B, {"dtype": "float32"}, 256),
        (models.LLAMA31_8B, {"pipeline_parallel_size": 2}, 64),
        (models.QWEN25_7B, {"tensor_parallel_size": 4}, 14),
        # More GPUs than KV heads: each head is copied.
        (models.LLAMA31_70B, {"tensor_parallel_size": 16}, 40),
        (models.DEEPSEEK_V2_LITE, {}, 30.375),
        (models.DEEPSEEK_V2_LITE, {"tensor_parallel_size": 2}, 30.375),
        (models.QWEN3_NEXT_80B, {}, 24),
        (FALCON_7B, {}, 8),
    ],
)
def test_kv_bytes_of_a_token(config, flags, kib):
    assert kv_bytes_per_token(read_shape(config), launch(**flags)) == kib * KIB


@pytest.mark.parametrize(
    ("config", "tensor", "blocks", "tokens", "concurrency"),
    [
        (models.LLAMA31_8B, 1, 29751, 476016, 58.11),
        (models.GEMMA2_9B, 1, 21110, 168880, 20.60),
        (models.GEMMA3_4B, 1, 204817, 468144, 57.05),
        (models.GPT_OSS_20B, 2, 323972, 2591776, 316.07),
        (models.LLAMA4_SCOUT, 4, 91495, 365968, 44.68),
    ],
)
def test_lays_out_the_pool_as_vllm_logged_it(config, tensor, blocks, tokens, concurrency):
    layout = kv_layout(read_shape(config), launch(tensor_parallel_size=tensor), 80 * GIB)
    pool = blocks * layout.block_bytes
    assert (layout.logged_tokens(pool, 8192), round(layout.concurrency(pool, 8192), 2)) == (tokens, concurrency)


@pytest.mark.parametrize(("version", "longest"), [("0.19.0", 2592), ("0.32.0", 2560)])
def test_newer_versions_hold_back_the_null_block(version, longest):
    layout = kv_layout(read_shape(models.SMOLLM2_135M), launch(version, dtype="float32", block_size=32))
    assert layout.longest_context(120_000_000) == longest
    assert layout.needed_bytes(longest) <= 120_000_000 < layout.needed_bytes(longest + 1)


def test_a_window_caps_a_requests_cache_only_in_v1():
    def needed(version):
        return kv_layout(read_shape(MISTRAL_7B), launch(version), 24 * GIB).needed_bytes(32768) // (128 * KIB)

    assert [needed("0.7.3"), needed("0.19.0"), needed("0.28.0")] == [32768, 4096 + 2048 + 16, 4096 + 2 * 2048 + 16]


def test_blocks_grow_to_hold_a_recurrent_state():
    layout = kv_layout(read_shape(models.QWEN3_NEXT_80B), launch())
    assert [(group.kind, group.block_tokens) for group in layout.groups] == [*[("recurrent", 544)] * 3, ("full", 544)]


def test_the_tokens_that_a_hybrid_model_logs():
    # From a public log of vLLM 0.19.
    layout = kv_layout(read_shape(QWEN35_27B), launch(tensor_parallel_size=4))
    assert layout.logged_tokens(7 * GIB, 32768) == 114464


@pytest.mark.parametrize(("version", "tokens"), [("0.20.1", 45 * 784), ("0.20.2", 4 * 32768)])
def test_the_logged_tokens_become_concurrency_times_length(version, tokens):
    layout = kv_layout(read_shape(QWEN35_27B), launch(version))
    assert layout.logged_tokens(4 * (42 + 3) * layout.block_bytes, 32768) == tokens


@pytest.mark.parametrize(("state", "tokens"), [("auto", 1648), ("float16", 880)])
def test_draft_tokens_widen_a_state_and_add_more(state, tokens):
    # The blocks are from public logs of vLLM 0.26.
    flags = {"speculative_config": '{"num_speculative_tokens": 7}', "mamba_ssm_cache_dtype": state}
    layout = kv_layout(read_shape(QWEN35_27B), launch("0.26.0", kv_cache_dtype="fp8", **flags))
    assert (layout.groups[-1].block_tokens, layout.state_blocks) == (tokens, 2 + 7)


@pytest.mark.parametrize(("version", "plain", "hybrid"), [("0.33.0", 16, 544), ("0.34.0", 64, 576)])
def test_the_default_block(version, plain, hybrid):
    layouts = [kv_layout(read_shape(config), launch(version)) for config in (models.QWEN25_7B, models.QWEN3_NEXT_80B)]
    assert [layout.groups[-1].block_tokens for layout in layouts] == [plain, hybrid]


def test_the_last_pipeline_stage_is_spared_the_remainder():
    stages = pipeline_stages(read_shape(models.DEEPSEEK_V2_LITE), launch(pipeline_parallel_size=5))
    assert list(map(len, stages)) == [5, 5, 6, 6, 5]


@pytest.mark.parametrize(
    ("more", "limits"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}, (131072, None)),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, (65536, None)),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, (32768, None)),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}, (32768, 4096)),
    ],
)
def test_the_models_own_limit(more, limits):
    shape = read_shape(models.QWEN25_7B | more)
    assert (shape.max_positions, shape.default_positions) == limits


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, 4.3125),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8),
        ({"config_groups": {"g": {"weights": {"num_bits": 4, "group_size": 128, "type": "int"}}}}, 4.125),
    ],
)
def test_bits_of_a_quantized_weight(packing, bits):
    assert read_shape(models.QWEN25_7B | {"quantization_config": packing}).quantization.bits == bits


FP8 = {"weights": {"num_bits": 8, "type": "float"}}
NVFP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}
# One layer's elements in Qwen1.5-MoE, which has 24 layers, and those of its head.
ATTENTION, EXPERTS, SHARED, HEAD = 4 * 2048 * 2048, 60 * 3 * 2048 * 1408, 3 * 2048 * 5632, 151936 * 2048


def packed_bytes(config, **packing):
    return weight_bytes(read_shape(config | {"quantization_config": packing}), launch())


@pytest.mark.parametrize("key", ["ignore", "modules_to_not_convert", "exclude_modules"])
@pytest.mark.parametrize(
    ("patterns", "elements"),
    [
        (["re:.*self_attn.*"], 24 * ATTENTION),
        (["model.layers.*.self_attn"], 24 * ATTENTION),
        (["self_attn"], 24 * ATTENTION),
        (["model.layers.1.self_attn"], ATTENTION),
        ([f"model.language_model.layers.{layer}.self_attn*" for layer in range(12)], 12 * ATTENTION),
        (["re:.*o_proj$"], 12 * ATTENTION),
        (["model.layers.0."], ATTENTION + EXPERTS + SHARED),
        (["re:.*shared_expert\\..*"], 24 * SHARED),
        ([f"model.layers.3.mlp.experts.{n}.{m}_proj" for n in range(60) for m in ("gate", "up", "down")], EXPERTS),
        # Routers, towers and next-token heads are no part of these.
        (["mlp.gate", "re:.*mlp.gate$", "*shared_expert_gate", "vision_model.*.self_attn", "mtp.layers.0*"], 0),
        (["re:(", "re:(.*)*x", "re:" + ".*" * 40 + "x", "", None, 3.5], 0),
    ],
)
def test_what_a_checkpoint_excludes_stays_in_16_bits(key, patterns, elements):
    whole, partly = (packed_bytes(models.QWEN15_MOE, quant_method="fp8", **{key: each}) for each in ([], patterns))
    assert partly - whole == pytest.approx(elements, abs=1)


def listed(module, algorithm):
    return {f"model.layers.{layer}.{module}": {"quant_algo": algorithm} for layer in range(24)}


@pytest.mark.parametrize(
    ("packing", "saved"),
    [
        (
            {"config_groups": {"a": FP8 | {"targets": ["Linear"]}, "b": NVFP4 | {"targets": ["re:.*\\.experts\\..*"]}}},
            24 * (ATTENTION + SHARED + EXPERTS * 11.5 / 8),
        ),
        (
            {
                "config_groups": {
                    "a": FP8 | {"targets": ["re:.*attn.*", "lm_head"]},
                    "b": NVFP4 | {"targets": ["re:.*"]},
                }
            },
            HEAD + 24 * (ATTENTION + (SHARED + EXPERTS) * 11.5 / 8),
        ),
        (
            {"quantized_layers": listed("self_attn", "FP8_PB_WO") | listed("mlp.experts", "W4A16_NVFP4")},
            24 * (ATTENTION + EXPERTS * 11.5 / 8),
        ),
        # Names of a family that isn't known can't tell which matrices they mean.
        ({"config_groups": {"a": FP8 | {"targets": ["re:.*dense_4h.*"]}}}, 24 * (ATTENTION + SHARED + EXPERTS)),
    ],
)
def test_each_matrix_has_the_width_of_its_own_scheme(packing, saved):
    assert packed_bytes(models.QWEN15_MOE) - packed_bytes(models.QWEN15_MOE, **packing) == pytest.approx(saved, abs=1)


def test_gemma_4_with_only_its_experts_in_nvfp4():
    ignored = [f"model.language_model.layers.{n}.{part}*" for n in range(30) for part in ("mlp", "self_attn")]
    # From a public log of vLLM 0.20.2.
    assert packed_bytes(GEMMA4_26B, quant_algo="NVFP4", ignore=ignored) / GIB == pytest.approx(17.89, abs=0.15)


def test_the_allocator_rounds_large_matrices_up():
    # From public logs of several versions.
    assert packed_bytes(models.QWEN25_7B) / GIB == pytest.approx(14.2488, abs=0.005)
    qwen3_14b = models.decoder("qwen3", 40, 5120, 17408, 40, 8, 151936, 40960)
    assert packed_bytes(qwen3_14b, quant_method="fp8") / GIB == pytest.approx(15.33, abs=0.02)


@pytest.mark.parametrize(("version", "gib"), [("0.15.0", 6.5), ("0.16.0", 13 / 32)])
def test_quantizing_at_load_holds_all_plain_weights_until_it_goes_layer_by_layer(version, gib):
    def extra(config, **flags):
        return loading_bytes(read_shape(config), launch(version, **flags), range(32)) / GIB

    assert extra(models.LLAMA31_8B, quantization="fp8") == pytest.approx(gib, abs=0.01)
    assert extra(models.LLAMA31_8B) == extra(models.LLAMA31_8B | models.W8A8, quantization="fp8") == 0


def lora_gib(config, version, **flags):
    shape = read_shape(config)
    with_slots, without = (weight_bytes(shape, launch(version, enable_lora=on, **flags)) for on in ("true", "false"))
    return (with_slots - without) / GIB


@pytest.mark.parametrize(("rank", "logged"), [(16, 38.51), (32, 60.54)])
def test_lora_slots_of_public_logs(rank, logged):
    # Both logs, of a fork of vLLM 0.8, show 0.5 GiB more than the release's source accounts for.
    slots = lora_gib(models.LLAMA31_8B, "0.8.5", max_loras=256, max_lora_rank=rank)
    assert 14.99 + slots == pytest.approx(logged - 0.5, abs=0.03)


def test_a_family_without_adapters_for_its_embeddings():
    # vLLM 0.35 on the simulated GPU loads 16.69 GiB with these slots, and 14.28 without.
    assert lora_gib(models.QWEN25_7B, "0.35.0", max_loras=4, max_lora_rank=128) == pytest.approx(2.41, abs=0.01)


def test_a_hybrid_pool_as_vllm_laid_it_out_on_the_simulated_gpu():
    layout = kv_layout(read_shape(models.QWEN3_NEXT_80B | {"num_hidden_layers": 12}), launch("0.35.0"))
    assert layout.logged_tokens(5425 * layout.block_bytes, 8192) == 1851733


def test_lora_slots_by_sharding_and_experts():
    one = lora_gib(models.LLAMA31_8B, "0.19.0")
    embeddings = 2 * 16 * (128256 + 4096) * 2 / GIB
    sharded = lora_gib(models.LLAMA31_8B, "0.19.0", tensor_parallel_size=4, fully_sharded_loras="true")
    assert sharded - embeddings == pytest.approx((one - embeddings) / 4)
    assert lora_gib(models.MIXTRAL_8X7B, "0.12.0") > 10 * lora_gib(models.MIXTRAL_8X7B, "0.11.0")


def test_flags_that_move_the_weights():
    def gib(config, **flags):
        return weight_bytes(read_shape(config), launch(**flags)) / GIB

    plain = gib(models.LLAMA31_8B)
    assert gib(models.LLAMA31_8B, cpu_offload_gb=4) == pytest.approx(plain - 4)
    # A rank-16 adapter on every projection of this model has 42 million parameters.
    slots = gib(models.LLAMA31_8B, enable_lora="true", max_loras=8, max_lora_rank=64) - plain
    assert slots == pytest.approx(32 * (42 + 4.2) * 2e6 / GIB, rel=0.01)
    tower = gib(models.GEMMA3_4B) - gib(models.GEMMA3_4B, language_model_only="true")
    assert tower == pytest.approx(0.8, abs=0.05)


def test_says_what_it_cannot_model():
    shape = read_shape(models.QWEN25_7B | {"model_type": "new", "layer_types": ["odd"] * 28})
    assert "'new'" in shape.weight_doubts[0] and "'odd'" in shape.cache_doubts[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "num_hidden_layers is missing"),
        (models.QWEN25_7B | {"hidden_size": "big"}, "hidden_size can't be 'big'"),
        (models.QWEN25_7B | {"num_key_value_heads": -4}, "num_key_value_heads can't be"),
        (models.QWEN25_7B | {"num_hidden_layers": 10**9}, "more than the 1024"),
        (models.QWEN25_7B | {"model_type": "bert"}, "no decoder-only model"),
    ],
)
def test_refuses_what_describes_no_decoder(config, message):
    with pytest.raises(UserError, match=message):
        read_shape(config)


CONFIGS = [
    models.GPT_OSS_20B,
    models.DEEPSEEK_V2_LITE,
    models.QWEN3_NEXT_80B,
    models.GEMMA3_4B,
    models.QWEN25_7B | models.W8A8,
]
ODD_VALUES = [None, 0, 1, -1, 0.5, 2**40, float("nan"), True, "", "x", [], [0], [[]], {}, {"a": None}]


@given(st.data())
def test_an_odd_value_gives_a_shape_or_one_line(data):
    config = dict(data.draw(st.sampled_from(CONFIGS)))
    config[data.draw(st.sampled_from(sorted(config)))] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        shape = read_shape(config)
    except UserError:
        return
    assert weight_bytes(shape, launch()) > 0 and kv_layout(shape, launch()).needed_bytes(1) > 0


def test_pruned_layers_have_no_cache_and_their_own_mlp():
    whole = {"attention": {"n_heads_in_group": 8, "no_op": False}, "ffn": {"ffn_mult": 5.25}}
    pruned = {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"no_op": True}}
    blocks = {"block_configs": [whole, pruned] * 40, "intermediate_size": None, "num_key_value_heads": None}
    shape, plain = read_shape(models.LLAMA31_70B | blocks), read_shape(models.LLAMA31_70B)
    assert 2 * kv_bytes_per_token(shape, launch()) == kv_bytes_per_token(plain, launch())
    assert 2 * shape.intermediate_size == plain.intermediate_size and not shape.cache_doubts


def test_reads_layers_that_are_only_listed():
    config = models.QWEN15_MOE | {"mlp_layer_types": ["dense"] + ["sparse"] * 23, "sliding_window": [None, 128] * 12}
    assert (read_shape(config).experts.layers, read_shape(config).window) == (tuple(range(1, 24)), 128)
    kinds = {"model_type": "nemotron_h", "num_hidden_layers": None, "layers_block_type": ["mamba", "moe", "attention"]}
    assert read_shape(models.QWEN15_MOE | kinds).experts.layers == (1,)


def test_model_max_length_outranks_the_positions():
    assert read_shape(models.QWEN25_7B | {"model_max_length": 131072}).max_positions == 131072


@pytest.mark.parametrize(("dtype", "ratio"), [("turboquant_k8v4", 2.6), ("turboquant_4bit_nc", 3.8)])
def test_a_cache_of_few_bits_shrinks_as_vllm_says(dtype, ratio):
    plain, small = (
        kv_bytes_per_token(read_shape(models.LLAMA31_8B), launch(kv_cache_dtype=n)) for n in ("auto", dtype)
    )
    assert plain / small == pytest.approx(ratio, abs=0.06)


@pytest.mark.parametrize(("version", "states"), [("0.19.0", 1), ("0.26.0", 2), ("0.34.0", 3)])
def test_prefix_caching_keeps_a_second_state_once_it_is_the_default(version, states):
    assert kv_layout(read_shape(models.QWEN3_NEXT_80B), launch(version)).state_blocks == states

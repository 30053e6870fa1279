"""Shapes, weights and cache layouts. Measured figures are from start-up logs of vLLM 0.19 on H100s."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwatch.engine.kv_cache import kv_bytes_per_token, kv_layout
from oomwatch.engine.model_config import read_shape
from oomwatch.engine.placement import pipeline_stages
from oomwatch.engine.weights import weight_bytes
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
    assert [(group.kind, group.block_tokens) for group in layout.groups] == [*[("recurrent", 1)] * 3, ("full", 544)]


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


def test_a_checkpoint_may_leave_attention_unquantized():
    def parts(*excluded):
        packing = {"quant_method": "fp8", "modules_to_not_convert": list(excluded)}
        return read_shape(models.QWEN25_7B | {"quantization_config": packing}).quantization.parts

    assert "attention" not in parts("re:.*self_attn.*")
    assert "attention" in parts("model.layers.0.self_attn", "vision_model.*.self_attn")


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


@pytest.mark.parametrize(("version", "states"), [("0.19.0", 1), ("0.26.0", 2)])
def test_prefix_caching_keeps_a_second_state_once_it_is_the_default(version, states):
    assert kv_layout(read_shape(models.QWEN3_NEXT_80B), launch(version)).state_blocks == states

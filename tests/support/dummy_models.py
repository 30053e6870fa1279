"""Model folders that vLLM can serve with `--load-format dummy`: a config and a made-up tokenizer, without weights."""

import json

from tests.support import model_configs as configs

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
}
_END = "<|endoftext|>"
_QWEN_VISION_TOKENS = {151652: "<|vision_start|>", 151653: "<|vision_end|>", 151655: "<|image_pad|>", 151656: "<|video_pad|>"}  # fmt: skip
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}"
)
_HALF = {"torch_dtype": "float16"}
_QWEN2_VL_7B = {
    **configs.QWEN25_7B,
    "model_type": "qwen2_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584, "patch_size": 14},
}

MODELS = {
    "Qwen/Qwen2.5-0.5B-Instruct": configs.decoder("qwen2", 24, 896, 4864, 14, 2, 152064, 32768, tie_word_embeddings=True),
    "Qwen/Qwen2.5-7B-Instruct": configs.QWEN25_7B,
    "Qwen/Qwen2.5-7B-Instruct-AWQ": {**configs.QWEN25_7B, **configs.AWQ, **_HALF},
    "Qwen/Qwen2.5-14B-Instruct": configs.decoder("qwen2", 48, 5120, 13824, 40, 8, 152064, 32768),
    "Qwen/Qwen2.5-32B-Instruct-AWQ": {**configs.QWEN25_32B, **configs.AWQ, **_HALF},
    "Qwen/Qwen2-VL-7B-Instruct": _QWEN2_VL_7B,
    "meta-llama/Llama-3.1-8B-Instruct": {**configs.LLAMA31_8B, "rope_scaling": None},
    # A quarter of Qwen3-Next's layers, without experts: most layers keep a state instead of a KV cache.
    "made-up/hybrid": {**configs.QWEN3_NEXT_80B, "num_hidden_layers": 12, "num_experts": 8, "num_experts_per_tok": 2},
}  # fmt: skip


def write_models(folder):
    """Under `folder`, each model's name is its path."""
    for name, config in MODELS.items():
        architecture = {"architectures": [_ARCHITECTURES[config["model_type"]]], "torch_dtype": "bfloat16"}
        vision = config["model_type"] == "qwen2_vl"
        configs.write_model(folder / name, {**architecture, **config})
        write_tokenizer(
            folder / name, config["vocab_size"], _QWEN_VISION_TOKENS if vision else {}, "Qwen2TokenizerFast"
        )
        if vision:
            processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}
            (folder / name / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def write_tokenizer(folder, size, special, tokenizer_class="PreTrainedTokenizerFast", **settings):
    """It spells text letter by letter, and has a token for every id. `special` gives tokens by their ids."""
    letters = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    special = {len(letters): _END, **special}
    vocabulary = {special.get(id) or (letters[id] if id < len(letters) else f"w{id}"): id for id in range(size)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, "special": True, **plain} for id, text in sorted(special.items())],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {"tokenizer_class": tokenizer_class, "eos_token": _END, "chat_template": _CHAT_TEMPLATE, **settings}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

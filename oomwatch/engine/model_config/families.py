"""What a family's code knows and its config.json leaves unsaid."""

import re
from typing import Any

# Families whose layers the count of weights has been written for.
COUNTED = re.compile(
    r"llama.*|mistral.*|ministral.*|mixtral|qwen(?!.*omni).*|gemma[234]?(_text)?|phi(3|moe)?|granite.*|deepseek_v[23].*"
    r"|kimi_k2.*|gpt_oss|glm(4.*|_moe_dsa)?|chatglm|internlm.*|baichuan|(flex_)?olmo.*|cohere.*|exaone.*|smollm3"
    r"|stablelm|minicpm|seed_oss|gpt2|gptj|gpt_neox|gpt_bigcode|opt|bloom|falcon(_h1)?|starcoder2|mpt|dbrx|yi|jamba"
    r"|nemotron(_h|-nas)?|minimax(_m2)?|ernie4_5(_moe)?|apertus|arcee|afmoe|axk1|cwm|hyperclovax|jais2|persimmon"
)
UNGATED_MLP = re.compile(
    r"phi|gpt2|gptj|gpt_neox|gpt_bigcode|opt|bloom|falcon|starcoder2|mpt|nemotron(_h)?|apertus|arcee|persimmon"
    r"|jais2"
)
TIED_BY_DEFAULT = re.compile(r"gemma.*|gpt2|gpt_bigcode|opt|bloom|falcon|starcoder2|mpt|cohere.*|smollm3|lfm2.*|mamba")
LEARNED_POSITIONS = ("gpt2", "gpt_bigcode", "opt")
NO_POSITION_TABLE = re.compile(r"bloom|mpt|mamba2?|falcon_mamba|jamba|nemotron_h")
# The query projection also produces a gate.
GATED_QUERY = re.compile(r"qwen3_next|qwen3_5.*")
NO_LORA_EMBEDDINGS = re.compile(r"(qwen2|gemma|glm|deepseek|gpt_oss).*")
NO_DECODER = re.compile(r".*bert.*|clip|siglip|vit|mpnet|t5|bart|whisper|resnet|wav2vec2")
# Every so many layers, one attends to everything.
FULL_LAYER_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4, "qwen3_next": 4, "gpt_oss": 2}
# Without a config, only a model's name can tell that its cache isn't a plain multiple of tokens and heads.
UNUSUAL_CACHE_NAME = re.compile(
    r"gemma.?[2-9]|gpt.?oss|llama.?4|mistral.?7b|ministral|command.?[ar]|olmo.?3|exaone.?4|deepseek.?(v|r1$|r1.0)|kimi"
    r"|glm.?(5|4.7.flash)|qwen3.?(next|coder.next)|qwen3\.[5-9]|nemotron|granite.?4|[jbz]amba|mamba|falcon.?h1|lfm2",
    re.IGNORECASE,
)

_LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}

# Inside a multimodal wrapper, a config holds only what differs from these.
TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {**_LLAMA_7B, "vocab_size": 32000, "max_position_embeddings": 2048},
    "mistral": {
        **_LLAMA_7B,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
        "max_position_embeddings": 131072,
    },
    "qwen2": {**_LLAMA_7B, "vocab_size": 151936, "max_position_embeddings": 32768},
    "gemma": {"head_dim": 256, "vocab_size": 256000, "max_position_embeddings": 8192},
    "gemma2": {"head_dim": 256, "vocab_size": 256000, "max_position_embeddings": 8192, "sliding_window": 4096},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
}

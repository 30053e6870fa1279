"""How many bits a quantized weight takes, and which parts of the model are quantized."""

import re
from dataclasses import replace

from oomwatch.engine.model_config.section import Section
from oomwatch.records.shape import Part, Quantization

_FIXED_BITS = {
    "fp8": 8,
    "fbgemm_fp8": 8,
    "ptpc_fp8": 8,
    "fp8_per_tensor": 8,
    "fp8_per_block": 8,
    "experts_int8": 8,
    "mxfp8": 8.25,
    # One 8-bit scale for 32 weights, and for 16.
    "mxfp4": 4.25,
    "nvfp4": 4.5,
    "modelopt_fp4": 4.5,
    # One 32-bit scale for 64 weights.
    "bitsandbytes": 4.5,
}
_GROUPED = re.compile(r"(auto.)?(awq|gptq|round).*|marlin|hqq|moe_wna16")
# Patterns of a checkpoint's exclusions that cover a part in every layer.
_WHOLE_PART: dict[Part, str] = {
    "attention": r"(?!.*(vis|audio))[^0-9]*self_attn[.*$]*",
    "shared_experts": r"[^0-9]*shared_experts?([.*$]*|\\?\..*)",
}


def named_quantization(method: str) -> Quantization | None:
    """What `--quantization` makes of an unquantized checkpoint. None for a method that needs its own checkpoint."""
    if method not in _FIXED_BITS:
        return None
    quantization = Quantization(method, _FIXED_BITS[method], activations="fp8" in method)
    return replace(quantization, parts=("experts",)) if method in ("mxfp4", "experts_int8") else quantization


def read_quantization(config: Section) -> Quantization | None:
    """None where the section is empty, or says nothing of the weights' width."""
    method = config.text("quant_method")
    cache = config.section("kv_cache_scheme")
    fp8_kv = (cache.count("num_bits") == 8 and cache.text("type") == "float") or (
        config.text("kv_cache_quant_algo") == "fp8"
    )
    quantization = _read_weights(config, method)
    if quantization is None:
        return None
    excluded = config.items("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules", "exclude")
    parts = [
        part
        for part in quantization.parts
        if not any(re.fullmatch(_WHOLE_PART.get(part, "$^"), str(name)[:200]) for name in excluded[:5000] if name)
    ]
    if config.values.get("lm_head") is True:
        parts.append("head")
    return replace(quantization, parts=tuple(parts), fp8_kv=fp8_kv)


def _read_weights(config: Section, method: str) -> Quantization | None:
    if method == "bitsandbytes" and config.values.get("load_in_8bit") is True:
        return Quantization(method, 8)
    if _GROUPED.fullmatch(method):
        bits, group = config.count("bits", "w_bit", default=4), config.count("group_size", "q_group_size")
        # Each group has a 16-bit scale, and in AWQ a zero point.
        extra = 16 + (bits if "awq" in method else 0)
        return Quantization(method, bits + (extra / group if group else 0))
    groups = config.section("config_groups")
    for scheme in map(groups.section, groups.values):
        weights = scheme.section("weights")
        if bits := weights.count("num_bits"):
            group, scale = weights.count("group_size"), 8 if weights.text("type") == "float" else 16
            activations = scheme.has("input_activations")
            return Quantization(method or "compressed", bits + (scale / group if group else 0), activations=activations)
    return named_quantization(method) or named_quantization(config.text("quant_algo"))

"""How many bits a quantized weight takes, and which parts of the model are quantized."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from oomwatch.engine.model_config.section import Section
from oomwatch.records.shape import ModelShape, Part, Quantization

# A part, its layer, and which of its matrices.
_Matrix = tuple[Part, int, int]
# With one 8-bit scale for 32 weights in MX formats and for 16 in NVFP4, and a 32-bit one for 64 in bitsandbytes.
_FIXED_BITS = {"mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.5, "modelopt_fp4": 4.5, "bitsandbytes": 4.5}
_FIXED_BITS |= dict.fromkeys(("fp8", "fbgemm_fp8", "ptpc_fp8", "fp8_per_tensor", "fp8_per_block", "experts_int8"), 8)
_GROUPED = re.compile(r"(auto.)?(awq|gptq|round).*|marlin|hqq|moe_wna16")
_EXCLUSIONS = re.compile(r"ignore(d_layers)?|exclude(_modules)?|modules_to_not_convert|llm_int8_skip_modules")
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")
# An expression with repeated groups, or with many repeats or choices, could take hours to match.
_COSTLY = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){5}|(?:[?(][^?(]*){13}")


def named_quantization(method: str) -> Quantization | None:
    """What `--quantization` makes of an unquantized checkpoint. None for a method that needs its own checkpoint."""
    if method not in _FIXED_BITS:
        return None
    quantization = Quantization(method, _FIXED_BITS[method], activations="fp8" in method)
    return replace(quantization, parts=("experts",)) if method in ("mxfp4", "experts_int8") else quantization


def read_quantization(config: Section, shape: ModelShape) -> Quantization | None:
    """None where the section is empty, or says nothing of the weights' width."""
    if not (schemes := _schemes(config)):
        return None
    narrowest, cache = min(schemes.values(), key=lambda scheme: scheme.bits), config.section("kv_cache_scheme")
    fp8_kv = cache.count("num_bits") == 8 and cache.text("type") == "float"
    excluded = {str(name): 0.0 for key in filter(_EXCLUSIONS.fullmatch, config.values) for name in config.items(key)}
    names = dict(_matrix_names(shape))
    named = _by_matrix({target: scheme.bits for target, scheme in schemes.items()}, names) | _by_matrix(excluded, names)
    # Where every target is a name, the matrices that none names are left alone, unless the family's names are unknown.
    usual = schemes["Linear"].bits if "Linear" in schemes else 0 if any(named.values()) else narrowest.bits
    parts = (*narrowest.parts, "head") if config.values.get("lm_head") is True else narrowest.parts
    matrices: dict[tuple[Part, int], list[float]] = {}
    for part, layer, index in dict.fromkeys(names.values()):
        matrices.setdefault((part, layer), []).append(named.get((part, layer, index), usual if part in parts else 0))
    return replace(narrowest, fp8_kv=fp8_kv or config.text("kv_cache_quant_algo") == "fp8", matrices=matrices)


def _schemes(config: Section) -> dict[str, Quantization]:
    """The schemes by target: a pattern of modules' names, or `Linear` for all other matrices."""
    method, groups, listed = config.text("quant_method"), *map(config.section, ("config_groups", "quantized_layers"))
    if method == "bitsandbytes" and config.values.get("load_in_8bit") is True:
        return {"Linear": Quantization(method, 8)}
    if _GROUPED.fullmatch(method):
        bits, group = config.count("bits", "w_bit", default=4), config.count("group_size", "q_group_size")
        # Each group has a 16-bit scale, and in AWQ a zero point.
        extra = 16 + (bits if "awq" in method else 0)
        return {"Linear": Quantization(method, bits + (extra / group if group else 0))}
    schemes = {name: scheme for name in listed.values if (scheme := _algorithm(listed.section(name)))}
    for entry in map(groups.section, groups.values):
        weights = entry.section("weights")
        if bits := weights.count("num_bits"):
            group, scale = weights.count("group_size"), 8 if weights.text("type") == "float" else 16
            width, activations = bits + (scale / group if group else 0), entry.has("input_activations")
            for target in entry.items("targets") or ["Linear"]:
                schemes.setdefault(str(target), Quantization(method or "compressed", width, activations=activations))
    whole = named_quantization(method) or _algorithm(config)
    return schemes or ({"Linear": whole} if whole else {})


def _algorithm(config: Section) -> Quantization | None:
    """ModelOpt's names hold the format among other words, as in W4A16_NVFP4."""
    found = re.search(r"(nv|mx)?fp[48]", config.text("quant_algo"))
    return named_quantization(found[0]) if found else None


def _matrix_names(shape: ModelShape) -> Iterator[tuple[str, _Matrix]]:
    """The names that each large matrix has in the well-known families, between dots."""
    yield ".lm_head.", ("head", 0, 0)
    mlp = ["gate_proj w1", "up_proj w3", "down_proj w2"][not shape.gated_mlp :]
    routed = "mlp.experts.0 feed_forward.experts.0 block_sparse_moe.experts.0 mixer.experts.0"
    shared = "mlp.shared_expert mlp.shared_experts feed_forward.shared_expert mixer.shared_experts"
    # Gemma's experts stand beside its dense MLP, not inside it.
    routed, shared = ("experts.0 moe.experts.0", "mlp") if shape.model_type.startswith("gemma") else (routed, shared)
    for layer in range(shape.layers):
        parts: dict[Part, tuple[str, list[str]]] = {"attention": ("self_attn mixer", ["q_proj q_b_proj", "o_proj"])}
        if shape.kind_of(layer) == "recurrent":
            parts["attention"] = ("linear_attn mixer mamba", ["in_proj in_proj_qkv in_proj_qkvz", "out_proj"])
        if shape.experts and layer in shape.experts.layers:
            parts |= {"experts": (routed, mlp), "shared_experts": (shared, mlp)}
        else:
            parts["mlp"] = ("mlp feed_forward mixer", mlp)
        for part, (blocks, matrices) in parts.items():
            for root, block, (index, names) in product(_ROOTS, blocks.split(), enumerate(matrices)):
                yield from ((f".{root}.layers.{layer}.{block}.{name}.", (part, layer, index)) for name in names.split())


def _by_matrix(patterns: dict[str, float], names: dict[str, _Matrix]) -> dict[_Matrix, float]:
    """The bits of the first pattern that names each matrix. The first expert stands for all of its layer."""
    kept = [pattern for pattern in patterns if len(pattern) < 300 and not re.search(r"experts\.[1-9]", pattern)]
    return {names[name]: patterns[each] for each in kept[:5000][::-1] for name in _matches(each, names)}


def _matches(pattern: str, names: Iterable[str]) -> list[str]:
    """A pattern is an expression after `re:`, or else whole words of a name, perhaps with wildcards."""
    if not pattern.startswith("re:"):
        words = f".{pattern.strip('.')}."
        return fnmatch.filter(names, f"*{words}*") if "*" in words else [name for name in names if words in name]
    try:
        expression = re.compile("$^" if _COSTLY.search(pattern) else pattern[3:])
    except (re.error, OverflowError):
        return []
    return [name for name in names if expression.match(name[1:-1])]

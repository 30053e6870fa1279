"""Typical values for what a log doesn't tell: the model's shape, and the GPU's size. A name is weak evidence."""

import bisect
import re
from dataclasses import replace

from oomwatch.engine.flags import effective, effective_bool, effective_int, effective_mapping
from oomwatch.engine.placement import gpu_count
from oomwatch.engine.weights import weight_bytes
from oomwatch.records.launch import Launch
from oomwatch.records.shape import Encoder, ModelShape, Quantization

# A size may follow a word, as in "llama7b", but not a hash's digits or the "a" of a count of active parameters.
_SIZE_STARTS = r"(?:(?<![a-z0-9.])|(?<=[g-z][a-z])|(?<=[a-z][g-wyz]))"
_PARAMETERS = re.compile(_SIZE_STARTS + r"(?:(\d{1,3})x)?(\d{1,4}(?:\.\d{1,2})?)b(?![a-z0-9])")
_FOUR_BITS = re.compile(r"awq|gptq|int4|4-?bit|w4|fp4|nf4|gguf|q4|bnb|bitsandbytes|autoround|gpt-oss")
_EIGHT_BITS = re.compile(r"fp8|int8|8-?bit|w8|q8")
_PICTURES = re.compile(r"vl(?![a-z])|(?<![a-z])(?:vision|ocr)|llava|pixtral|minicpm-[vo]\b|vlforconditional")
# Experts share the attention layers, so "8x7B" has fewer than 56 billion parameters.
_EXPERT_SHARE = 0.8
# With a 16-bit scale and a zero point for each group of 128.
FOUR_BITS = Quantization("awq", 4 + 20 / 128)
# Llama 3.1 8B, the size that most users serve.
USUAL_PARAMETERS, USUAL_VOCABULARY = 8e9, 128_256
# The vision tower of Qwen2-VL, which most reports of encoders are about.
USUAL_ENCODER = Encoder(parameters=675_000_000, elements_per_token=61_440, max_tokens=16_384)


def named_parameters(model: str | None) -> float | None:
    match = _PARAMETERS.search(_name(model))
    if not match:
        return None
    return float(match[2]) * 1e9 * (int(match[1]) * _EXPERT_SHARE if match[1] else 1) or None


def named_quantization(launch: Launch) -> Quantization | None:
    method = (effective(launch, "--quantization") or "").lower()
    words = f"{_name(launch.model)} {method}"
    if _EIGHT_BITS.search(words):
        return Quantization("fp8", 8)
    return FOUR_BITS if _FOUR_BITS.search(words) or method else None


def names_pictures(launch: Launch) -> bool:
    """Return whether the flags or the name suggest an encoder. That is enough for a fix, never for a cause."""
    if effective_bool(launch, "--language-model-only"):
        return False
    name = f"{(launch.model or '').rstrip('/').rpartition('/')[2][-200:]} {launch.architecture or ''}"
    return bool(_PICTURES.search(name.lower()) or effective_mapping(launch, "--limit-mm-per-prompt").get("image"))


def dense_shape(launch: Launch, parameters: float | None = None, gpu_bytes: float | None = None) -> ModelShape:
    """Return a model with Llama 3's proportions, of so many parameters or of so many bytes on each GPU."""
    quantization = named_quantization(launch)

    def shape_of(width: int) -> ModelShape:
        hidden = 64 * width
        layers = min(128, max(8, hidden // 128))
        return ModelShape(layers, hidden, hidden * 7 // 2, 64, 16, width, USUAL_VOCABULARY, quantization=quantization)

    counted, target = (launch, gpu_bytes) if gpu_bytes else (Launch(), 2 * (parameters or USUAL_PARAMETERS))
    kept = quantization if gpu_bytes else None
    width = bisect.bisect_left(
        range(512), target, lo=2, key=lambda width: weight_bytes(replace(shape_of(width), quantization=kept), counted)
    )
    return shape_of(width)


def weights_by_name(launch: Launch) -> int | None:
    """Return each GPU's share of the weights, where the name and the flags tell it."""
    parameters = named_parameters(launch.model)
    if parameters is None or effective_int(launch, "--tensor-parallel-size") is None:
        return None
    shape = dense_shape(launch, parameters)
    # Experts are divided among data-parallel ranks too.
    spread = effective_bool(launch, "--enable-expert-parallel")
    replicas = effective_int(launch, "--data-parallel-size") if spread else 1
    return weight_bytes(shape, launch) // min(max(1, replicas or 1), gpu_count(launch))


def _name(model: str | None) -> str:
    """The last parts of the path: a cached snapshot has the name two levels up."""
    return "/".join((model or "").lower().rstrip("/").split("/")[-3:])[-200:]

"""The weights' size where the log never got as far as printing it. A name is weak evidence."""

import re

from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import TENSOR_PARALLEL, FailureContext
from oomwatch.records.units import format_bytes

# A size may follow a word, as in "llama7b", but not a hash's digits or the "a" of a count of active parameters.
_SIZE_STARTS = r"(?:(?<![a-z0-9.])|(?<=[g-z][a-z])|(?<=[a-z][g-wyz]))"
_PARAMETERS = re.compile(_SIZE_STARTS + r"(?:(\d{1,3})x)?(\d{1,4}(?:\.\d{1,2})?)b(?![a-z0-9])")
_FOUR_BITS = re.compile(r"awq|gptq|int4|4-?bit|w4|fp4|nf4|gguf|q4|bnb|bitsandbytes|autoround|gpt-oss")
_EIGHT_BITS = re.compile(r"fp8|int8|8-?bit|w8|q8")
# Experts share the attention layers, so "8x7B" has fewer than 56 billion parameters.
_EXPERT_SHARE = 0.8
# Names are rounded. Where more than this had loaded, the name says nothing of the size.
_NAME_UNDERSTATES_BY = 1.15


def parameter_bytes(ctx: FailureContext) -> float:
    """By the name and the flags. Below 2, the checkpoint is already quantized."""
    if ctx.case.shape and ctx.case.shape.quantization:
        return 1 if ctx.case.shape.quantization.bits > 6 else 0.5
    quantization = ctx.text("--quantization") or ""
    words = f"{_name(ctx)} {quantization.lower()}"
    if _EIGHT_BITS.search(words):
        return 1
    if _FOUR_BITS.search(words) or quantization:
        return 0.5
    return 4 if in_full_precision(ctx) else 2


def in_full_precision(ctx: FailureContext) -> bool:
    return (ctx.text("--dtype") or "").removeprefix("torch.") in ("float", "float32")


def named_parameters(ctx: FailureContext) -> float | None:
    match = _PARAMETERS.search(_name(ctx))
    if not match:
        return None
    return float(match[2]) * 1e9 * (int(match[1]) * _EXPERT_SHARE if match[1] else 1) or None


def gpu_count(ctx: FailureContext) -> int:
    return (ctx.count(TENSOR_PARALLEL) or 1) * (ctx.count("--pipeline-parallel-size") or 1)


def weights_per_gpu(ctx: FailureContext) -> int | None:
    if ctx.case.memory.weights_bytes is not None:
        return ctx.case.memory.weights_bytes
    if rank := expected(ctx):
        return rank.parts.weights.size
    parameters = named_parameters(ctx)
    if parameters is None or ctx.count(TENSOR_PARALLEL) is None or ctx.text("--cpu-offload-gb") not in (None, "0"):
        return None
    spread = ctx.count("--data-parallel-size") or 1 if ctx.switch("--enable-expert-parallel") else 1
    by_name = round(parameters * parameter_bytes(ctx) / gpu_count(ctx) / spread)
    loaded = (ctx.allocation.torch_allocated_bytes or 0) if ctx.point.stage == "weights" else 0
    return None if loaded > _NAME_UNDERSTATES_BY * by_name else by_name


def likely_size(ctx: FailureContext) -> str | None:
    parameters, weights = named_parameters(ctx), weights_per_gpu(ctx)
    if weights is None or ctx.case.memory.weights_bytes is not None:
        return None
    size = f"about {format_bytes(weights)}" + (f" on each of {gpu_count(ctx)} GPUs" if gpu_count(ctx) > 1 else "")
    if parameters is None or expected(ctx):
        return f"By the model's config they come to {size}."
    bits = 8 * parameter_bytes(ctx)
    return f"Going by its name, the model has {parameters / 1e9:g} billion parameters: at {bits:g} bits, {size}."


def _name(ctx: FailureContext) -> str:
    """The last parts of the path: a cached snapshot has the name two levels up."""
    return "/".join((ctx.launch.model or "").lower().rstrip("/").split("/")[-3:])[-200:]

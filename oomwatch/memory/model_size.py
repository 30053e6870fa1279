"""The weights' size where the log never got as far as printing it. A name is weak evidence."""

import re

from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import TENSOR_PARALLEL, Scene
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


def parameter_bytes(scene: Scene) -> float:
    """By the name and the flags. Below 2, the checkpoint is already quantized."""
    if scene.case.shape and scene.case.shape.quantization:
        return 1 if scene.case.shape.quantization.bits > 6 else 0.5
    quantization = scene.text("--quantization") or ""
    words = f"{_name(scene)} {quantization.lower()}"
    if _EIGHT_BITS.search(words):
        return 1
    if _FOUR_BITS.search(words) or quantization:
        return 0.5
    return 4 if in_full_precision(scene) else 2


def in_full_precision(scene: Scene) -> bool:
    return (scene.text("--dtype") or "").removeprefix("torch.") in ("float", "float32")


def named_parameters(scene: Scene) -> float | None:
    match = _PARAMETERS.search(_name(scene))
    if not match:
        return None
    return float(match[2]) * 1e9 * (int(match[1]) * _EXPERT_SHARE if match[1] else 1) or None


def gpu_count(scene: Scene) -> int:
    return (scene.count(TENSOR_PARALLEL) or 1) * (scene.count("--pipeline-parallel-size") or 1)


def weights_per_gpu(scene: Scene) -> int | None:
    if scene.case.memory.weights_bytes is not None:
        return scene.case.memory.weights_bytes
    if rank := expected(scene):
        return rank.parts.weights.size
    parameters = named_parameters(scene)
    if parameters is None or scene.count(TENSOR_PARALLEL) is None or scene.text("--cpu-offload-gb") not in (None, "0"):
        return None
    spread = scene.count("--data-parallel-size") or 1 if scene.switch("--enable-expert-parallel") else 1
    by_name = round(parameters * parameter_bytes(scene) / gpu_count(scene) / spread)
    loaded = (scene.allocation.torch_allocated_bytes or 0) if scene.place.stage == "weights" else 0
    return None if loaded > _NAME_UNDERSTATES_BY * by_name else by_name


def likely_size(scene: Scene) -> str | None:
    parameters, weights = named_parameters(scene), weights_per_gpu(scene)
    if weights is None or scene.case.memory.weights_bytes is not None:
        return None
    size = f"about {format_bytes(weights)}" + (f" on each of {gpu_count(scene)} GPUs" if gpu_count(scene) > 1 else "")
    if parameters is None or expected(scene):
        return f"By the model's config they come to {size}."
    bits = 8 * parameter_bytes(scene)
    return f"Going by its name, the model has {parameters / 1e9:g} billion parameters: at {bits:g} bits, {size}."


def _name(scene: Scene) -> str:
    """The last parts of the path: a cached snapshot has the name two levels up."""
    return "/".join((scene.launch.model or "").lower().rstrip("/").split("/")[-3:])[-200:]

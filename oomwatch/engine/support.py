"""What vLLM can run on which GPU, and with which model."""

import re

from oomwatch.engine import releases
from oomwatch.engine.cards import CARDS
from oomwatch.engine.flags import effective
from oomwatch.engine.version import engine_of
from oomwatch.engine.weights import NEEDS_CHECKPOINT
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import GIB

_AMPERE, _ADA, _HOPPER = (8, 0), (8, 9), (9, 0)
# By compute capability, from NVIDIA's list of CUDA GPUs. Every other card in use runs what Ada does.
_FAMILIES = {
    _HOPPER: r"G?H200|H[18]00|H20",
    (8, 6): r"RTX 30[5-9]0|RTX A[0-9]+|A10G?|A16|A2|A40",
    (8, 0): r"A[18]00|A30",
    (7, 5): r"T4G?|RTX 20[6-8]0|GTX 16[3-6]0|Quadro RTX|TITAN RTX",
    (7, 0): r"G?V100S?|TITAN V|P[14]0+",
}
# The usual size of AWQ's and GPTQ's groups, and of FP8's blocks.
_GROUP_SIZE = 128
# Drivers move a card's size by about this share.
_SAME_SIZE_SHARE = 0.003
# _FLOAT16_NOT_SUPPORTED_MODELS in vllm/config/model.py, and the names of their checkpoints.
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "plamo2", "glm4")
_NO_FLOAT16_NAME = re.compile(r"gemma.?[23](?![0-9bn.])|medgemma|plamo.?2|glm.?(4|z1).*0414", re.IGNORECASE)


def capability(gpu: GpuState | None) -> tuple[int, int]:
    """Return the least compute capability that the GPU's name, or else its size, suggests; by default Ada's."""
    if gpu is None:
        return _ADA
    if gpu.name:
        name = re.sub(r"[-_]", " ", gpu.name)
        return next((found for found, cards in _FAMILIES.items() if re.search(rf"\b({cards})\b", name, re.I)), _ADA)
    size = (gpu.total_bytes or 0) / GIB
    alike = (card.capability for card in CARDS.values() if abs(size / card.gib - 1) < _SAME_SIZE_SHARE)
    return min(alike, default=_ADA)


def refuses_dtype(launch: Launch, gpu: GpuState | None, shape: ModelShape) -> bool:
    dtype = launch.flags.get("--dtype")
    if dtype == "bfloat16":
        return capability(gpu) < _AMPERE
    checks = releases.likely_version(launch) in releases.REFUSES_FLOAT16
    return checks and dtype in ("half", "float16") and half_precision_dtype(launch, gpu, shape) != "float16"


def runs_fp8_weights(launch: Launch, gpu: GpuState | None) -> bool:
    dummy = launch.flags.get("--load-format") == "dummy"
    refused = dummy and releases.likely_version(launch) in releases.NO_FP8_FOR_DUMMY_WEIGHTS
    return not refused and launch.platform in ("cuda", None) and capability(gpu) >= _AMPERE


def runs_fp8_cache(launch: Launch, gpu: GpuState | None, shape: ModelShape) -> bool:
    dtype = (effective(launch, "--dtype") or "auto").removeprefix("torch.")
    # AWQ and GPTQ checkpoints are mostly in float16, and FlashAttention 3 takes an 8-bit cache only with bfloat16.
    packed = shape.quantization and NEEDS_CHECKPOINT.fullmatch(shape.quantization.method)
    if capability(gpu) == _HOPPER and (dtype in ("half", "float16") or (dtype == "auto" and packed)):
        return False
    refused = engine_of(launch) != "V0" and releases.likely_version(launch) in releases.NO_FP8_CACHE_ON_AMPERE
    return launch.platform != "cpu" and capability(gpu) >= (_ADA if refused else _AMPERE)


def groups_divide(shape: ModelShape, ranks: int) -> bool:
    """Return whether each GPU gets whole groups of a quantized checkpoint's MLP. MXFP4 is padded instead."""
    width = shape.experts.size if shape.experts else shape.intermediate_size
    return shape.quantization is None or shape.quantization.method == "mxfp4" or width % (ranks * _GROUP_SIZE) == 0


def half_precision_dtype(launch: Launch, gpu: GpuState | None, shape: ModelShape) -> str | None:
    """Return a 16-bit type that vLLM accepts for this model on this GPU."""
    if shape.model_type in _NO_FLOAT16 if shape.model_type else _NO_FLOAT16_NAME.search(launch.model or ""):
        return "bfloat16" if capability(gpu) >= _AMPERE else None
    return "float16"

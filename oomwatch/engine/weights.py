"""How many bytes of weights one GPU holds: what vLLM logs as "Model loading took"."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from oomwatch.engine.flags import effective, effective_bool, effective_float, effective_int, effective_mapping
from oomwatch.engine.model_config.families import GATED_QUERY
from oomwatch.engine.model_config.quantization import named_quantization
from oomwatch.engine.placement import data_parallel, dtype_bytes, pipeline_stages, tensor_parallel
from oomwatch.records.launch import Launch
from oomwatch.records.shape import ModelShape, Part, Quantization, Stored
from oomwatch.records.units import GIB, MIB

# These describe a checkpoint; they can't make one.
NEEDS_CHECKPOINT = re.compile(r"(awq|gptq).*")
_USUAL_4_BITS = 4 + 20 / 128


def weight_bytes(shape: ModelShape, launch: Launch, stage: range | None = None) -> int:
    """For the pipeline stage with these layers; by default, the fullest."""
    if stage is None:
        return max(weight_bytes(shape, launch, each) for each in pipeline_stages(shape, launch))
    element, tensor = dtype_bytes(shape, launch), tensor_parallel(launch)
    layers = _layer_bytes(shape, launch, stage) * _checkpoint_ratio(shape, launch)
    offloaded = min(layers, max(0, effective_float(launch, "--cpu-offload-gb") or 0) * GIB)
    total = layers - offloaded + embedding_bytes(shape, launch, stage) + shape.position_elements * element
    if stage.start == 0 and takes_media(shape, launch):
        total += _encoder_bytes(shape, element) / tensor
    return int(total + _lora_elements(shape, launch, stage) * element)


def quantization_of(shape: ModelShape, launch: Launch) -> Quantization | None:
    method = (effective(launch, "--quantization") or "").lower()
    if shape.quantization or not NEEDS_CHECKPOINT.fullmatch(method):
        return shape.quantization or named_quantization(method)
    return Quantization(method, _USUAL_4_BITS)


def takes_media(shape: ModelShape, launch: Launch) -> bool:
    """With every kind of input switched off, vLLM doesn't load the encoder."""
    limits = effective_mapping(launch, "--limit-mm-per-prompt")
    if shape.encoder is None or effective_bool(launch, "--language-model-only"):
        return False
    # Those that take any resolution take video too.
    kinds = {"image", *limits, *(["video"] if shape.encoder.max_tokens else [])}
    return any(limits.get(kind) != 0 for kind in kinds)


def embedding_bytes(shape: ModelShape, launch: Launch, stage: range) -> float:
    element, first, last = dtype_bytes(shape, launch), stage.start == 0, stage.stop == shape.layers
    table = _round_up(shape.vocab_size, 64) * shape.hidden_size
    head = table if last and not (shape.tied_embeddings and first) else 0
    head_bytes = head * _element_bytes(quantization_of(shape, launch), "head", element)
    return (first * (table + shape.extra_parameters) * element + head_bytes) / tensor_parallel(launch)


def _encoder_bytes(shape: ModelShape, element: int) -> int:
    stored = _stored_bytes(shape.checkpoint.encoder, element) if shape.checkpoint else 0
    return stored or (shape.encoder.parameters * element if shape.encoder else 0)


def _checkpoint_ratio(shape: ModelShape, launch: Launch) -> float:
    """The headers tell the size of the layers; the count tells how they are divided, padded and converted."""
    if shape.checkpoint is None:
        return 1
    element = dtype_bytes(shape, launch)
    whole = replace(launch, flags={}, resolved={})
    parts = _layer_elements(shape, whole, range(shape.layers), padded=False)
    counted = sum(count * _element_bytes(shape.quantization, part, element) for part, count in parts.items())
    stored = _stored_bytes(shape.checkpoint.layers, element)
    return stored / counted if stored and counted else 1


def _stored_bytes(stored: Stored, element: int) -> int:
    return stored.float_elements * element + stored.packed_bytes


def _layer_bytes(shape: ModelShape, launch: Launch, stage: range) -> float:
    quantization, element = quantization_of(shape, launch), dtype_bytes(shape, launch)
    padded = quantization is not None and quantization.method == "mxfp4"
    parts = _layer_elements(shape, launch, stage, padded)
    size = sum(count * _element_bytes(quantization, part, element) for part, count in parts.items())
    if shape.experts is None and shape.gated_mlp:
        down = shape.hidden_size * shape.intermediate_size // tensor_parallel(launch) * element
        size += 0 if quantization else len(stage) * (_allocator_slack(2 * down) + _allocator_slack(down))
    return size


def _allocator_slack(size: int) -> int:
    """PyTorch rounds a large tensor's memory up to 2 MiB, and counts the rest with it unless that exceeds 1 MiB."""
    rest = -size % (2 * MIB)
    return rest if size >= 10 * MIB and rest <= MIB else 0


def _element_bytes(quantization: Quantization | None, part: Part | None, plain_bytes: int) -> float:
    return quantization.bits / 8 if quantization and part in quantization.parts else plain_bytes


def _layer_elements(shape: ModelShape, launch: Launch, stage: range, padded: bool) -> dict[Part | None, float]:
    """On one GPU, by part. None is what is never quantized."""
    hidden, tensor, matrices = shape.hidden_size, tensor_parallel(launch), 3 if shape.gated_mlp else 2
    experts, sparse = shape.experts, set(shape.experts.layers if shape.experts else ())
    # Experts are divided among data-parallel ranks too.
    expert_ranks = tensor * data_parallel(launch)
    parts: dict[Part | None, float] = defaultdict(float)
    for layer in stage:
        parts["attention"] += _mixer_elements(shape, layer, tensor)
        parts[None] += 2 * hidden
        if experts and layer in sparse:
            size = experts.size / expert_ranks
            area = _round_up(size, 128) * _round_up(hidden, 256) if padded else size * hidden
            parts["experts"] += experts.count * matrices * area
            parts["shared_experts"] += matrices * hidden * experts.shared_size / tensor
            parts[None] += experts.count * hidden
        elif layer not in shape.layers_without_mlp:
            parts["mlp"] += matrices * hidden * shape.intermediate_size / tensor
    return parts


def _mixer_elements(shape: ModelShape, layer: int, tensor: int) -> float:
    kind, hidden, heads = shape.kind_of(layer), shape.hidden_size, shape.attention_heads
    recurrent = shape.recurrence.parameters / tensor if shape.recurrence and kind in ("recurrent", "parallel") else 0
    if kind in ("recurrent", "none"):
        return recurrent
    if latent := shape.latent:
        whole = hidden * (latent.query_rank + latent.kv_rank + latent.rope_size + latent.index_size)
        whole += latent.query_rank * 64 * latent.index_size
        query = (latent.query_rank or hidden) * (latent.plain_size + latent.rope_size)
        values = latent.kv_rank * (latent.plain_size + latent.value_size) + latent.value_size * hidden
        return whole + heads * (query + values) / tensor
    kv_heads, size = (kind == "full" and shape.full_layer_heads) or (shape.kv_heads, shape.head_size)
    query_and_output = 3 if GATED_QUERY.fullmatch(shape.model_type) else 2
    return recurrent + hidden * size * (query_and_output * heads / tensor + 2 * max(1, kv_heads // tensor))


def _lora_elements(shape: ModelShape, launch: Launch, stage: range) -> float:
    """Every slot is allocated at the highest rank, for every projection, whether or not an adapter is loaded."""
    if not effective_bool(launch, "--enable-lora"):
        return 0
    hidden, tensor = shape.hidden_size, tensor_parallel(launch)
    attention = 4 * hidden + 2 * (shape.attention_heads + shape.kv_heads) * shape.head_size / tensor
    mlp = 3 * (hidden + shape.intermediate_size / tensor)
    if shape.experts:
        mlp = 3 * shape.experts.count * (hidden + shape.experts.size / tensor)
    slots = (effective_int(launch, "--max-loras") or 1) * (effective_int(launch, "--max-lora-rank") or 16)
    return slots * (len(stage) * (attention + mlp) + 2 * (shape.vocab_size + hidden))


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple

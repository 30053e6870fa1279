"""How many bytes of weights one GPU holds: what vLLM logs as "Model loading took"."""

import math
import re
from dataclasses import replace
from functools import partial

from oomwatch.engine.flags import effective, effective_bool, effective_float, effective_int, effective_mapping
from oomwatch.engine.model_config.families import GATED_QUERY, NO_LORA_EMBEDDINGS
from oomwatch.engine.model_config.quantization import named_quantization
from oomwatch.engine.placement import data_parallel, dtype_bytes, pipeline_stages, tensor_parallel
from oomwatch.engine.version import NEWEST, parse_version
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
    element, tensor = dtype_bytes(launch), tensor_parallel(launch)
    layers = _layer_bytes(shape, launch, stage) * _checkpoint_ratio(shape, launch)
    offloaded = min(layers, max(0, effective_float(launch, "--cpu-offload-gb") or 0) * GIB)
    total = layers - offloaded + embedding_bytes(shape, launch, stage) + shape.position_elements * element
    if stage.start == 0 and takes_media(shape, launch):
        total += _encoder_bytes(shape, element) / tensor
    return int(total + _lora_elements(shape, launch, stage) * element)


def loading_bytes(shape: ModelShape, launch: Launch, stage: range) -> int:
    """What loading holds for a while beyond `weight_bytes`: the 16-bit weights that `--quantization fp8` replaces."""
    if shape.quantization or effective(launch, "--quantization") != "fp8":
        return 0
    plain = replace(launch, resolved=launch.resolved | {"--quantization": "none"})
    # Later versions create a layer's weights only when they load them.
    if (parse_version(launch.version) or NEWEST) >= (0, 16, 0):
        return int(_layer_bytes(shape, plain, stage[-1:]))
    return weight_bytes(shape, plain, stage) - weight_bytes(shape, launch, stage)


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
    element, first, last = dtype_bytes(launch), stage.start == 0, stage.stop == shape.layers
    table = _round_up(shape.vocab_size, 64) * shape.hidden_size
    head = table if last and not (shape.tied_embeddings and first) else 0
    head_bytes = head * _element_bytes(quantization_of(shape, launch), element, 0, "head")
    return (first * (table + shape.extra_parameters) * element + head_bytes) / tensor_parallel(launch)


def _encoder_bytes(shape: ModelShape, element: int) -> int:
    stored = _stored_bytes(shape.checkpoint.encoder, element) if shape.checkpoint else 0
    return stored or (shape.encoder.parameters * element if shape.encoder else 0)


def _checkpoint_ratio(shape: ModelShape, launch: Launch) -> float:
    """The headers tell the size of the layers; the count tells how they are divided, padded and converted."""
    if shape.checkpoint is None:
        return 1
    whole = replace(launch, flags={"--dtype": effective(launch, "--dtype") or "auto"}, resolved={})
    counted = _layer_bytes(shape, whole, range(shape.layers), loaded=False)
    stored = _stored_bytes(shape.checkpoint.layers, dtype_bytes(launch))
    return stored / counted if stored and counted else 1


def _stored_bytes(stored: Stored, element: int) -> int:
    return stored.float_elements * element + stored.packed_bytes


def _layer_bytes(shape: ModelShape, launch: Launch, stage: range, loaded: bool = True) -> float:
    """On one GPU. Loaded weights are padded by kernels and rounded up by the allocator; stored ones aren't."""
    quantization, element = quantization_of(shape, launch), dtype_bytes(launch)
    hidden, tensor, matrices = shape.hidden_size, tensor_parallel(launch), 3 if shape.gated_mlp else 2
    experts, sparse = shape.experts, set(shape.experts.layers if shape.experts else ())
    padded = loaded and quantization is not None and quantization.method == "mxfp4"
    # Experts are divided among data-parallel ranks too.
    expert_ranks = tensor * data_parallel(launch)
    total = 2.0 * hidden * element * len(stage)
    for layer in stage:
        width = partial(_element_bytes, quantization, element, layer)
        total += _mixer_elements(shape, layer, tensor) * width("attention")
        if experts and layer in sparse:
            size = experts.size / expert_ranks
            area = _round_up(size, 128) * _round_up(hidden, 256) if padded else size * hidden
            total += experts.count * (matrices * area * width("experts") + hidden * element)
            total += matrices * hidden * experts.shared_size / tensor * width("shared_experts")
        elif layer not in shape.layers_without_mlp:
            total += matrices * hidden * shape.intermediate_size / tensor * width("mlp")
    return total + (len(stage) * _allocator_slack(shape, launch) if loaded else 0)


def _allocator_slack(shape: ModelShape, launch: Launch) -> int:
    """PyTorch rounds a large tensor's memory up to 2 MiB, and counts the rest with it unless that exceeds 1 MiB."""
    if shape.experts or shape.latent or shape.recurrence or not shape.gated_mlp:
        return 0
    quantization = quantization_of(shape, launch)
    # Scales are tensors of their own.
    bits = int(quantization.bits) if quantization else 8 * dtype_bytes(launch)
    heads = (shape.attention_heads + 2 * shape.kv_heads, shape.attention_heads)
    rows = (2 * shape.intermediate_size, shape.intermediate_size, *(count * shape.head_size for count in heads))
    sizes = [count * shape.hidden_size * bits // 8 // tensor_parallel(launch) for count in rows]
    return sum(rest for size in sizes if size >= 10 * MIB and (rest := -size % (2 * MIB)) <= MIB)


def _element_bytes(quantization: Quantization | None, plain_bytes: int, layer: int, part: Part) -> float:
    if quantization is None:
        return plain_bytes
    widths = quantization.matrices.get((part, layer)) or [quantization.bits if part in quantization.parts else 0]
    return sum(bits / 8 or plain_bytes for bits in widths) / len(widths)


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
    tensor, version = tensor_parallel(launch), parse_version(launch.version) or NEWEST
    hidden = shape.hidden_size / (tensor if effective_bool(launch, "--fully-sharded-loras") else 1)
    attention = 4 * hidden + 2 * (shape.attention_heads + shape.kv_heads) * shape.head_size / tensor
    mlp = 3 * (hidden + shape.intermediate_size / tensor)
    if shape.experts:
        mlp = 3 * shape.experts.count * (hidden + shape.experts.size / tensor) if version >= (0, 11, 1) else 0
    rank = effective_int(launch, "--max-lora-rank") or 16
    # Older versions also keep room for the tokens that an adapter may add.
    added = (effective_int(launch, "--lora-extra-vocab-size") or 256) if version < (0, 12, 0) else 0
    tables = 0 if NO_LORA_EMBEDDINGS.fullmatch(shape.model_type) else 2
    embeddings = tables * (rank * (shape.vocab_size + shape.hidden_size) + added * shape.hidden_size)
    return (effective_int(launch, "--max-loras") or 1) * (rank * len(stage) * (attention + mlp) + embeddings)


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple

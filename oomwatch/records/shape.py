"""A model's dimensions, from its config.json."""

from dataclasses import dataclass, field
from typing import Literal

# What a layer keeps for a request. `borrowed` reads another layer's cache; `parallel` is both full and recurrent.
LayerKind = Literal["full", "sliding", "chunked", "recurrent", "parallel", "borrowed", "none"]
Part = Literal["attention", "mlp", "experts", "shared_experts", "head"]


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    per_token: int
    size: int
    # The layers that have them; the others have a dense MLP.
    layers: tuple[int, ...]
    # All shared experts together.
    shared_size: int = 0


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """MLA: one compressed vector a token, which tensor parallelism doesn't divide."""

    kv_rank: int
    query_rank: int
    rope_size: int
    plain_size: int
    value_size: int
    # Of sparse attention's indexer.
    index_size: int = 0


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One Mamba or linear-attention layer: a fixed state for each request."""

    convolution_elements: int
    state_elements: int
    parameters: int
    state_in_float32: bool = False
    # The convolution's elements for one more token.
    channels: int = 0


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    # For each weight, with its share of scales and zero points. The narrowest, where a checkpoint mixes several.
    bits: float
    parts: tuple[Part, ...] = ("attention", "mlp", "experts", "shared_experts")
    activations: bool = False
    fp8_kv: bool = False
    # By part and layer, the bits of each matrix, where the checkpoint names its modules. 0 is not quantized.
    matrices: dict[tuple[Part, int], list[float]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Encoder:
    """The vision and audio towers of a multimodal model."""

    parameters: int
    # Elements alive at once for each token that it hands to the language model.
    elements_per_token: int = 0
    # Of the largest input, where that can exceed a batch.
    max_tokens: int = 0
    # The part of `elements_per_token` that tensor parallelism divides.
    divided_per_token: int = 0


@dataclass(frozen=True, slots=True)
class Stored:
    """Tensors of a checkpoint. Floats are converted on loading; packed ones keep their size."""

    float_elements: int = 0
    packed_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """From safetensors headers, without the embeddings and what vLLM skips."""

    encoder: Stored
    layers: Stored


@dataclass(frozen=True, slots=True)
class ModelShape:
    layers: int
    hidden_size: int
    intermediate_size: int
    attention_heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    # The longest `--max-model-len` that vLLM accepts.
    max_positions: int | None = None
    # What it uses without that flag, where that is less.
    default_positions: int | None = None
    model_type: str = ""
    tied_embeddings: bool = False
    gated_mlp: bool = True
    # One for each layer; empty where all are `full`.
    layer_kinds: tuple[LayerKind, ...] = ()
    # Tokens in a sliding window or a chunk.
    window: int | None = None
    # KV heads and head size of the full layers, where the sliding ones have others.
    full_layer_heads: tuple[int, int] | None = None
    # The layers that have no MLP of their own.
    layers_without_mlp: tuple[int, ...] = ()
    # Tables of positions, which vLLM counts with the weights.
    position_elements: int = 0
    # Embeddings beyond the vocabulary's.
    extra_parameters: int = 0
    experts: Experts | None = None
    latent: LatentAttention | None = None
    recurrence: Recurrence | None = None
    quantization: Quantization | None = None
    encoder: Encoder | None = None
    checkpoint: Checkpoint | None = None
    # What the count of weights, and what the size of the cache, may have wrong: a sentence each.
    weight_doubts: tuple[str, ...] = ()
    cache_doubts: tuple[str, ...] = ()
    # The config names a quantization whose width isn't known.
    unknown_quantization: bool = False

    def kind_of(self, layer: int) -> LayerKind:
        return self.layer_kinds[layer] if self.layer_kinds else "full"

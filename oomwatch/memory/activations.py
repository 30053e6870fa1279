"""The peak that vLLM's profile run measures: the largest of the sampler, a full batch, compilation and the encoder."""

from oomwatch.engine.flags import effective_mapping, parse_int
from oomwatch.engine.weights import quantization_of, takes_media
from oomwatch.memory.figure import Figure, estimate
from oomwatch.memory.setup import Setup
from oomwatch.records.units import MIB

_CUBLAS_WORKSPACE = 32 * MIB
# Bytes for each of sequences x vocabulary: the logits, their float32 copy, probabilities and noise. Before 0.17
# top-p sorted them, which added sorted values, 64-bit indices and the sort's own scratch.
_SAMPLER_BYTES, _SORTING_SAMPLER_BYTES = 14, 38
# The top-k kernel keeps a float32 row of the vocabulary for each multiprocessor; an H100 has this many.
_MULTIPROCESSORS = 132
_PICTURE_BYTES = 96 * MIB


def activation_peak(setup: Setup, stage: range) -> Figure:
    peak = _work_bytes(setup, stage)
    kept = workspace_bytes(setup)
    if stage.start > 0:
        kept += 2 * _hidden_bytes(setup, setup.batched_tokens)
    doubt, slack = 0.0, first_start_bytes(setup, stage)
    if stage.start == 0 and takes_media(setup.shape, setup.launch):
        kept += _hidden_bytes(setup, setup.batched_tokens) + _PICTURE_BYTES
        # The processor's limits on a picture aren't in config.json.
        encoder = _encoder_bytes(setup)
        doubt = max(0, (2 if _any_resolution(setup) else 1.2) * encoder - peak) / 2
        doubt += encoder if setup.is_v0 else 0
        size = kept + max(peak, encoder)
    else:
        size = kept + peak + slack
        if (0, 22, 0) <= setup.version < (0, 33, 0):
            # Where the second model runner is used, its profile leaves out most of the sampler.
            slack += peak - _batch_bytes(setup)
    # These were compared with logs. Other versions have another sampler, or may use FlashInfer's.
    compared = (setup.is_v0 or (0, 17, 0) <= setup.version < (0, 21, 0)) and not setup.speculation
    return estimate(size, max(0.06 * size, 0 if compared else 0.3 * (size - slack)) + doubt, slack)


def workspace_bytes(setup: Setup) -> int:
    """The part of the peak that is never freed."""
    return _CUBLAS_WORKSPACE + (_expert_bytes(setup) if setup.version >= (0, 13, 0) else 0)


def first_start_bytes(setup: Setup, stage: range) -> int:
    """What compiling adds to the peak. A later start finds its kernels compiled, and gives this to the pool."""
    if takes_media(setup.shape, setup.launch):
        return 0
    return max(0, _compilation_bytes(setup, stage) - _work_bytes(setup, stage))


def _work_bytes(setup: Setup, stage: range) -> int:
    return max(_batch_bytes(setup), sampler_bytes(setup) if stage.stop == setup.shape.layers else 0)


def sampler_bytes(setup: Setup) -> int:
    """Every tensor-parallel rank holds the whole vocabulary's logits."""
    if not setup.samples:
        return 0
    rows, vocabulary = min(setup.sequences, setup.batched_tokens), setup.shape.vocab_size
    hidden = _hidden_bytes(setup, setup.batched_tokens + 2 * rows)
    if setup.version < (0, 17, 0):
        per_logit, scratch = _SORTING_SAMPLER_BYTES, 0
    else:
        per_logit, scratch = _SAMPLER_BYTES, min(rows, _MULTIPROCESSORS) * vocabulary * 4
    # Float32 logits need no copy. Checking draft tokens needs two more rows of logits and of probabilities.
    per_logit += (-2 if setup.element_bytes == 4 else 0) + (12 if setup.speculation else 0)
    return rows * vocabulary * per_logit + scratch + hidden


def _batch_bytes(setup: Setup) -> int:
    """The widest point of a layer: the MLP's projections beside the hidden states."""
    shape, tokens = setup.shape, setup.batched_tokens
    dense = shape.experts is None or len(shape.experts.layers) < shape.layers
    inner = max(shape.intermediate_size if dense else 0, shape.experts.shared_size if shape.experts else 0)
    quantization = quantization_of(shape, setup.launch)
    per_element = (3 if shape.gated_mlp else 2) * setup.element_bytes + bool(quantization and quantization.activations)
    widest = tokens * inner * per_element // setup.tensor
    if latent := shape.latent:
        # Chunked prefill expands this much cached context at a time.
        context = min(max(8 * setup.max_model_len, 64 * setup.sequences), 64 * 1024)
        width = shape.attention_heads * (latent.plain_size + latent.value_size) // setup.tensor
        widest = max(widest, context * width * setup.element_bytes)
    return widest + 4 * _hidden_bytes(setup, tokens) + (_expert_bytes(setup) if setup.version < (0, 13, 0) else 0)


def _expert_bytes(setup: Setup) -> int:
    """Two buffers with a row for each token and each of its experts. From 0.13 they are kept for good."""
    experts, hidden = setup.shape.experts, setup.shape.hidden_size
    quantization = quantization_of(setup.shape, setup.launch)
    if experts is None or (quantization and quantization.method == "mxfp4"):
        return 0
    size = experts.size // setup.tensor
    return setup.batched_tokens * experts.per_token * (max(size, hidden) + max(2 * size, hidden)) * setup.element_bytes


def _compilation_bytes(setup: Setup, stage: range) -> int:
    """With an empty compile cache, kernels are timed on made-up inputs, one of them the size of the embeddings."""
    if setup.eager or stage.start > 0 or setup.version < (0, 11, 1):
        return 0
    rows = setup.shape.vocab_size // setup.tensor + 2 * setup.batched_tokens
    return max(0, _hidden_bytes(setup, rows) - _CUBLAS_WORKSPACE)


def _encoder_bytes(setup: Setup) -> int:
    encoder = setup.shape.encoder
    if encoder is None or setup.launch.flags.get("--skip-mm-profiling") == "true":
        return 0
    # The old engine encodes all of a prompt's pictures at once.
    limit = effective_mapping(setup.launch, "--limit-mm-per-prompt").get("image") if setup.is_v0 else None
    pictures = max(1, parse_int(str(limit)) or 1)
    return max(setup.batched_tokens, pictures * encoder.max_tokens) * encoder.elements_per_token * setup.element_bytes


def _any_resolution(setup: Setup) -> bool:
    return bool(setup.shape.encoder and setup.shape.encoder.max_tokens)


def _hidden_bytes(setup: Setup, rows: int) -> int:
    return rows * setup.shape.hidden_size * setup.element_bytes

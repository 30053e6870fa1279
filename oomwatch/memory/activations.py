"""The peak that vLLM's profile run measures: the largest of the sampler, a full batch, compilation and the encoder."""

from oomwatch.engine import releases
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
# The second model runner keeps 16-bit logits only, and a float32 copy once a request changes them.
_LOGITS_BYTES, _COPIED_LOGITS_BYTES = 2, 6
_PICTURE_BYTES = 96 * MIB
# In Qwen2-VL. Later models have larger patches, so fewer tokens.
PIXELS_IN_A_TOKEN = 28 * 28


def activation_peak(setup: Setup, stage: range) -> Figure:
    peak, least = _work_bytes(setup, stage), _work_bytes(setup, stage, least=True)
    kept = workspace_bytes(setup)
    if stage.start > 0:
        kept += 2 * _hidden_bytes(setup, setup.batched_tokens)
    doubt = 0.0
    if stage.start == 0 and takes_media(setup.shape, setup.launch):
        kept += _hidden_bytes(setup, setup.batched_tokens) + _PICTURE_BYTES
        # The processor's limits on a picture aren't in config.json.
        encoder = 0 if setup.launch.flags.get("--skip-mm-profiling") == "true" else encoder_bytes(setup)
        doubt = max(0, (2 if _any_resolution(setup) else 1.2) * encoder - peak) / 2
        doubt += encoder if setup.is_v0 else 0
        peak, least = max(peak, encoder), max(least, encoder)
    size = kept + peak + first_start_bytes(setup, stage)
    slack = size - kept - least
    # These were compared with logs. Other versions have another sampler, or may use FlashInfer's.
    compared = (setup.is_v0 or setup.version in releases.LIKE_MEASURED) and not setup.speculation
    return estimate(size, max(0.06 * size, 0 if compared else 0.3 * (size - slack)) + doubt, slack)


def workspace_bytes(setup: Setup) -> int:
    """The part of the peak that is never freed."""
    return _CUBLAS_WORKSPACE + (_expert_bytes(setup) if setup.version in releases.KEEPS_EXPERT_BUFFERS else 0)


def first_start_bytes(setup: Setup, stage: range) -> int:
    """What compiling adds to the peak. A later start finds its kernels compiled, and gives this to the pool."""
    if takes_media(setup.shape, setup.launch):
        return 0
    return max(0, _compilation_bytes(setup, stage) - _work_bytes(setup, stage))


def _work_bytes(setup: Setup, stage: range, least: bool = False) -> int:
    """Return the peak without compilation: the most or the least, where the installation picks the kernels."""
    batch = batch_bytes(setup) + (0 if least else _shuffled_bytes(setup))
    if stage.stop < setup.shape.layers or not setup.samples:
        return batch
    version, changes_logits = setup.version, setup.version in releases.EXTENSIBLE_POOL
    sampler, logits = sampler_bytes(setup), min(setup.sequences, setup.batched_tokens) * setup.shape.vocab_size
    second_runner = version in (releases.SOME_ON_SECOND_RUNNER if least else releases.MOST_ON_SECOND_RUNNER)
    if second_runner and not setup.speculation and (least or not changes_logits):
        # Once its profile changes the logits, only FlashInfer's sampler needs more than their copy.
        sampler = logits * (_COPIED_LOGITS_BYTES if changes_logits else _LOGITS_BYTES)
    elif least and not setup.is_v0 and version in releases.PREFERS_FLASHINFER_SAMPLER:
        # FlashInfer doesn't sort, and is used wherever it is installed, as in vLLM's image.
        sampler = logits * _SAMPLER_BYTES
    return max(batch, sampler)


def sampler_bytes(setup: Setup) -> int:
    """Every tensor-parallel rank holds the whole vocabulary's logits."""
    if not setup.samples:
        return 0
    rows, vocabulary = min(setup.sequences, setup.batched_tokens), setup.shape.vocab_size
    hidden = _hidden_bytes(setup, setup.batched_tokens + 2 * rows)
    if setup.version in releases.SORTS_LOGITS:
        per_logit, scratch = _SORTING_SAMPLER_BYTES, 0
    else:
        per_logit, scratch = _SAMPLER_BYTES, min(rows, _MULTIPROCESSORS) * vocabulary * 4
    # Float32 logits need no copy. Checking draft tokens needs two more rows of logits and of probabilities.
    per_logit += (-2 if setup.element_bytes == 4 else 0) + (12 if setup.speculation else 0)
    return rows * vocabulary * per_logit + scratch + hidden


def batch_bytes(setup: Setup) -> int:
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
    return (
        widest
        + 4 * _hidden_bytes(setup, tokens)
        + (_expert_bytes(setup) if setup.version not in releases.KEEPS_EXPERT_BUFFERS else 0)
    )


def _expert_bytes(setup: Setup) -> int:
    """Two buffers with a row for each token and each of its experts. From 0.13 they are kept for good."""
    experts, hidden = setup.shape.experts, setup.shape.hidden_size
    quantization = quantization_of(setup.shape, setup.launch)
    if experts is None or (quantization and quantization.method == "mxfp4"):
        return 0
    size = experts.size // setup.tensor
    return setup.batched_tokens * experts.per_token * (max(size, hidden) + max(2 * size, hidden)) * setup.element_bytes


def _shuffled_bytes(setup: Setup) -> int:
    """CUTLASS's kernel for NVFP4 experts makes three more copies of each token for each of its experts."""
    experts, quantization = setup.shape.experts, setup.shape.quantization
    nvfp4 = quantization and quantization.bits == 4.5 and quantization.activations
    return 3 * _hidden_bytes(setup, setup.batched_tokens * experts.per_token) if experts and nvfp4 else 0


def _compilation_bytes(setup: Setup, stage: range) -> int:
    """With an empty compile cache, kernels are timed on made-up inputs, one of them the size of the embeddings."""
    if setup.eager or stage.start > 0 or setup.version not in releases.TUNES_KERNELS:
        return 0
    rows = setup.shape.vocab_size // setup.tensor + 2 * setup.batched_tokens
    return max(0, _hidden_bytes(setup, rows) - _CUBLAS_WORKSPACE)


def encoder_bytes(setup: Setup) -> int:
    """Return the encoder's peak on the largest input that the flags allow."""
    encoder = setup.shape.encoder
    if encoder is None or not takes_media(setup.shape, setup.launch):
        return 0
    # The old engine encodes all of a prompt's pictures at once.
    limit = effective_mapping(setup.launch, "--limit-mm-per-prompt").get("image") if setup.is_v0 else None
    pictures = max(1, parse_int(str(limit)) or 1)
    pixels = parse_int(str(effective_mapping(setup.launch, "--mm-processor-kwargs").get("max_pixels")))
    tokens = min(encoder.max_tokens, pixels // PIXELS_IN_A_TOKEN) if pixels else encoder.max_tokens
    ranks = 1 if setup.launch.flags.get("--mm-encoder-tp-mode") == "data" else setup.tensor
    elements = encoder.elements_per_token - encoder.divided_per_token * (ranks - 1) // ranks
    return max(setup.batched_tokens, pictures * tokens) * elements * setup.element_bytes


def _any_resolution(setup: Setup) -> bool:
    return bool(setup.shape.encoder and setup.shape.encoder.max_tokens)


def _hidden_bytes(setup: Setup, rows: int) -> int:
    return rows * setup.shape.hidden_size * setup.element_bytes

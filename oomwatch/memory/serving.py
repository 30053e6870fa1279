"""What a running server must carry: its largest step, and the requests in its KV pool."""

from dataclasses import dataclass

from oomwatch.engine import releases
from oomwatch.engine.flags import effective_int
from oomwatch.engine.frames import Work
from oomwatch.memory.activations import batch_bytes, encoder_bytes, sampler_bytes
from oomwatch.memory.setup import Setup

# Bytes for each logit beyond the logit itself, from vllm/v1/sample and V0's sampler.py.
# Penalties: a float32 copy, two 64-bit counts, two masks and a product.
_PENALTY_BYTES = 26
# Prompt logprobs: a float32 copy and its log-softmax. V0 also keeps probabilities, and ranks with a 64-bit sum.
_LOGPROB_BYTES, _V0_LOGPROB_BYTES = 8, 25
# CHUNK_SIZE in vllm/v1/worker/gpu/sample/prompt_logprob.py.
LOGPROB_ROWS = 1024
# TOPK_MAX_ELEMENTS in that file. Ranking keeps values, 64-bit ids, a copy of those, and the sort's scratch.
_RANKED_AT_ONCE, _RANKING_BYTES = 2**26, 32
# A 32-bit id and a float32 for each logprob that is returned.
_RESULT_BYTES = 8
# Fitted to vLLM 0.35 on the simulated GPU: the pieces of logits that it reserves on one GPU and on two, what a batch
# reserves for each byte that it allocates, and what starting every sequence takes for each element of its state.
_LOGIT_COPIES, _GATHERED_LOGIT_COPIES, _RESERVED_SHARE, _STATE_COPY_BYTES = 2, 3.2, 1.15, 8.5


@dataclass(frozen=True, slots=True)
class Load:
    # Work that the memory profile doesn't cover, and by how much a real step exceeded its estimate.
    work: Work | None = None
    scale: float = 1
    # The pool must hold so many requests of so many tokens, or as many as may run at once.
    requests: int = 0
    tokens: int = 0
    # What a fix must go on admitting.
    least_context: int = 0
    least_sequences: int = 0
    # What this server's own steps took for each byte of that work's estimate.
    measured: float = 1


def step_bytes(setup: Setup, work: Work | None, tokens: int | None = None, sequences: int | None = None) -> int:
    """Return the peak of a step of this size; by default, of the largest step that the flags allow."""
    tokens = tokens or min(setup.batched_tokens, setup.sequences * setup.max_model_len)
    sequences = min(sequences or setup.sequences, tokens)
    forward = batch_bytes(setup) * tokens // setup.batched_tokens
    if work == "logprobs":
        return forward + logprob_bytes(setup, tokens)
    if work in ("decode", "sampler"):
        penalties = sequences * setup.shape.vocab_size * (setup.element_bytes + _PENALTY_BYTES)
        return max(penalties, sampler_bytes(setup) * sequences // setup.sequences)
    return encoder_bytes(setup) if work == "encoder" else forward


def sizing_step_bytes(setup: Setup) -> int:
    """Return what PyTorch reserves in the real steps that size an extensible pool: logprobs, a batch, and states."""
    rows = min(setup.batched_tokens, setup.max_model_len)
    copies = _LOGIT_COPIES if setup.tensor == 1 else _GATHERED_LOGIT_COPIES
    logits = copies * logprob_rows(setup, rows) * setup.shape.vocab_size * setup.element_bytes
    state = setup.shape.recurrence.state_elements // setup.tensor if setup.shape.recurrence else 0
    logprobs = max(logits, logprob_bytes(setup, rows)) * setup.samples
    return int(max(logprobs, _RESERVED_SHARE * batch_bytes(setup), setup.sequences * state * _STATE_COPY_BYTES))


def logprob_rows(setup: Setup, tokens: int) -> int:
    """Return for how many of a step's tokens the logits exist at once. V1's first runner takes a request at a time."""
    if setup.version in releases.SECOND_RUNNER:
        return min(tokens, LOGPROB_ROWS)
    return tokens if setup.is_v0 else min(tokens, setup.max_model_len)


def logprob_bytes(setup: Setup, tokens: int) -> int:
    """Return what prompt logprobs take in a step of so many tokens."""
    vocabulary, most = setup.shape.vocab_size, effective_int(setup.launch, "--max-logprobs") or 0
    returned = vocabulary if most < 0 else min(most, vocabulary)
    logits = logprob_rows(setup, tokens) * vocabulary
    if setup.version in releases.SECOND_RUNNER:
        # Its kernels need no copy of the logits, but ranking needs room for what it returns.
        ranked = min(logprob_rows(setup, tokens) * returned, _RANKED_AT_ONCE)
        return logits * setup.element_bytes + tokens * returned * _RESULT_BYTES + ranked * _RANKING_BYTES
    per_logit = setup.element_bytes + (_V0_LOGPROB_BYTES if setup.is_v0 else _LOGPROB_BYTES)
    return logits * per_logit + tokens * returned * _RESULT_BYTES

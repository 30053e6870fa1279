"""The worst loads that a server's limits admit. Nothing here reads a clock or a socket."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from oomwatch.engine.api import COSTLIEST_SAMPLING, Options
from oomwatch.records.units import counted
from oomwatch.rehearsal.limits import Limits

# The bounds on one load. docs/rehearse.md lists them.
LONGEST_PROMPT, MOST_TOKENS, MOST_SEQUENCES, MOST_IMAGES = 2**17, 2**21, 4096, 32
ANSWER_SECONDS, POOL_SECONDS = 300.0, 30.0
# vLLM makes a Python object of each logprob that it returns. Leaving out a million, or 8 MiB, is worth a note.
_MOST_LOGPROBS, _NOTED_LOGPROBS = 2**17, 2**20
SHORT_PROMPT = 8
# Enough for the first sequence of a batch to be still running when the last has arrived.
LONG_ANSWER = 512
# Short prompts take several steps to arrive, so only a later step is full.
_STEPS = 3
# The logprobs of several larger steps would take vLLM minutes to return.
_REPEATED_STEP_TOKENS = 16384
# Attention's time grows with the square of the length, so the pool is filled with requests no longer than this.
_POOL_REQUEST_TOKENS = 8192
# A batch is held until it has only generated for so many steps. Then it runs beside a prompt for at most so many.
_HELD_STEPS, _BESIDE_STEPS = 3, 128
# For requests that arrive late.
_SPARE_STEPS = 48


@dataclass(frozen=True, slots=True)
class Burst:
    """Prompts with the same options, sent at once."""

    # The tokens of each.
    prompts: tuple[int, ...]
    answer_tokens: int = 1
    options: Options = field(default_factory=dict)
    # If set, they go first, until all have generated together for so many steps. They keep running beside the other
    # bursts, and nobody waits for their answers.
    held_steps: int = 0
    # If set, it is one request of images: up to so many, and each of up to `image_tokens`.
    images: int = 0
    image_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Load:
    name: str
    description: str
    # Empty where it isn't sent.
    bursts: tuple[Burst, ...] = ()
    # Why it isn't sent, or which bound cut it.
    note: str | None = None
    # For the held prompts to be running, and again for the answers to the others.
    seconds: float = ANSWER_SECONDS
    # A full pool is its aim, and no failure.
    fills_pool: bool = False
    # It has failed if the pool runs out.
    pool_must_hold: bool = False


def worst_loads(
    limits: Limits, context: int | None = None, concurrency: int | None = None, skip: Collection[str] = ()
) -> list[Load]:
    """Return them from mild to harsh. `context` and `concurrency` are the most that clients will send."""
    narrowed = replace(limits, context=min(limits.context, context or limits.context))
    clients = min(concurrency or MOST_SEQUENCES, MOST_SEQUENCES)
    loads = [load for make in _KINDS.values() if (load := make(narrowed, clients))]
    if context and context > limits.context:
        loads[0] = noted(loads[0], f"The server admits only {limits.context:,} tokens of --context {context:,}.")
    return [
        Load(load.name, load.description, note="Left out with --skip.") if load.name in skip else load for load in loads
    ]


def noted(load: Load, note: str | None) -> Load:
    return replace(load, note=" ".join(filter(None, [load.note, note])) or None)


def prompts_text(count: int, tokens: int) -> str:
    return f"{counted(count, 'prompt')} of {counted(tokens, 'token')}"


def long_prompt(limits: Limits, clients: int) -> Load:
    tokens = _longest(limits)
    note = f"Cut from {limits.longest_prompt:,} tokens to save time." if tokens < limits.longest_prompt else None
    return Load("long-prompt", prompts_text(1, tokens), (Burst((tokens,)),), note)


def full_step(limits: Limits, clients: int) -> Load:
    tokens, count = _step_of_prompts(limits, clients)
    step = min(limits.step_tokens, tokens * min(count, limits.sequences))
    description = f"{prompts_text(count, tokens)}, for a step of {step:,}"
    return Load("full-step", description, in_one_step([Burst((tokens,) * count)]))


def full_batch(limits: Limits, clients: int) -> Load | None:
    """The last sequence is long and asks for logprobs: the sampler sizes the whole batch's tensors by the largest."""
    if not limits.generates:
        return None
    count = min(limits.sequences * limits.engines, clients)
    cut = count == MOST_SEQUENCES < limits.sequences * limits.engines
    note = f"Cut from {limits.sequences * limits.engines:,} sequences." if cut else None
    logprobs, fewer = _logprobs(limits, count)
    others = (count - 1) // limits.engines
    # The others need room in the pool to grow in, and they leave it only a part of each step.
    room = (limits.kv_tokens or MOST_TOKENS) - others * _BESIDE_STEPS
    share = min(limits.step_tokens - others, limits.chunk_tokens or limits.step_tokens)
    tokens = min(_longest(limits), max(room, SHORT_PROMPT), share * _BESIDE_STEPS)
    last = Burst((tokens,), 1, {**COSTLIEST_SAMPLING, "logprobs": logprobs})
    description = f"{counted(count, 'sequence')} with penalties, top-p and logprobs"
    bursts = (*decoding(limits, count - 1, COSTLIEST_SAMPLING), last)
    return noted(Load("full-batch", description, bursts, note), fewer)


def prompt_logprobs(limits: Limits, clients: int) -> Load | None:
    if not limits.generates:
        return None
    tokens, count = _step_of_prompts(limits, clients)
    if tokens >= limits.step_tokens - 1 and limits.step_tokens <= _REPEATED_STEP_TOKENS:
        # What a prompt keeps from its first step splits PyTorch's blocks, so that a later step can fail.
        tokens = min(_STEPS * limits.step_tokens, limits.longest_prompt)
        count = min(round(_STEPS * limits.step_tokens / tokens) * limits.engines, clients)
    logprobs, fewer = _logprobs(limits, tokens * count)
    bursts = in_one_step([Burst((tokens,) * count, 1, {"prompt_logprobs": logprobs})])
    return Load("prompt-logprobs", f"{prompts_text(count, tokens)} with prompt_logprobs={logprobs}", bursts, fewer)


def images(limits: Limits, clients: int) -> Load | None:
    if limits.images is None:
        return Load("images", "the largest images", note="The model's config wasn't read, so no image was sent.")
    if not limits.images:
        return None
    if not limits.generates:
        return Load("images", "the largest images", note="No image is sent to a pooling model.")
    step, most = min(limits.step_tokens, limits.longest_prompt), min(limits.images, MOST_IMAGES)
    burst = Burst((step,), images=most, image_tokens=limits.longest_prompt)
    return Load("images", "the largest images that a step takes", (burst,))


def full_pool(limits: Limits, clients: int) -> Load | None:
    if not limits.generates:
        return None
    if not limits.kv_tokens:
        return Load("full-pool", "a full KV pool", note="vLLM didn't tell the pool's size.")
    pool, most = limits.kv_tokens * limits.engines, min(limits.sequences * limits.engines, clients)
    # With 16 requests or more, the room that is left when the next one doesn't fit is small.
    usual = min(_POOL_REQUEST_TOKENS, limits.kv_tokens // 16)
    tokens = min(max(usual, math.ceil(pool / max(most - 1, 1))), _longest(limits))
    wanted = min(most, pool // tokens + limits.engines)
    count = min(wanted, MOST_TOKENS // tokens)
    burst = filling(limits, count, tokens)
    description = f"{prompts_text(count, burst.prompts[0])} at once, for a pool of {pool:,}"
    note = f"Cut from {wanted:,} prompts to save time." if count < wanted else None
    return Load("full-pool", description, (burst,), note, POOL_SECONDS, fills_pool=True)


def in_one_step(bursts: list[Burst]) -> tuple[Burst, ...]:
    """An idle engine starts on the first prompt alone. So a plain one goes ahead, while the others gather."""
    lengths = [tokens for burst in bursts for tokens in burst.prompts]
    return (Burst((max(lengths),)), *bursts) if len(lengths) > 1 else tuple(bursts)


def decoding(limits: Limits, count: int, options: Options) -> list[Burst]:
    """Return short prompts that go on generating, or nothing for a count of 0."""
    tokens = min(SHORT_PROMPT, limits.longest_prompt)
    answer = min(LONG_ANSWER, limits.context - tokens)
    return [Burst((tokens,) * count, answer, options, _HELD_STEPS)] if count > 0 else []


def filling(limits: Limits, count: int, tokens: int, growth: int = 0) -> Burst:
    """Return requests of about so many tokens that are all in the pool together, and could go on for `growth` more."""
    # The first must still be generating when the last has been read. Each that generates takes a token of a step.
    each = count / limits.engines
    steps = math.ceil(each * tokens / max(limits.step_tokens - each / 2, limits.step_tokens / 4)) + _SPARE_STEPS
    prompt = max(1, min(tokens, limits.context - min(steps, limits.context // 2)))
    return Burst((prompt,) * count, min(steps + growth, limits.context - prompt), held_steps=_HELD_STEPS)


def _longest(limits: Limits) -> int:
    return min(limits.longest_prompt, max(LONGEST_PROMPT, limits.step_tokens), MOST_TOKENS)


def _step_of_prompts(limits: Limits, clients: int) -> tuple[int, int]:
    """Return the length and the count of prompts that fill a step on every engine."""
    tokens = min(_longest(limits), limits.step_tokens, limits.chunk_tokens or limits.step_tokens)
    # Without chunked prefill, the longest prompt is one token short of a step.
    together = min(math.ceil(limits.step_tokens / (tokens + 1)), limits.sequences)
    count = together if together == 1 else _STEPS * together
    return tokens, min(count * limits.engines, clients, MOST_TOKENS // tokens)


def _logprobs(limits: Limits, rows: int) -> tuple[int, str | None]:
    """Return how many to ask for with each of so many tokens, and the note where more would take notable memory."""
    count = min(limits.logprobs, max(1, _MOST_LOGPROBS // rows))
    note = f"It asks for {count:,} of the {limits.logprobs:,} logprobs allowed. More would take more memory."
    return count, note if (limits.logprobs - count) * rows > _NOTED_LOGPROBS else None


_KINDS: dict[str, Callable[[Limits, int], Load | None]] = {
    make.__name__.replace("_", "-"): make
    for make in (long_prompt, full_step, full_batch, prompt_logprobs, images, full_pool)
}
NAMES = tuple(_KINDS)

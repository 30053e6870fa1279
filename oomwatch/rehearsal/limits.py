"""What a running server admits."""

from dataclasses import dataclass, replace

from oomwatch.engine import api
from oomwatch.engine.flags import effective_int, effective_mapping, parse_int
from oomwatch.engine.weights import takes_media
from oomwatch.memory.setup import Setup
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.shape import ModelShape

# For a model whose config wasn't read: a vocabulary that any tokenizer has, and the largest in use (Gemma 3's).
_SMALL_VOCABULARY, _LARGE_VOCABULARY = 8000, 262_208
_NO_SHAPE = ModelShape(0, 0, 0, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Limits:
    model: str
    # Tokens of one request, with its answer.
    context: int
    # These three are of one engine.
    step_tokens: int
    sequences: int
    kv_tokens: int | None = None
    # The most of one prompt that a step takes, where a flag sets that.
    chunk_tokens: int | None = None
    # Data parallelism runs several, and spreads the requests over them.
    engines: int = 1
    # For one token.
    logprobs: int = 20
    vocabulary: int = _SMALL_VOCABULARY
    # In one request. None where it is unknown whether the model takes any.
    images: int | None = 0
    route: str = api.COMPLETIONS

    @property
    def generates(self) -> bool:
        return self.route not in api.POOLING

    @property
    def longest_prompt(self) -> int:
        """A prompt must leave room for one token of the answer."""
        return max(1, self.context - self.generates)


def limits_of(
    launch: Launch, kv_tokens: int | None, shape: ModelShape | None, gpu: GpuState | None, model: str, context: int
) -> Limits:
    """`model` and `context` are as the server lists them."""
    # An `auto` length is settled by now.
    flags = {flag: value for flag, value in launch.flags.items() if flag != "--max-model-len"}
    resolved = launch.resolved | {"--max-model-len": str(context)}
    launch = replace(launch, flags=flags, resolved=resolved, flags_complete=True)
    setup = Setup(launch, shape or _NO_SHAPE, gpu)
    logprobs = effective_int(launch, "--max-logprobs") or 0
    every_token = shape.vocab_size if shape else _LARGE_VOCABULARY
    return Limits(
        model=model,
        context=context,
        step_tokens=setup.batched_tokens,
        sequences=min(setup.sequences, setup.batched_tokens),
        kv_tokens=kv_tokens,
        chunk_tokens=effective_int(launch, "--long-prefill-token-threshold") or None,
        engines=effective_int(launch, "--data-parallel-size") or 1,
        logprobs=every_token if logprobs < 0 else min(logprobs, every_token),
        vocabulary=shape.vocab_size if shape else _SMALL_VOCABULARY,
        images=_images(setup) if shape else None,
    )


def _images(setup: Setup) -> int:
    if not takes_media(setup.shape, setup.launch):
        return 0
    given = effective_mapping(setup.launch, "--limit-mm-per-prompt").get("image")
    count = parse_int(str(given.get("count") if isinstance(given, dict) else given))
    # Without the flag, the old engine takes one. The new one takes as many as fit.
    return count if count is not None else 1 if setup.is_v0 else setup.max_model_len

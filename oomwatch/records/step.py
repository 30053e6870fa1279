"""The engine's steps, and the requests in them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from oomwatch.records.vocabulary import Phase

# What a step's peak grew with: prompt tokens in the model, their logprobs, a request's media, or the sequences.
StepWork = Literal["prefill", "logprobs", "encoder", "decode"]
MOST_REQUESTS = 8
LONGEST_ID = 200
# The fields of a request that vLLM's sampler reads. `prompt_logprobs` is not among them.
SAMPLER_OPTIONS = ("logprobs", "frequency_penalty", "presence_penalty", "repetition_penalty", "top_p", "top_k", "min_p")


@dataclass(frozen=True, slots=True)
class Request:
    """One request of a step. An option is None where it is unknown, or at a default that costs no memory."""

    # It holds the client's own text.
    id: str
    prompt_tokens: int | None = None
    scheduled_tokens: int | None = None
    # Whether the scheduled tokens are its prompt's.
    prefill: bool | None = None
    # Images, clips or videos that the step encodes for it.
    media_items: int | None = None
    prompt_logprobs: int | None = None
    logprobs: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty)


@dataclass(frozen=True, slots=True)
class StepReading:
    """One step on one GPU, as the probe measured it."""

    # When it began, and how long it took.
    time: float
    seconds: float
    # The part of it that had the peak.
    work: StepWork
    prefill_requests: int = 0
    prefill_tokens: int = 0
    decode_requests: int = 0
    decode_tokens: int = 0
    # The peaks above `resident_bytes`: of the forward pass, and of sampling with its logprobs.
    forward_bytes: int = 0
    sampler_bytes: int = 0
    # What PyTorch keeps allocated between steps.
    resident_bytes: int = 0
    # Those that cost most memory first.
    requests: list[Request] = field(default_factory=list)

    @property
    def working_bytes(self) -> int:
        return max(self.forward_bytes, self.sampler_bytes)

    @property
    def phase(self) -> Phase:
        return "decode" if self.work == "decode" else "prefill"


@dataclass(frozen=True, slots=True)
class Step:
    """A second's largest step of one phase, in the timeline."""

    time: float
    gpu: int | None
    phase: Phase
    prefill_tokens: int
    decode_tokens: int
    # Its peak above what stays allocated between steps.
    working_bytes: int
    requests: list[Request] = field(default_factory=list)
    uuid: str | None = None
    rank: int | None = None
    seconds: float | None = None
    work: StepWork | None = None


@dataclass(frozen=True, slots=True)
class AllocatorState:
    """PyTorch's allocator on one GPU, at a failed allocation."""

    live_bytes: int
    # Reserved and unused, outside the pools of CUDA graphs.
    cached_bytes: int
    largest_free_block_bytes: int
    # Reserved and unused, inside those pools. With the live and the cached bytes, it is all that is reserved.
    graph_pool_bytes: int


AnyStep = TypeVar("AnyStep", Step, StepReading)


def largest_of_each_phase(steps: Iterable[AnyStep]) -> list[AnyStep]:
    return list({step.phase: step for step in sorted(steps, key=lambda step: step.working_bytes)}.values())

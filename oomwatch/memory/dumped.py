"""The requests of vLLM's dump, in the order of what they cost in the work that failed."""

from dataclasses import replace

from oomwatch.engine.frames import Work
from oomwatch.records.failure import FailedStep
from oomwatch.records.step import Request


def ordered_for(step: FailedStep, work: Work | None) -> FailedStep:
    """The dump has a request's options only in its first step. Unknown options may be costly; harmless ones can't."""

    def cost(request: Request) -> tuple[bool, bool]:
        unknown = request.prompt_tokens is None
        if work == "sampler":
            return request.has_penalties, unknown or bool(request.top_p or request.top_k)
        return request.prompt_logprobs is not None, unknown and bool(request.prefill)

    if work not in ("sampler", "logprobs"):
        return step
    return replace(step, requests=sorted(step.requests, key=cost, reverse=True))

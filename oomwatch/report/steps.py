"""The engine's steps and their requests as plain text. An id stays apart, so that a format can set it as code."""

import re
from dataclasses import dataclass, replace

from oomwatch.records.incident import Incident
from oomwatch.records.step import (
    LONGEST_ID,
    MOST_REQUESTS,
    SAMPLER_OPTIONS,
    AllocatorState,
    Request,
    Step,
    StepWork,
    largest_of_each_phase,
)
from oomwatch.records.units import counted, listing
from oomwatch.report.safe import printable
from oomwatch.report.wording import size

_OPTIONS = ("prompt_logprobs", *SAMPLER_OPTIONS)
_WORK: dict[StepWork, str] = {"logprobs": " for prompt logprobs", "encoder": " for the media encoder"}
_PLAIN_ID = re.compile(r"[\w.:/=+-]+", re.ASCII)


@dataclass(frozen=True, slots=True)
class Named:
    """Text with a request's id in it."""

    before: str
    id: str = ""
    after: str = ""

    def __str__(self) -> str:
        return f"{self.before}{self.id}{self.after}"

    def terminal_text(self) -> str:
        """The id as one word. This text lands in vLLM's log, where an id with spaces could pass for vLLM's line."""
        return self.before + self.id.replace(" ", r"\x20") + self.after


def first_request(incident: Incident) -> Named | None:
    """The line for the first screen."""
    if not incident.requests:
        return None
    count = incident.step.prefill_requests + incident.step.decode_requests if incident.step else 0
    first, *others = incident.requests
    if first.scheduled_tokens is None:
        # The dump was cut before its list of the step's requests.
        lead = "One request in the step"
    elif others and _is_like(first, others[0]):
        lead = "No request stands out. One of the costliest"
    elif count < len(incident.requests):
        lead = "The step's costliest request"
    else:
        lead = "The only request in the step" if count == 1 else f"The costliest of the step's {count:,} requests"
    # Without the probe, it may be the step after the one that failed first.
    source = "" if incident.rank is not None else ", by vLLM's log"
    line = _named(f"{lead} was ", first)
    return Named(line.before, line.id, f"{line.after}{source}.")


def request_lines(incident: Incident) -> list[Named]:
    return [_named("", request) for request in incident.requests[:MOST_REQUESTS]]


def rank_text(incident: Incident) -> str | None:
    """The rank, where it tells one worker from another."""
    several = incident.rank or incident.engine or (incident.rank == 0 and len(incident.gpus) > 1)
    return _worker(incident) if several else None


def _worker(incident: Incident) -> str:
    return f"rank {incident.rank}" + (f" of engine {incident.engine}" if incident.engine else "")


def failed_step_rows(incident: Incident) -> list[tuple[str, str]]:
    rows = []
    if step := incident.step:
        halves = (
            ("Prefill", step.prefill_requests, step.prefill_tokens),
            ("Decode", step.decode_requests, step.decode_tokens),
        )
        # A dump that was cut may lack the tokens.
        rows += [
            (label, counted(requests, "request") + f", {counted(tokens, 'token')}" * bool(tokens))
            for label, requests, tokens in halves
            if requests
        ]
    if incident.rank is not None:
        rows.append(("Worker", _worker(incident)))
    if incident.allocator:
        rows.append(("PyTorch held", _allocator_text(incident.allocator)))
    return rows


def step_line(step: Step) -> Named:
    """'4.27 GiB on GPU 0 for prompt logprobs, with 3,000 prompt tokens. Its costliest request: ...'."""
    tokens = ((step.prefill_tokens, "prompt token"), (step.decode_tokens, "decode token"))
    computed = [counted(count, noun) for count, noun in tokens if count]
    text = size(step.working_bytes) + ("" if step.gpu is None else f" on GPU {step.gpu}")
    text += _WORK.get(step.work or "prefill", "") + (f", with {listing(computed)}" if computed else "")
    return _named(f"{text}. Its costliest request: ", step.requests[0]) if step.requests else Named(text)


def largest_by_phase(steps: list[Step]) -> list[Step]:
    """The largest step of each phase, prefill's first."""
    return sorted(largest_of_each_phase(steps), key=lambda step: step.phase != "prefill")


def _is_like(one: Request, other: Request) -> bool:
    """Whether they ask the same of a step."""
    return replace(one, id=other.id, prompt_tokens=other.prompt_tokens) == other


def _named(lead: str, request: Request) -> Named:
    details = []
    if request.prompt_tokens is not None:
        details.append(f"a prompt of {counted(request.prompt_tokens, 'token')}")
    if request.scheduled_tokens is not None:
        details.append(_scheduled_text(request, request.scheduled_tokens))
    if request.media_items:
        details.append(counted(request.media_items, "media item"))
    details += [f"{name}={value}" for name in _OPTIONS if (value := getattr(request, name)) is not None]
    return Named(lead, _shown_id(request.id), f" ({', '.join(details)})" if details else "")


def _scheduled_text(request: Request, tokens: int) -> str:
    if request.prefill is False:
        return f"decoding {counted(tokens, 'token')}"
    # After a preemption, the tokens generated so far are computed again with the prompt.
    if request.prefill and tokens <= (request.prompt_tokens or 0):
        return "all in this step" if tokens == request.prompt_tokens else f"{tokens:,} of them in this step"
    return f"{counted(tokens, 'token')} in this step"


def _shown_id(id: str) -> str:
    """The id on one line of bounded length. An unusual one is quoted, so that it can't pass for the report's words."""
    text = printable(re.sub(r'["\\]', r"\\\g<0>", id[: LONGEST_ID + 1]))
    if len(text) > LONGEST_ID:
        text = text[: LONGEST_ID - 3].rstrip("\\") + "..."
    return text if _PLAIN_ID.fullmatch(text) else f'"{text}"'


def _allocator_text(state: AllocatorState) -> str:
    cached = f"{size(state.cached_bytes)} cached (largest free block: {size(state.largest_free_block_bytes)})"
    return f"{size(state.live_bytes)} live, {cached}, and {size(state.graph_pool_bytes)} unused in CUDA graphs' pools"

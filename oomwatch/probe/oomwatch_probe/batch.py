"""What the scheduler put into a step: counts, ids and options. No text or token id is read."""

from __future__ import annotations

import heapq
from typing import Any

from .link import Message

MOST_REQUESTS = 8
LONGEST_ID = 200
# The options that cost memory, with the values at which they cost none. No top-k was -1 before it was 0.
_FREE_AT = {
    "prompt_logprobs": (None,),
    "logprobs": (None,),
    "frequency_penalty": (None, 0),
    "presence_penalty": (None, 0),
    "repetition_penalty": (None, 1),
    "top_p": (None, 1),
    "top_k": (None, 0, -1),
    "min_p": (None, 0),
}
# The sampler's costly stages, the costliest first, each with the options that switch it on.
_SAMPLER_STAGES = (
    ("frequency_penalty", "presence_penalty", "repetition_penalty"),
    ("top_p", "top_k"),
    ("logprobs",),
    ("min_p",),
)


class Batch:
    """It never changes, so another thread may describe it later."""

    def __init__(self, output: Any, known: dict[str, Message]) -> None:
        self._tokens: dict[str, int] = output.num_scheduled_tokens
        self._known = known
        self.media: dict[str, list[int]] = output.scheduled_encoder_inputs
        self.prompts = _computing_prompts(output)
        self.sequences = len(self._tokens)
        self.prefill_tokens = sum(map(self._tokens.__getitem__, self.prompts))
        self.decode_tokens: int = output.total_num_scheduled_tokens - self.prefill_tokens

    def is_repeated_by(self, output: Any) -> bool:
        return bool(self._tokens == output.num_scheduled_tokens) and not output.scheduled_new_reqs

    def has_prompt_logprobs(self) -> bool:
        return any("prompt_logprobs" in self._known.get(id, ()) for id in self.prompts)

    def describe(self, work: str) -> Message:
        """Return the counts, and the requests that cost most in this kind of work."""
        costliest = heapq.nlargest(MOST_REQUESTS, self._tokens, lambda id: self._cost(id, work))
        return {
            "prefill_requests": len(self.prompts),
            "prefill_tokens": self.prefill_tokens,
            "decode_requests": self.sequences - len(self.prompts),
            "decode_tokens": self.decode_tokens,
            "requests": [self._request(id) for id in costliest],
        }

    def _cost(self, id: str, work: str) -> tuple[Any, ...]:
        options, prompt, tokens = self._known.get(id, {}), id in self.prompts, self._tokens[id]
        if work == "decode":
            stages = [sum(map(options.__contains__, stage)) for stage in _SAMPLER_STAGES]
            # -1 asks for the whole vocabulary.
            return options.get("logprobs") == -1, stages, not prompt, tokens
        if work == "encoder":
            # A larger image takes more of the prompt.
            return id in self.media, prompt, options.get("prompt_tokens") or 0
        return work == "logprobs" and prompt and "prompt_logprobs" in options, prompt, tokens

    def _request(self, id: str) -> Message:
        return {
            # A client's JSON can hold half a character.
            "id": id[:LONGEST_ID].encode(errors="replace").decode(),
            "scheduled_tokens": self._tokens[id],
            "prefill": id in self.prompts,
            "media_items": len(self.media.get(id, ())) or None,
            **self._known.get(id, {}),
        }


def still_known(known: dict[str, Message], output: Any) -> dict[str, Message]:
    """Return the length and options of each unfinished request. They come only with its first step.

    An aborted request is among the finished ones too. A preempted one isn't, and will be back.
    """
    if not (output.finished_req_ids or output.scheduled_new_reqs):
        return known
    # Earlier batches keep the old one.
    known = known.copy()
    for id in output.finished_req_ids:
        known.pop(id, None)
    for request in output.scheduled_new_reqs:
        options = {name: getattr(request.sampling_params, name, None) for name in _FREE_AT}
        prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
        known[request.req_id] = {
            "prompt_tokens": None if prompt is None else len(prompt),
            **{name: _plain(value) for name, value in options.items() if value not in _FREE_AT[name]},
        }
    return known


def _plain(number: Any) -> float:
    """An offline job may pass NumPy's numbers, which JSON doesn't take."""
    return number if isinstance(number, int) else float(number)


def _computing_prompts(output: Any) -> set[str]:
    tokens = output.num_scheduled_tokens
    ids = {request.req_id for request in output.scheduled_new_reqs}
    if output.total_num_scheduled_tokens > len(tokens):
        drafts = output.scheduled_spec_decode_tokens
        ids.update([id for id, count in tokens.items() if count > 1 and count > 1 + len(drafts.get(id, ()))])
    # From 0.11.1 a prompt's chunk of one token can be told from a decode.
    cached = output.scheduled_cached_reqs
    if 0 in getattr(cached, "num_output_tokens", ()):
        ids.update([id for id, count in zip(cached.req_ids, cached.num_output_tokens) if count == 0])
    return ids

"""An incident as loads of the same shape. Nothing here reads a clock or a socket."""

import math
from collections import defaultdict
from dataclasses import replace

from oomwatch.advice.replay import can_replay
from oomwatch.engine.api import COSTLIEST_SAMPLING, Options
from oomwatch.engine.flags import effective_int
from oomwatch.records.errors import UserError
from oomwatch.records.failure import FailedStep
from oomwatch.records.incident import Incident
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.step import SAMPLER_OPTIONS, Request
from oomwatch.records.units import counted, listing
from oomwatch.records.vocabulary import Cause
from oomwatch.rehearsal import loads
from oomwatch.rehearsal.limits import Limits
from oomwatch.rehearsal.loads import MOST_IMAGES, MOST_SEQUENCES, MOST_TOKENS, Burst, Load, noted, prompts_text

NAME = "replay"
# Short prompts arrive over several steps. With an answer this long, they are still sampled together.
_ANSWER_TOKENS = 16
# Once the pool has run out, its requests go on growing until one is preempted, which opens an incident.
_GROWTH_TOKENS = 2048
# A replay proves nothing if it is cut, so its bounds are wider. Each logprob is a Python object in vLLM.
_MOST_DEMAND, _MOST_LOGPROBS = 8 * MOST_TOKENS, 2**23
_OWN_LOADS: dict[Cause, str] = {
    "prefill_activations": "full-step",
    "decode_batch": "full-batch",
    "logprobs": "prompt-logprobs",
    "multimodal_encoder": "images",
    "kv_exhaustion": "full-pool",
}
_NO_REPLAY: dict[Cause, str] = {
    "memory_leak": "a leak takes hours of traffic, and no single step shows it",
    "wake_up": "it came from leaving sleep mode, and not from a request",
    "trainer": "the allocation was a trainer's, and not vLLM's",
    "not_memory": "it was no memory failure",
}


def check_replayable(incident: Incident) -> None:
    """Raise a UserError with the reason, if it can't be replayed."""
    if incident.phase == "load":
        return
    if incident.launch.embedded:
        raise _impossible(incident, "it is from a program that embeds vLLM, and not from a server")
    if not can_replay(incident):
        raise _impossible(incident, _NO_REPLAY.get(incident.cause, "no request is known to have caused it"))
    if incident.cause == "kv_exhaustion" and min(incident.impact.running or 0, incident.ledger.kv_tokens or 0) <= 0:
        raise _impossible(incident, "it doesn't record the pool's size and how many requests were running")


def replay_loads(incident: Incident, limits: Limits) -> list[Load]:
    """Return nothing for a failure at start-up, which the start itself replays."""
    if incident.phase == "load":
        return []
    exact = _demand(incident, limits) if incident.cause == "kv_exhaustion" else _fatal_step(incident, limits)
    if exact and exact.bursts:
        return [exact]
    own, every = _OWN_LOADS.get(incident.cause), loads.worst_loads(limits)
    worst = [load for load in every if load.name == own or not (own or load.fills_pool)]
    sendable = any(load.bursts for load in worst)
    if sendable and not exact:
        note = "The incident doesn't record its requests, so this is the worst load of its kind."
        return [noted(load, note) for load in worst]
    if not exact:
        exact = replace(worst[0], name=NAME) if worst else _not_admitted("the incident's requests", "such requests")
    # Refusing one request is no cure: the server must survive the worst of those that it still admits.
    return [exact, *(worst if sendable else every)]


def replay_note(incident: Incident, found: list[Incident], results: list[LoadResult]) -> str:
    """Return whether the incident came back, given the rehearsal's incidents and loads."""
    failures = [each.cause for each in found if each.fatal]
    if not failures and any(each.survived is False and each.phase == "kv_growth" for each in results):
        failures = ["kv_exhaustion"]
    if any(each.name == NAME and each.survived is None for each in results):
        return f"{_named(incident)} was not replayed: this command doesn't take its requests."
    if incident.cause in failures:
        return f"{_named(incident)} was reproduced."
    # Only the probe can see that a step's memory was there, but in pieces.
    if any(each.phase == incident.phase and "fragmentation" in (each.cause, incident.cause) for each in found):
        return f"{_named(incident)} was reproduced. This time the cause is {found[-1].cause}."
    if failures:
        return f"{_named(incident)} was not reproduced, but the server failed with {failures[-1]}."
    neighbour = " A replay doesn't start the other process." if incident.cause == "other_process" else ""
    return f"{_named(incident)} was not reproduced.{neighbour}"


def _named(incident: Incident) -> str:
    return f"Incident {incident.id[:80]} ({incident.cause})"


def _impossible(incident: Incident, reason: str) -> UserError:
    return UserError(f"{_named(incident)} can't be replayed: {reason}")


def _demand(incident: Incident, limits: Limits) -> Load:
    """The running requests' share of the pool gives their length. Those that waited are taken to be as long."""
    running, pool = incident.impact.running or 1, incident.ledger.kv_tokens or 1
    count = running + max(incident.impact.waiting or 0, 1)
    # Whatever the usage was at the last look, together they didn't fit.
    tokens = math.ceil(pool * max(min(incident.impact.kv_usage or 1, 1) / running, 1 / count))
    tokens = min(tokens, max(0, effective_int(incident.launch, "--max-model-len") or 0) or tokens)
    description = f"{counted(count, 'request')} of {tokens:,} tokens at once"
    if tokens > limits.context or not limits.generates:
        return _not_admitted(description, f"requests of {tokens:,} tokens that generate")
    # Those beyond a full batch, or beyond the first that don't fit, would only wait.
    count = min(count, limits.sequences, (limits.kv_tokens or pool) // tokens + 2) * limits.engines
    if count > MOST_SEQUENCES or count * tokens > _MOST_DEMAND:
        raise _impossible(incident, f"it takes over {MOST_SEQUENCES:,} requests or {_MOST_DEMAND:,} tokens")
    burst = loads.filling(limits, count, tokens, _GROWTH_TOKENS)
    # Near the end of the context the prompts are shorter, and their answers make up for it.
    burst = replace(burst, held_steps=max(burst.held_steps, tokens - burst.prompts[0]))
    return Load(NAME, description, (burst,), fills_pool=True, pool_must_hold=True)


def _fatal_step(incident: Incident, limits: Limits) -> Load | None:
    """Return None where too little of it is known."""
    step, requests = incident.step or FailedStep(), incident.requests
    prompts = _prompts(step, [each for each in requests if each.prefill is not False], incident.cause, limits)
    decoders = min(max(step.decode_requests, 0), MOST_SEQUENCES)
    # With asynchronous scheduling, vLLM dumps the step after the fatal one. That may have no prompt left.
    if not prompts and (step.prefill_requests or not decoders or incident.phase == "prefill"):
        return None
    description = _description(prompts, decoders)
    if refusal := _refusal(prompts, limits):
        return _not_admitted(description, refusal)
    if sum(map(_tokens, prompts)) > MOST_TOKENS or _logprobs(prompts, requests, decoders, limits) > _MOST_LOGPROBS:
        raise _impossible(incident, f"it takes over {MOST_TOKENS:,} tokens or {_MOST_LOGPROBS:,} logprobs")
    # The sampler works on the whole batch for any one request's option, so the decoders take them all.
    options, note = {name: value for each in requests for name, value in _options(each, SAMPLER_OPTIONS).items()}, None
    if incident.cause == "decode_batch" and not options:
        options, note = dict(COSTLIEST_SAMPLING), "The incident doesn't record the sampling, so it is the costliest."
    room = limits.sequences * limits.engines - bool(prompts)
    held = loads.decoding(limits, min(decoders * limits.engines, room), options) if limits.generates else []
    return Load(NAME, description, (*held, *_bursts(prompts, limits)), note)


def _prompts(step: FailedStep, listed: list[Request], cause: Cause, limits: Limits) -> list[Request]:
    """Return the step's prompts, each with a length. Those that aren't listed share the tokens that are left."""
    known = []
    for each in listed:
        # A prompt that began in an earlier step may have no length in the record.
        seen = each.scheduled_tokens and each.scheduled_tokens + (step.longest_context_tokens or 0)
        if (tokens := each.prompt_tokens or min(seen or 0, limits.longest_prompt)) > 0:
            known.append(replace(each, prompt_tokens=tokens))
    others = min(step.prefill_requests - len(known), MOST_SEQUENCES)
    left = step.prefill_tokens - sum(each.scheduled_tokens or _tokens(each) for each in known)
    if others > 0 and left > 0:
        lengths = [math.ceil(left / others)] * others
        lengths[0] = lengths[0] if known else max(lengths[0], step.longest_prompt_tokens or 0)
        known += [Request("", tokens) for tokens in lengths]
    # vLLM's dump has a request's options only in its first step.
    if (step.prompt_logprobs or cause == "logprobs") and all(each.prompt_logprobs is None for each in known):
        known = [replace(each, prompt_logprobs=0) for each in known]
    if known and (step.multimodal or cause == "multimodal_encoder") and not any(each.media_items for each in known):
        known[0] = replace(known[0], media_items=1)
    return known


def _logprobs(prompts: list[Request], requests: list[Request], decoders: int, limits: Limits) -> int:
    """Return about how many logprobs vLLM would have to return."""
    sampled = max((_count(each.logprobs, limits) for each in requests), default=0)
    of_prompts = sum(_tokens(each) * _count(each.prompt_logprobs, limits) for each in prompts)
    return of_prompts + sampled * (decoders + len(prompts)) * _ANSWER_TOKENS


def _count(logprobs: int | None, limits: Limits) -> int:
    """-1 asks for every token's."""
    return limits.vocabulary if logprobs and logprobs < 0 else logprobs or 0


def _refusal(prompts: list[Request], limits: Limits) -> str | None:
    """Return what the server doesn't admit of them."""
    for each in prompts:
        counts = [count for count in (each.prompt_logprobs, each.logprobs) if count is not None]
        if _tokens(each) > limits.longest_prompt:
            return f"prompts of more than {limits.longest_prompt:,} tokens"
        if counts and not limits.generates:
            return "logprobs"
        if any(_count(count, limits) > limits.logprobs for count in counts):
            return f"more than {counted(limits.logprobs, 'logprob')}"
        if limits.images is not None and (each.media_items or 0) > limits.images:
            return f"more than {counted(limits.images, 'image')} in a request" if limits.images else "images"
    return None


def _bursts(prompts: list[Request], limits: Limits) -> list[Burst]:
    lengths: dict[tuple[tuple[str, float], ...], list[int]] = defaultdict(list)
    with_images = []
    for each in prompts:
        options = _options(each, ("prompt_logprobs", *SAMPLER_OPTIONS))
        if count := min(max(each.media_items or 0, 0), MOST_IMAGES):
            with_images.append(Burst((limits.longest_prompt,), 1, options, 0, count, _tokens(each) // count))
        else:
            lengths[tuple(options.items())].append(_tokens(each))
    answer = max(1, min(_ANSWER_TOKENS, limits.context - max(map(_tokens, prompts), default=0)))
    texts = [Burst(tuple(each) * limits.engines, answer, dict(options)) for options, each in lengths.items()]
    return [*loads.in_one_step(texts), *with_images]


def _description(prompts: list[Request], decoders: int) -> str:
    parts = [f"{counted(decoders, 'sequence')} generating"] if decoders else []
    if prompts:
        lengths = [_tokens(each) for each in prompts]
        text = prompts_text(len(lengths), max(lengths))
        extras = {
            "prompt_logprobs": any(each.prompt_logprobs is not None for each in prompts),
            "images": any(each.media_items for each in prompts),
        }
        named = [name for name, present in extras.items() if present]
        text = text if len(set(lengths)) == 1 else text.replace(" of ", " of up to ")
        parts.insert(0, f"{text} with {listing(named)}" if named else text)
    return ", beside ".join(parts)


def _not_admitted(description: str, what: str) -> Load:
    return Load(NAME, description, note=f"This command doesn't admit {what}, so vLLM would refuse the request.")


def _options(request: Request, names: tuple[str, ...]) -> Options:
    return {name: getattr(request, name) for name in names if getattr(request, name) is not None}


def _tokens(request: Request) -> int:
    return request.prompt_tokens or 0

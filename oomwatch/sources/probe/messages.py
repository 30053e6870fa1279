"""The probe's messages as observations. Whoever can reach the socket can send anything, so all is checked."""

import json
import math
import time
from dataclasses import astuple, dataclass, replace
from typing import Any, get_args

from oomwatch.engine.redaction import safe_id
from oomwatch.probe.oomwatch_probe.meter import LONGEST_MESSAGE
from oomwatch.records.codec import from_json
from oomwatch.records.observation import Observation, shifted
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps
from oomwatch.records.step import LONGEST_ID, MOST_REQUESTS, Request, StepReading, StepWork

# The largest true message has 32 ids of 200 characters, each of which JSON may spell in 12 bytes.
LONGEST_BYTES = 128 * 1024
# Sums of such numbers still fit the store's 64 bits. A client may send a larger `top_k`.
LARGEST_NUMBER = 2**50
# No step takes longer, and no message waits longer. A greater age means that the worker has another clock.
LONGEST_SECONDS = 3600
LONGEST_UUID = 64


@dataclass(frozen=True, slots=True)
class Loading:
    """The worker hasn't warmed up yet."""


@dataclass(frozen=True, slots=True)
class TurnedOff:
    reason: str


_KINDS: dict[str, Any] = {
    "start": ProbeStart,
    "steps": ProbeSteps,
    "oom": ProbeOom,
    "loading": Loading,
    "off": TurnedOff,
}


def read_message(data: bytes, now: float) -> Observation | Loading | TurnedOff:
    """Return the message with its times on the clock of `now`. Raises ValueError if it is not one of the probe's."""
    try:
        fields = json.loads(data, parse_int=_integer, parse_float=_fraction, parse_constant=_fraction)
        message: ProbeStart | ProbeSteps | ProbeOom | Loading | TurnedOff = from_json(_KINDS[fields["kind"]], fields)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError("not a message") from error
    if isinstance(message, Loading):
        return message
    if isinstance(message, TurnedOff):
        return TurnedOff("".join(filter(str.isprintable, message.reason[:LONGEST_ID])))
    worker = message.worker
    _check(worker.pid, worker.rank, worker.engine, worker.device, most=2**22)
    _check(len((worker.uuid or "").encode()), most=LONGEST_UUID)
    _check(message.time)
    if isinstance(message, ProbeStart):
        _check(*(abs(figure or 0) for figure in astuple(message.memory)))
    elif isinstance(message, ProbeSteps):
        _check(message.count, message.dropped, message.prefill_tokens, message.decode_tokens)
        _check(message.resident_bytes, message.reserved_bytes)
        _check(message.time - message.start, message.prefill_seconds, message.decode_seconds, most=LONGEST_SECONDS)
        _check(len(message.largest), most=len(get_args(StepWork)))
        message = replace(message, largest=[_step(step, message.time) for step in message.largest])
    else:
        _check(message.requested_bytes or 0, message.free_bytes or 0)
        _check(*(astuple(message.allocator) if message.allocator else ()))
        text = _text(message.message, LONGEST_MESSAGE)
        message = replace(message, step=_step(message.step, message.time), message=text)
    age = time.monotonic() - message.time
    return shifted(message, now - message.time - (age if 0 <= age <= LONGEST_SECONDS else 0))


def _step(step: StepReading, sent: float) -> StepReading:
    _check(step.prefill_requests, step.prefill_tokens, step.decode_requests, step.decode_tokens)
    _check(step.forward_bytes, step.sampler_bytes, step.resident_bytes)
    _check(sent - step.time, step.seconds, most=LONGEST_SECONDS)
    requests = [_request(request) for request in step.requests[:MOST_REQUESTS]]
    return replace(step, requests=requests)


def _request(request: Request) -> Request:
    _check(request.prompt_tokens or 0, request.scheduled_tokens or 0, request.media_items or 0)
    id_ = safe_id(_text(request.id, LONGEST_ID))
    # Copying every request would take a third of a message's time.
    return request if id_ == request.id else replace(request, id=id_)


def _check(*numbers: float, most: float = LARGEST_NUMBER) -> None:
    if not all(0 <= number <= most for number in numbers):
        raise ValueError("a figure is out of range")


def _text(text: str, longest: int) -> str:
    return text[:longest].encode(errors="replace").decode()


def _integer(text: str) -> int:
    return max(-LARGEST_NUMBER, min(int(text[:30]), LARGEST_NUMBER))


def _fraction(text: str) -> float | None:
    number = float(text)
    return max(-LARGEST_NUMBER, min(number, LARGEST_NUMBER)) if math.isfinite(number) else None

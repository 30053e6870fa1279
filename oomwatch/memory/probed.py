"""What the probe's steps say of this server: its bytes for a token or a sequence, and the step that failed."""

from dataclasses import replace

from oomwatch.engine import releases
from oomwatch.engine.frames import Work
from oomwatch.memory.serving import step_bytes
from oomwatch.memory.setup import Setup
from oomwatch.records.failure import FailedStep
from oomwatch.records.incident import Change
from oomwatch.records.probe import ProbeFindings, ProbeOom
from oomwatch.records.step import MOST_REQUESTS, StepReading, StepWork
from oomwatch.records.units import MIB

# A smaller peak is mostly buffers of a fixed size, or comes from a CUDA graph, whose replay allocates nothing.
_TELLING_BYTES = 64 * MIB
_STEP_WORK: dict[Work | None, StepWork] = {
    "logprobs": "logprobs",
    "encoder": "encoder",
    "decode": "decode",
    "sampler": "decode",
}


def measured_ratio(setup: Setup, findings: ProbeFindings | None, work: Work | None) -> float | None:
    """Return what this server's steps took for each byte of their estimate. None where no step tells."""
    reading = findings.largest.get(_STEP_WORK.get(work, "prefill")) if findings else None
    if reading is None or reading.working_bytes < _TELLING_BYTES:
        return None
    estimated = estimate_of(setup, reading, reading.work)
    # In a step of a few tokens such a peak is a buffer of a fixed size too, as when Triton tunes a kernel.
    if estimated < min(_TELLING_BYTES, step_bytes(setup, reading.work) / 2):
        return None
    ratio = reading.working_bytes / max(MIB, estimated)
    # These estimates are for the largest picture and the costliest sampling. A milder step doesn't lower them.
    has_penalties = any(request.has_penalties for request in reading.requests)
    mild = reading.work == "encoder" or (reading.work == "decode" and not has_penalties)
    return None if mild and ratio < 1 else ratio


def estimate_of(setup: Setup, reading: StepReading, work: Work | None) -> int:
    """Return the estimated peak of that work, in a step of the reading's size."""
    tokens = reading.prefill_tokens + reading.decode_tokens
    asking = [request for request in reading.requests if request.prefill and request.prompt_logprobs is not None]
    if work == "logprobs" and asking:
        counts = [request.prompt_logprobs or 0 for request in asking]
        setup = setup.changed([Change("--max-logprobs", to=-1 if -1 in counts else max(counts), direction="set")])
        lengths = [request.scheduled_tokens or 0 for request in asking]
        together = reading.prefill_tokens if len(asking) == MOST_REQUESTS else sum(lengths)
        tokens = together if setup.version in releases.SECOND_RUNNER else max(lengths)
    return step_bytes(setup, work, tokens, reading.prefill_requests + reading.decode_requests)


def failed_step(reading: StepReading, dumped: FailedStep | None) -> FailedStep:
    """Return the probe's account of the step. With async scheduling, vLLM's dump may show the one after it."""
    step = FailedStep(
        prefill_requests=reading.prefill_requests,
        prefill_tokens=reading.prefill_tokens,
        decode_requests=reading.decode_requests,
        decode_tokens=reading.decode_tokens,
        longest_prompt_tokens=max((request.prompt_tokens or 0 for request in reading.requests), default=0) or None,
        prompt_logprobs=any(request.prefill and request.prompt_logprobs is not None for request in reading.requests),
        multimodal=any(request.media_items for request in reading.requests),
        requests=reading.requests,
    )
    return replace(step, longest_context_tokens=dumped.longest_context_tokens) if dumped else step


def failed_work(reading: StepReading) -> Work:
    """Return the probe's word for what failed, as a traceback's frames would give it."""
    if reading.work in ("logprobs", "encoder"):
        return reading.work
    return "sampler" if reading.work == "decode" and reading.sampler_bytes else "forward"


def held_bytes(oom: ProbeOom) -> int:
    """Return the working memory that the step held when it failed."""
    return max(0, oom.allocator.live_bytes - oom.step.resident_bytes) if oom.allocator else oom.step.working_bytes


def larger_survivor(findings: ProbeFindings) -> StepReading | None:
    """Return an earlier step that did as much of the failed step's work, and got all the memory that it lacked."""
    oom = findings.oom
    earlier = findings.largest.get(oom.step.work) if oom else None
    if oom is None or earlier is None or oom.requested_bytes is None:
        return None
    needed = oom.step.resident_bytes + held_bytes(oom) + oom.requested_bytes
    size = "decode_requests" if earlier.work == "decode" else "prefill_tokens"
    as_large = getattr(earlier, size) >= getattr(oom.step, size)
    return earlier if as_large and earlier.resident_bytes + earlier.working_bytes >= needed else None

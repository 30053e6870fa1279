"""Whose doing a GPU rise was, and in which phase."""

from collections.abc import Sequence
from typing import Literal

from oomwatch.records.machine import GpuState
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import Confidence, Phase
from oomwatch.tracking.work import Interval, together

Owner = Literal["vllm", "neighbour", "unknown"]

# Memory is taken as a step begins, and metrics tell of the step when it ends.
SHORT_STEP_SECONDS = 0.25
LONGEST_STEP_SECONDS = 10
# Use that no listed process holds; more than this could be a process that the list leaves out.
UNLISTED_BYTES = 256 * MIB


def serving_phase(start: float, top_time: float, intervals: Sequence[Interval]) -> tuple[Phase, Confidence] | None:
    """Charge a rise to prefill or decode, never to the pool. None where no work is known to have been running."""
    # Waking up takes back the weights and the pool. The sleep gauge changes only when that is done.
    if next((interval.work.asleep for interval in intervals if interval.end > start), False):
        return "idle", "high"
    around: list[Interval] = []
    for interval in intervals:
        if interval.end <= start:
            continue
        if interval.start > top_time + (LONGEST_STEP_SECONDS if not around else SHORT_STEP_SECONDS):
            break
        if interval.work.moved and interval.work.activity in ("prefill", "decode"):
            around.append(interval)
    if not around:
        return None

    total = together([interval.work for interval in around])
    if total.activity == "decode":
        return "decode", "high"
    larger_prompt = any(interval.larger_prompt for interval in around)
    larger_batch = any(interval.larger_batch for interval in around)
    if total.generated_tokens <= total.new_requests:
        return "prefill", "high" if around[0].start <= top_time + 2 else "medium"
    if larger_prompt and not larger_batch:
        return "prefill", "medium"
    mostly_decode_steps = sum(interval.work.steps for interval in around) > 2 * max(1, total.new_requests)
    if larger_batch and not larger_prompt and mostly_decode_steps and not around[-1].work.prompt_unfinished:
        return "decode", "medium"
    return ("prefill" if total.prompt_unfinished or total.prompt_tokens >= total.generated_tokens else "decode"), "low"


def owner_of(rise_bytes: float, before: GpuState | None, after: GpuState | None) -> Owner:
    """From the process lists on either side of the rise."""
    if before is None or after is None or before.other_bytes is None or after.other_bytes is None:
        return "unknown"
    if after.other_bytes - before.other_bytes >= rise_bytes / 2:
        return "neighbour"
    if (after.vllm_bytes or 0) - (before.vllm_bytes or 0) >= rise_bytes / 2:
        return "vllm"
    # A spike that no list caught is vLLM's only if nobody else is there.
    alone = not before.other_bytes and not after.other_bytes and (after.unattributed_bytes or 0) < UNLISTED_BYTES
    return "vllm" if alone and (before.vllm_bytes or after.vllm_bytes) else "unknown"

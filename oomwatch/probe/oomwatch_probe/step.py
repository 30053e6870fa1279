"""One step's peaks, and the work that they belong to."""

from __future__ import annotations

from typing import Any

from .batch import MOST_REQUESTS, Batch
from .link import Message

# The parts of a step. Where two have the same peak, the earlier one here made it.
FORWARD, SAMPLER, LOGPROBS, ENCODER = range(4)


class Step:
    def __init__(self, batch: Batch, began: float, resident_bytes: int, first_event: Any) -> None:
        self.batch, self.began, self.resident_bytes = batch, began, resident_bytes
        self.events = [first_event]
        # So many steps in a row had this batch, and took this long together.
        self.count, self.seconds = 1, 0.0
        self.reserved_bytes = 0
        # The part that is running, and each part's peak above `resident_bytes`.
        self.part = FORWARD
        self.peaks = [0, 0, 0, 0]
        # An earlier step that stands for this one's parts, which are then measured as one.
        self.like: Step | None = None

    def top_part(self) -> int:
        return self.peaks.index(max(self.peaks))

    def work_of(self, part: int) -> str:
        batch = self.batch
        if part == FORWARD:
            # It grows with all the tokens, so it is the work of those that are most.
            return "prefill" if batch.prefill_tokens >= batch.decode_tokens else "decode"
        if part == SAMPLER:
            # Sampling for a few prompts is not the memory of a large batch.
            return "decode" if batch.decode_tokens or batch.sequences > MOST_REQUESTS else "prefill"
        return "logprobs" if part == LOGPROBS else "encoder"

    def describe(self, work: str) -> Message:
        peaks = self.peaks
        return {
            "time": self.began,
            "seconds": self.seconds / self.count,
            "work": work,
            "forward_bytes": max(peaks[FORWARD], peaks[ENCODER]),
            "sampler_bytes": max(peaks[SAMPLER], peaks[LOGPROBS]),
            "resident_bytes": self.resident_bytes,
            **self.batch.describe(work),
        }


class Fold:
    """The steps between two messages, in a size that doesn't depend on their number."""

    def __init__(self, first: Step) -> None:
        self.count = 0
        self._end = first.began
        self._start, self._resident_bytes, self._reserved_bytes = first.began, first.resident_bytes, 0
        self._prefill_seconds = self._decode_seconds = 0.0
        self._prefill_tokens = self._decode_tokens = 0
        self._largest: dict[str, Step] = {}

    def add(self, step: Step) -> None:
        self.count += step.count
        self._end = max(self._end, step.began + step.seconds)
        self._prefill_tokens += step.batch.prefill_tokens
        self._decode_tokens += step.batch.decode_tokens * step.count
        if step.batch.prompts:
            self._prefill_seconds += step.seconds
        else:
            self._decode_seconds += step.seconds
        self._resident_bytes = min(self._resident_bytes, step.resident_bytes)
        self._reserved_bytes = max(self._reserved_bytes, step.reserved_bytes)
        work = step.work_of(step.top_part())
        if work not in self._largest or max(step.peaks) > max(self._largest[work].peaks):
            self._largest[work] = step

    def describe(self) -> Message:
        return {
            "start": self._start,
            "time": self._end,
            "count": self.count,
            "prefill_tokens": self._prefill_tokens,
            "decode_tokens": self._decode_tokens,
            "prefill_seconds": self._prefill_seconds,
            "decode_seconds": self._decode_seconds,
            "resident_bytes": self._resident_bytes,
            "reserved_bytes": self._reserved_bytes,
            "largest": [step.describe(work) for work, step in self._largest.items()],
        }

"""Measuring a worker's steps as they run."""

from __future__ import annotations

import contextlib
import math
import re
import threading
from collections import deque
from time import monotonic
from typing import Any

from .batch import Batch, still_known
from .gpu import Gpu
from .link import Message
from .step import FORWARD, Fold, Step

# Asking the GPU for several steps' times at once costs less.
TIMING_SECONDS = 0.25
# Longer than a busy worker waits between two steps.
PAUSE_SECONDS = 0.1
# A step's time is read when a later one begins, if only an empty one. If none does for longer than such a step can
# take, it is sent with the time that the host spent in it.
LONGEST_PREFILL_SECONDS, LONGEST_DECODE_SECONDS = 10, 1
# Steps that were queued behind an OOM still run, while its traceback holds the failed step's tensors.
# Their figures would mislead.
AFTERMATH_SECONDS = 5
LONGEST_MESSAGE = 2000
# From these words to the end of their line. Other errors are never sent, as they can quote a request.
_OUT_OF_MEMORY = re.compile(r"(?i)(?:(?:CUDA|HIP).{0,40}out.of.memory|\w+_STATUS_ALLOC_FAILED).*")


class Meter:
    """Only `take_fold` is for other threads."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._known: dict[str, Message] = {}
        self.step: Step | None = None
        self._failed_allocation: Message | None = None
        # Of the last step.
        self._allocated_bytes, self._returned, self._had_prompts = 0, -math.inf, False
        # A reading is most of the probe's cost. So a step that only decodes gets one for each part only if it has more
        # tokens than the others since the last timing. Such a step's work is `decode` whichever part had the peak.
        self._largest_decode: Step | None = None
        # While the worker is busy, such a step is left open, and the steps that repeat its batch join it.
        self._open: Step | None = None
        self._busy = False
        self._timing_due = 0.0
        self._resume_at = 0.0
        # A collection can drop the worker, and so call `take_fold`, in a thread that holds this.
        self._lock = threading.RLock()
        # The host runs ahead of the GPU. These steps have returned, but the GPU may still be at them.
        self._untimed: deque[Step] = deque()
        self._last_end = 0.0
        self._fold: Fold | None = None
        self._graph_pool_bytes = 0

    def note_graph_pools(self) -> None:
        """No step can use what is free in them, so it doesn't count as reserved."""
        self._graph_pool_bytes = (self._gpu.allocator_state() or {}).get("graph_pool_bytes", 0)

    def begin(self, scheduler_output: Any) -> None:
        if self.step:
            self.end()
        now, tokens = monotonic(), scheduler_output.total_num_scheduled_tokens
        self._known = still_known(self._known, scheduler_output)
        self._busy, self._failed_allocation = now - self._returned <= PAUSE_SECONDS, None
        if step := self._open:
            if self._busy and now < self._timing_due and step.batch.is_repeated_by(scheduler_output):
                self.step, step.part, step.count = step, FORWARD, step.count + 1
                return
            self._open = None
            # After a pause, the peak may be another's, and the GPU's clock has run on.
            if self._busy:
                self._close(step)
        if now >= self._timing_due or not tokens:
            self._timing_due, self._largest_decode = now + TIMING_SECONDS, None
            self._time_finished_steps()
        if not tokens or now < self._resume_at:
            return
        batch, gpu = Batch(scheduler_output, self._known), self._gpu
        # The last step's closing reading serves, unless it held a prompt's results or other work may have run since.
        if not self._busy or (batch.prompts and self._had_prompts):
            self._allocated_bytes = gpu.take_reading()[0]
        else:
            gpu.reset_peaks()
        self.step = step = Step(batch, now, self._allocated_bytes, gpu.record_event())
        if not batch.prompts:
            if self._largest_decode and tokens <= self._largest_decode.batch.decode_tokens:
                step.like = self._largest_decode
            else:
                self._largest_decode = step

    def enter(self, part: int) -> None:
        if (step := self.step) and step.part != part:
            if not step.like:
                self._close_part(step)
            step.part = part

    def end(self) -> None:
        step, self.step = self.step, None
        if step is None:
            return
        is_new = step is not self._open
        if step.like and self._busy:
            self._open = step
        else:
            self._close(step)
        self._note_return(step)
        if is_new:
            self._untimed.append(step)

    def note_failed_allocation(self, device: int, requested: int, _allowed: int, free: int) -> None:
        """The step may catch the error and go on, so this is only kept for `fail`."""
        if self.step and device == self._gpu.index:
            self._failed_allocation = {"requested_bytes": requested, "free_bytes": free}
            self._failed_allocation["allocator"] = self._gpu.allocator_state()

    def fail(self, error: Exception) -> Message | None:
        """Give up the step. Return what to send, if it ran out of GPU memory."""
        step, self.step = self.step, None
        words = _OUT_OF_MEMORY.search(str(error)) if isinstance(error, RuntimeError) else None
        if not (step and words):
            return None
        if step is self._open:
            # The earlier steps with this batch did fit.
            self._open, step.count = None, step.count - 1
            step, part = Step(step.batch, self._returned, step.resident_bytes, None), step.part
            step.part = part
        self._resume_at = monotonic() + AFTERMATH_SECONDS
        self._close_part(step)
        self._note_return(step)
        # After some errors every call to CUDA fails.
        with contextlib.suppress(RuntimeError):
            self._time_finished_steps()
        allocation = ("Tried to allocate" in words[0] and self._failed_allocation) or {}
        return {"step": step.describe(step.work_of(step.part)), "message": words[0][:LONGEST_MESSAGE], **allocation}

    def take_fold(self, final: bool = False) -> Fold | None:
        """Return the steps since the last call. With `final`, none is held back for its time."""
        with self._lock:
            while self._untimed and (final or self._is_overdue(self._untimed[0])):
                self._fold_oldest()
            fold, self._fold = self._fold, None
        return fold

    def _is_overdue(self, step: Step) -> bool:
        longest = LONGEST_PREFILL_SECONDS if step.batch.prompts else LONGEST_DECODE_SECONDS
        return monotonic() - max(step.began, self._last_end) >= longest

    def _close(self, step: Step) -> None:
        step.events.append(self._gpu.record_event())
        if step.like:
            step.part = step.like.top_part()
        self._close_part(step)
        if step.like:
            peak = step.peaks[step.part]
            step.peaks = [min(peak, each) for each in step.like.peaks]
            step.peaks[step.part] = peak

    def _note_return(self, step: Step) -> None:
        self._returned, self._had_prompts = monotonic(), bool(step.batch.prompts)
        step.seconds = self._returned - step.began

    def _close_part(self, step: Step) -> None:
        self._allocated_bytes, peak, reserved = self._gpu.take_reading()
        step.peaks[step.part] = max(step.peaks[step.part], peak - step.resident_bytes)
        step.reserved_bytes = max(step.reserved_bytes, reserved - self._graph_pool_bytes)

    def _time_finished_steps(self) -> None:
        with self._lock:
            while self._untimed:
                step = self._untimed[0]
                if len(step.events) > 1:
                    if not step.events[1].query():
                        return
                    step.seconds = step.events[0].elapsed_time(step.events[1]) / 1000
                # It waited on the GPU for the step before it.
                step.began = max(step.began, min(self._last_end, monotonic() - step.seconds))
                self._last_end = step.began + step.seconds
                self._fold_oldest()

    def _fold_oldest(self) -> None:
        step = self._untimed.popleft()
        self._gpu.spare_events.extend(step.events)
        self._fold = self._fold or Fold(step)
        self._fold.add(step)

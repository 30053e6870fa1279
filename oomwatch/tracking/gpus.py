"""Following each GPU: its range in every second, its rises, and what each phase added."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

from oomwatch.records.batch import REVISION_SECONDS, Batch
from oomwatch.records.machine import GpuState
from oomwatch.records.observation import GpuSurvey, GpuUse, Xid
from oomwatch.records.probe import Worker
from oomwatch.records.snapshot import GpuStatus
from oomwatch.records.timeline import GpuSample, Peak, Trace
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import Confidence, Phase, Stage
from oomwatch.tracking.attribution import owner_of
from oomwatch.tracking.gpu_steps import REPORT_SECONDS, GpuSteps
from oomwatch.tracking.high_water import HighWater
from oomwatch.tracking.rises import Rise, RiseFinder
from oomwatch.tracking.window import WindowMaximum

LEAST_RISE_BYTES = 64 * MIB
# Without a survey for this long, the last reading is stale.
STALE_SECONDS = 2.5
TRACE_SECONDS = 10

PhaseOf = Callable[[Rise], tuple[Phase, Stage | None, Confidence]]


@dataclass(slots=True)
class _OpenPeak:
    """Judged again as scrapes and process lists come in."""

    rise: Rise
    before: GpuState | None
    after: GpuState | None = None
    peak: Peak | None = None


@dataclass(frozen=True, slots=True)
class GpuInRun:
    """A GPU at one moment, with what this run has done to it so far."""

    state: GpuState
    peak_used_bytes: int | None = None
    step_rise_bytes: dict[Phase, int] = field(default_factory=dict)


class Gpu:
    def __init__(self, state: GpuState, uuid: str) -> None:
        self.state, self.uuid = state, uuid
        self.used: int | None = None
        self.seen_at = -math.inf
        self.xid_errors = 0
        self.steps = GpuSteps()
        # Since vLLM started.
        self.peak_used: int | None = None
        # From the probe: the part of `peak_used` that is only cache, beyond what the worst step needs.
        self.reusable_bytes = 0
        self._high_water = HighWater()
        self._window = WindowMaximum()
        self._finder = RiseFinder(LEAST_RISE_BYTES, rest_seconds=0.5, longest_seconds=5)
        self._surveys: deque[tuple[float, GpuState]] = deque(maxlen=24)
        self._points: deque[tuple[float, int]] = deque(maxlen=50 * TRACE_SECONDS)
        self._open_peaks: list[_OpenPeak] = []
        # The top of the latest rise that can no longer be revised.
        self._closed_at = -math.inf
        self._traces: list[Trace] = []
        self._ranges: dict[int, tuple[int, int]] = {}

    def survey(self, time: float, state: GpuState) -> None:
        self.state = state
        self._surveys.append((time, state))
        if state.used_bytes is None:
            self._lose()
            return
        self.read(time, state.used_bytes)
        if self._high_water.mark is None:
            self._high_water = HighWater(state.used_bytes - (state.other_bytes or 0))

    def read(self, time: float, used: int) -> None:
        if time - self.seen_at > STALE_SECONDS:
            self._lose()
        # The previous value held until now, so it belongs to this second too.
        held = used if self.used is None else self.used
        if self.used is not None:
            # Two readings a little over a second apart can leave a whole second between them.
            self._ranges.update(dict.fromkeys(range(int(self.seen_at) + 1, int(time)), (held, held)))
        least, most = self._ranges.get(int(time), (held, held))
        self._ranges[int(time)] = (min(least, used), max(most, used))
        self._window.add(time, max(held, used))
        self.peak_used = max(self.peak_used or 0, used)
        if used != self.used:
            self._note(self._finder.add(time, used))
            self._points.append((time, used))
        self.used, self.seen_at = used, time

    def sample(self, second: int) -> GpuSample | None:
        """Call once for each second, in order."""
        span = self._ranges.pop(second, None)
        if span is None and self.used is not None and 0 <= second - self.seen_at < STALE_SECONDS:
            span = (self.used, self.used)
        self._ranges = {later: value for later, value in self._ranges.items() if later > second}
        if span is None:
            return None
        return GpuSample(self.state.gpu, self.uuid, *span, self.state.total_bytes, self.state.other_bytes)

    def collect(self, now: float, phase_of: PhaseOf, batch: Batch, final: bool) -> None:
        """`final`: no more steps will come."""
        self._note(self._finder.settle(now))
        for opened in self._open_peaks:
            opened.after = opened.after or next((s for time, s in self._surveys if time >= opened.rise.top_time), None)
            peak = self._judge(opened, phase_of)
            if peak != opened.peak:
                opened.peak = peak
                batch.peaks.append(peak)
        batch.peaks += self._step_peaks(math.inf if final else now)
        self.close_peaks(before=now - REVISION_SECONDS)
        batch.traces += self._traces
        self._traces = []

    def keep_trace(self, since: float) -> None:
        points = [point for point in self._points if point[0] >= since]
        self._points.clear()
        if points:
            self._traces.append(Trace(self.state.gpu, self.uuid, points))

    def before_release(self, time: float) -> GpuState:
        """Its state at `time`, or a little earlier if a dying process had already let go of its memory."""
        recent = [state for at, state in self._surveys if time - 5 <= at <= time] or [self.state]
        most = max(state.used_bytes or 0 for state in recent)
        return next(state for state in reversed(recent) if (state.used_bytes or 0) >= 0.9 * most)

    @property
    def step_rise_bytes(self) -> dict[Phase, int]:
        """What vLLM's steps have added to its high-water mark."""
        return reduce(_charged, self._open_peaks, self._high_water).added_by_steps

    def note_creep(self, since: float) -> None:
        """The rises since then were no steps' doing."""
        self._high_water = self._high_water.without_steps_since(since)

    def status(self, now: float) -> GpuStatus:
        added = reduce(_charged, self._open_peaks, self._high_water).added
        state, total = self.state, self.state.total_bytes
        if now - self.seen_at > STALE_SECONDS:
            note = state.note or "NVML has stopped answering"
            state = GpuState(state.gpu, state.uuid, state.name, total, note=note)
        fresh = state.used_bytes is not None and total is not None and self.peak_used is not None
        headroom = max(0, (total or 0) - (self.peak_used or 0) + self.reusable_bytes) if fresh else None
        working = self.steps.working_bytes(now)
        return GpuStatus(state, self._window.bytes_at(now), headroom, dict(added), self.xid_errors, working)

    def begin_run(self) -> None:
        self._open_peaks = []
        # What the last server may still hold is not this one's peak.
        self.peak_used, self.reusable_bytes, self._high_water = None, 0, HighWater(0)
        self.steps.begin_run()

    def close_peaks(self, before: float = math.inf) -> None:
        while self._open_peaks and self._open_peaks[0].rise.top_time < before:
            self._closed_at = self._open_peaks[0].rise.top_time
            self._high_water = _charged(self._high_water, self._open_peaks.pop(0))

    def _lose(self) -> None:
        self.used = None
        self._finder.forget()

    def _note(self, rise: Rise | None) -> None:
        if rise:
            before = next((state for time, state in reversed(self._surveys) if time < rise.start), None)
            self._open_peaks.append(_OpenPeak(rise, before))
            self.keep_trace(since=rise.start - 1)

    def _judge(self, opened: _OpenPeak, phase_of: PhaseOf) -> Peak:
        rise = opened.rise
        phase, stage, confidence = phase_of(rise)
        owner = owner_of(rise.size, opened.before, opened.after)
        working = None
        if owner != "neighbour" and phase != "load" and (step := self.steps.cause_of(rise)):
            step.needs_peak, working = False, step.working_bytes
            phase, confidence, owner = step.phase, "high", "vllm"
        elif owner == "unknown" and confidence == "high":
            confidence = "medium"
        return Peak(
            rise.top_time,
            "gpu",
            phase,
            confidence,
            gpu=self.state.gpu,
            uuid=self.uuid,
            used_bytes=int(rise.top),
            rise_bytes=int(rise.size),
            stage=stage,
            owner=owner,
            working_bytes=working,
        )

    def _step_peaks(self, now: float) -> list[Peak]:
        """Return a peak for each unusual step, once it is clear that no rise will stand for it."""
        peaks, rise = [], self._finder.rise
        for step in [step for step in self.steps.recent if step.needs_peak]:
            may_climb = now < step.end + 2 * REPORT_SECONDS
            if may_climb or (rise and step.overlaps(rise, REPORT_SECONDS)):
                continue
            step.needs_peak = False
            if step.start <= self._closed_at <= step.end:
                continue
            used = next((state.used_bytes for time, state in reversed(self._surveys) if time <= step.end), None)
            place = (self.state.gpu, self.state.uuid, used, None if used is None else 0)
            peaks.append(Peak(step.start, "gpu", step.phase, "high", *place, working_bytes=step.working_bytes))
        return peaks


def _charged(high_water: HighWater, opened: _OpenPeak) -> HighWater:
    if opened.peak is None:
        return high_water
    others = (opened.before.other_bytes or 0) if opened.before else 0
    return high_water.after(opened.peak, others, sudden=opened.rise.top - opened.rise.foot >= LEAST_RISE_BYTES)


class Gpus:
    """The GPUs that are, or may be, vLLM's."""

    def __init__(self) -> None:
        self._by_uuid: dict[str, Gpu] = {}
        # Those that only the probe knows to be vLLM's.
        self._unwatched: dict[str, Gpu] = {}
        # Every GPU of the latest survey, whoever uses it.
        self.machine: list[GpuState] = []

    def all(self) -> list[Gpu]:
        return [*self._by_uuid.values(), *self._unwatched.values()]

    def of_worker(self, worker: Worker, alone: bool) -> Gpu:
        """`alone`: it is vLLM's only worker. Its GPU may be a MIG slice, whose UUID is not that of the card."""
        key = worker.uuid or f"engine {worker.engine}, device {worker.device}"
        if gpu := self._by_uuid.get(key):
            return gpu
        listed = next((state for state in self.machine if state.uuid == key), None)
        if alone and listed is None and len(self._by_uuid) == 1:
            self._unwatched.pop(key, None)
            return next(iter(self._by_uuid.values()))
        if key not in self._unwatched:
            # Each data-parallel engine may call its GPU 0, and no two GPUs may share a number.
            taken = {state.gpu for state in (*self.machine, *(gpu.state for gpu in self._unwatched.values()))}
            index = listed.gpu if listed else next(n for n in itertools.count(worker.device) if n not in taken)
            state = GpuState(index, worker.uuid, note="Only the probe sees this GPU")
            self._unwatched[key] = Gpu(state, key)
        return self._unwatched[key]

    def begin_run(self) -> None:
        self._unwatched = {}
        for gpu in self.all():
            gpu.begin_run()

    def observe(self, observation: GpuUse | GpuSurvey | Xid) -> None:
        if isinstance(observation, GpuSurvey):
            self.machine = observation.gpus
            watched = {state.uuid: state for state in observation.gpus if state.watched and state.uuid}
            self._by_uuid = {uuid: self._by_uuid.get(uuid) or Gpu(state, uuid) for uuid, state in watched.items()}
            indexes = {state.gpu for state in watched.values()}
            self._unwatched = {
                key: gpu for key, gpu in self._unwatched.items() if key not in watched and gpu.state.gpu not in indexes
            }
            for uuid, state in watched.items():
                self._by_uuid[uuid].survey(observation.time, state)
        elif gpu := self._by_uuid.get(observation.uuid):
            if isinstance(observation, GpuUse):
                gpu.read(observation.time, observation.used_bytes)
            else:
                gpu.xid_errors += 1

    def tightest_first(self, time: float, latest: bool = False) -> list[GpuInRun]:
        """Each GPU that was readable at `time`."""
        readable = [gpu for gpu in self.all() if time - gpu.seen_at <= 2 * STALE_SECONDS]
        readable.sort(key=lambda gpu: (gpu.state.total_bytes or math.inf) - (gpu.peak_used or 0) + gpu.reusable_bytes)
        return [
            GpuInRun(gpu.state if latest else gpu.before_release(time), gpu.peak_used, gpu.step_rise_bytes)
            for gpu in readable
        ]

"""One GPU's recent steps, as the probe reported them."""

from collections import defaultdict, deque
from dataclasses import dataclass

from oomwatch.records.step import StepReading, largest_of_each_phase
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.rises import Rise
from oomwatch.tracking.unusual_steps import UnusualSteps
from oomwatch.tracking.window import WindowMaximum

# NVML is read 50 times a second, on a thread that may be kept waiting.
READING_LAG_SECONDS = 0.25
# A reported step stands for those like it in the same report.
REPORT_SECONDS = 1
# Two phases twice a second, for longer than a rise lasts and stays open to revision.
MOST_RECENT = 96


@dataclass(slots=True, eq=False)
class SeenStep:
    start: float
    # The latest time at which NVML may first show what it took.
    end: float
    phase: Phase
    working_bytes: int
    # It is unusual, and has no peak yet.
    needs_peak: bool

    def climbs_to(self, later: "SeenStep") -> bool:
        """A burst that is still growing gets its peak at its top."""
        return later.start <= self.end + REPORT_SECONDS and later.working_bytes > self.working_bytes

    def overlaps(self, rise: Rise, slack: float = 0) -> bool:
        return self.start - slack <= rise.top_time and rise.start <= self.end + slack


class GpuSteps:
    def __init__(self) -> None:
        self.recent: deque[SeenStep] = deque(maxlen=MOST_RECENT)
        self._unusual: defaultdict[Phase, UnusualSteps] = defaultdict(UnusualSteps)
        self._windows: defaultdict[Phase, WindowMaximum] = defaultdict(WindowMaximum)

    def add(self, readings: list[StepReading]) -> None:
        """Take the steps of one report."""
        for reading in largest_of_each_phase(readings):
            phase = reading.phase
            end, unusual = reading.time + reading.seconds, self._unusual[phase].add(reading)
            self._windows[phase].add(end, reading.working_bytes)
            step = SeenStep(reading.time, end + READING_LAG_SECONDS, phase, reading.working_bytes, unusual)
            last = next((last for last in reversed(self.recent) if last.phase == phase), None)
            if last and last.needs_peak and last.climbs_to(step):
                last.needs_peak, step.needs_peak = False, True
            self.recent.append(step)

    def begin_run(self) -> None:
        self._unusual.clear()

    def working_bytes(self, now: float) -> dict[Phase, int]:
        return {phase: size for phase, window in self._windows.items() if (size := window.bytes_at(now)) is not None}

    def cause_of(self, rise: Rise) -> SeenStep | None:
        """A small step beside a large rise is only a bystander. But PyTorch may reserve more than a step needs."""
        near = [step for step in self.recent if step.overlaps(rise, REPORT_SECONDS)]
        large = [step for step in near if step.working_bytes >= rise.size / 2]
        return max(large, key=lambda step: (step.overlaps(rise), step.working_bytes), default=None)

"""Telling the steps that are worth a peak from those of steady work."""

from collections import deque

from oomwatch.records.step import StepReading
from oomwatch.records.units import MIB

# A step stands out from another if it needs this many times as much, and this much more.
TIMES, MORE_BYTES = 1.25, 64 * MIB
# Large steps that follow one another this closely are one burst.
BURST_SECONDS = 2
# A burst that was matched this often, this lately, is part of the usual work.
USUAL_COUNT, USUAL_SECONDS = 5, 600
MOST_BURSTS = 128


class UnusualSteps:
    """Takes the largest step of each report, for one GPU and one phase."""

    def __init__(self) -> None:
        self._record = 0
        # As (time, working bytes): the latest steps by their ends, and the bursts by their starts.
        self._recent: deque[tuple[float, int]] = deque(maxlen=8)
        self._bursts: deque[tuple[float, int]] = deque(maxlen=MOST_BURSTS)

    def add(self, step: StepReading) -> bool:
        """Return whether the step is unusual."""
        size, unusual = step.working_bytes, False
        if _stands_out(size, max(_since(self._recent, step.time - BURST_SECONDS), default=0)):
            bursts = sorted(_since(self._bursts, step.time - USUAL_SECONDS), reverse=True)
            unusual = len(bursts) < USUAL_COUNT or _stands_out(size, bursts[USUAL_COUNT - 1])
            self._bursts.append((step.time, size))
        self._recent.append((step.time + step.seconds, size))
        if unusual or size >= self._record + MORE_BYTES:
            self._record, unusual = max(self._record, size), True
        return unusual


def _since(sizes: deque[tuple[float, int]], time: float) -> list[int]:
    return [size for at, size in sizes if at >= time]


def _stands_out(size: int, other: int) -> bool:
    return size >= max(TIMES * other, other + MORE_BYTES)

"""The work in each second, from the probe's reports."""

import math
from dataclasses import dataclass

from oomwatch.records.probe import ProbeSteps, Worker
from oomwatch.tracking.phases import MEMORY_SECONDS


@dataclass(slots=True)
class ProbedWork:
    prefill_seconds: float = 0
    decode_seconds: float = 0
    prefill_tokens: float = 0
    decode_tokens: float = 0

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decode_seconds

    @property
    def prefill_share(self) -> float | None:
        tokens = self.prefill_tokens + self.decode_tokens
        return self.prefill_tokens / tokens if tokens else None

    def add(self, other: "ProbedWork | ProbeSteps", share: float = 1) -> None:
        self.prefill_seconds += other.prefill_seconds * share
        self.decode_seconds += other.decode_seconds * share
        self.prefill_tokens += other.prefill_tokens * share
        self.decode_tokens += other.decode_tokens * share


def mean_of_engines(by_worker: dict[Worker, ProbedWork], engines: int) -> ProbedWork:
    """An engine's workers take the same steps, so its busiest stands for them all."""
    busiest = {worker.engine: work for worker, work in sorted(by_worker.items(), key=lambda item: item[1].seconds)}
    mean = ProbedWork()
    for work in busiest.values():
        mean.add(work, 1 / max(engines, len(busiest)))
    return mean


class ProbedSeconds:
    def __init__(self) -> None:
        self._seconds: dict[int, dict[Worker, ProbedWork]] = {}
        # Each recent second is asked for again and again, in case it has changed.
        self._means: dict[int, ProbedWork] = {}
        self._changed: set[int] = set()

    def add(self, report: ProbeSteps) -> None:
        """Spread a report's work evenly over its time."""
        end = report.time
        # A report of no length still needs a second to go to.
        start = min(report.start, end - 0.001)
        for second in range(math.floor(max(start, end - MEMORY_SECONDS)), math.ceil(end)):
            work = self._seconds.setdefault(second, {}).setdefault(report.worker, ProbedWork())
            work.add(report, (min(end, second + 1) - max(start, second)) / (end - start))
            # Steps overlap where a pipeline has several in flight.
            if (seconds := work.seconds) > 1:
                work.prefill_seconds /= seconds
                work.decode_seconds /= seconds
            self._means.pop(second, None)
            self._changed.add(second)
        while len(self._seconds) > MEMORY_SECONDS:
            oldest = min(self._seconds)
            del self._seconds[oldest]
            self._means.pop(oldest, None)
            self._changed.discard(oldest)

    def at(self, second: int, engines: int) -> ProbedWork:
        if second in self._seconds and second not in self._means:
            self._means[second] = mean_of_engines(self._seconds[second], engines)
        return self._means.get(second) or ProbedWork()

    def take_changed(self) -> list[int]:
        changed, self._changed = self._changed, set()
        return sorted(changed)

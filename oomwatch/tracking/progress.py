"""When each engine last took a step, and whether it has work, by the scrapes of one server run."""

from dataclasses import dataclass

from oomwatch.engine.steps import LONGEST_STEP_SECONDS
from oomwatch.records.observation import ApiCalls, EngineMetrics, Scrape

# The API server counts an aborted request a moment before or after the engine's last step.
ABORT_SECONDS = 5
# A stream that vLLM refuses also ends with status 200, but at once. A client that gives up has waited.
LEAST_WAIT_SECONDS = 0.9
# Some releases count a block that no request holds.
EMPTY_POOL = 0.01


def engine_number(label: str, otherwise: int) -> int:
    return int(label) if label.isdecimal() and len(label) < 5 else otherwise


@dataclass(slots=True)
class EngineProgress:
    metrics: EngineMetrics
    moved_at: float
    # Whether its last step that was seen generated tokens.
    generated: bool | None = None

    @property
    def has_work(self) -> bool:
        return not self.metrics.asleep and bool(self.metrics.running or self.metrics.waiting)

    @property
    def may_await_transfer(self) -> bool:
        """Whether its requests may all wait for a KV transfer, which holds blocks on both sides."""
        metrics = self.metrics
        return (metrics.deferred or 0) >= (metrics.waiting or 0) or (metrics.kv_usage or 0) > EMPTY_POOL


class Progress:
    def __init__(self) -> None:
        self.engines: dict[int, EngineProgress] = {}
        self.paused = False
        # Whether the gauges are known to count no request that was aborted.
        self.gauges_are_current = False
        # The requests that have ended since the last step: how many, and when the first and the last did.
        self.abandoned, self.abandoned_from, self.abandoned_at = 0, 0.0, 0.0
        self._calls = ApiCalls()

    @property
    def moved_at(self) -> float | None:
        return max((engine.moved_at for engine in self.engines.values()), default=None)

    def add_scrape(self, scrape: Scrape, time: float) -> None:
        is_first, moved = not self.engines, False
        finished = sum(metrics.finished_requests or 0 for metrics in scrape.engines) if is_first else 0.0
        for index, metrics in enumerate(scrape.engines):
            number = engine_number(metrics.engine, index)
            engine = self.engines.setdefault(number, EngineProgress(metrics, time))
            before, engine.metrics = engine.metrics, metrics
            if metrics != before:
                moved, engine.moved_at = True, time
                engine.generated = metrics.generation_tokens != before.generation_tokens
                finished += (metrics.finished_requests or 0) - (before.finished_requests or 0)
        calls, earlier = scrape.calls, self._calls
        self._calls = calls
        if (calls.pauses, calls.resumes) != (earlier.pauses, earlier.resumes):
            self.paused = calls.pauses - earlier.pauses > calls.resumes - earlier.resumes
        elif moved:
            self.paused = False
        ended = calls.inference - earlier.inference
        if moved or is_first:
            self.abandoned, self.gauges_are_current = 0, ended <= finished
        elif ended > 0 and time - (self.moved_at or 0) <= ABORT_SECONDS:
            self.gauges_are_current = False
        elif ended > 0 and calls.inference_seconds - earlier.inference_seconds >= ended * LEAST_WAIT_SECONDS:
            if not self.abandoned or time - self.abandoned_at > LONGEST_STEP_SECONDS:
                self.abandoned, self.abandoned_from = 0, time
            self.abandoned, self.abandoned_at = self.abandoned + int(ended), time

    def restart(self, time: float, engine: int | None = None) -> None:
        """Count from now for that engine, or for each: another source has seen a step, or it is paused."""
        self.abandoned = 0
        for number, each in self.engines.items():
            each.moved_at = time if engine in (None, number) else each.moved_at

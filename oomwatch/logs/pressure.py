"""Episodes of a full KV pool, from stats lines and V0's warnings."""

from collections.abc import Callable

from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.logs.line import Line
from oomwatch.logs.run_builder import RunBuilder
from oomwatch.records.failure import Failure
from oomwatch.records.machine import Workload
from oomwatch.records.run import StatsLine

FULL, STILL_FULL = 0.9, 0.7
# Stamps are whole seconds, so lines ten seconds apart can read as nine.
_OPENS_AFTER_SECONDS = 9
_CLOSES_AFTER_SECONDS = 60
_QUOTED_LINES = 3

# Taking a line apart costs more than reading its figures, and few lines are quoted.
LazyLine = Callable[[], Line]


class Pressure:
    def __init__(self, run_builder: RunBuilder) -> None:
        self._run_builder = run_builder
        self._episode: Failure | None = None
        self._pressed_at: float | None = None
        self._latest: LazyLine | None = None
        # By engine: the first line of a spell that is not yet long enough.
        self._spells: dict[str, tuple[StatsLine, LazyLine]] = {}
        self._preemptions_before = 0

    @property
    def active(self) -> bool:
        return self._episode is not None or bool(self._spells)

    def on_stats(self, engine: str, stats: StatsLine, line: LazyLine) -> None:
        workload = stats.workload
        usage = (workload.kv_usage or 0) if workload.waiting else 0
        self._close_if_over(stats.clock)
        if workload.preemptions or (usage >= FULL and self._episode):
            self._press(workload, stats.clock, line)
        elif usage >= FULL:
            first, first_line = self._spells.setdefault(engine, (stats, line))
            lasted = elapsed(first.clock, stats.clock)
            if first is not stats and (lasted is None or abs(lasted) >= _OPENS_AFTER_SECONDS):
                self._press(first.workload, first.clock, first_line)
                self._press(workload, stats.clock, line)
        elif usage < STILL_FULL and workload.kv_usage is not None:
            self._spells.pop(engine, None)

    def on_preemption(self, line: Line, so_far: int) -> None:
        self._close_if_over(line.clock)
        self._press(Workload(preemptions=max(1, so_far - self._preemptions_before)), line.clock, lambda: line)
        self._preemptions_before = so_far

    def on_oversized_prompt(self, line: Line) -> None:
        """One failure for the run: the pool stays the same size, however many prompts it turns away."""
        if not any(each.kind == "context_too_long" for each in self._run_builder.run.failures):
            failure = self._run_builder.new_failure(line, "context_too_long", line.text, fatal=False)
            failure.serving, failure.end, failure.evidence = True, failure.time, [line.evidence()]

    def finish(self) -> None:
        """A log that ends on a full pool with requests waiting shows an episode, however few its lines."""
        if self._spells and not self._run_builder.run.failures:
            first, line = next(iter(self._spells.values()))
            self._press(first.workload, first.clock, line)
        self._close()

    def _press(self, workload: Workload, clock: float | None, line: LazyLine) -> None:
        if self._episode is None:
            first = line()
            self._episode = self._run_builder.new_failure(first, "kv_pressure", first.text, fatal=False)
            self._episode.serving, self._episode.workload = True, Workload()
            self._spells.clear()
        episode, worst = self._episode, self._episode.workload or Workload()
        if len(episode.evidence) < _QUOTED_LINES:
            episode.evidence.append(line().evidence())
        self._pressed_at, self._latest = clock, line
        if workload.running is not None:
            worst.running = max(worst.running or 0, workload.running)
            worst.waiting = max(worst.waiting or 0, workload.waiting or 0)
        if workload.running and (workload.kv_usage or 0) >= FULL:
            episode.figures.fewest_running = min(workload.running, episode.figures.fewest_running or workload.running)
        if workload.kv_usage is not None:
            worst.kv_usage = max(worst.kv_usage or 0, workload.kv_usage)
        if workload.preemptions:
            worst.preemptions = (worst.preemptions or 0) + workload.preemptions
        self._run_builder.touch()

    def _close_if_over(self, clock: float | None) -> None:
        if self._episode and (elapsed(self._pressed_at, clock) or 0) > _CLOSES_AFTER_SECONDS:
            self._close()

    def _close(self) -> None:
        if self._episode and self._latest:
            self._episode.end = self._latest().time
            self._run_builder.touch()
        self._episode = self._latest = None

"""Episodes of KV exhaustion, from readings of the pool: stats lines, preemption warnings or scrapes."""

from collections.abc import Callable
from dataclasses import dataclass

from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.logs.line import Line
from oomwatch.records.failure import Failure
from oomwatch.records.machine import Workload
from oomwatch.records.run import StatsLine

# A hair under 90%: vLLM computes 1 - free / total, which can land just below it.
POOL_FULL, POOL_CROWDED = 0.9 - 1e-6, 0.7 + 1e-6
OPENS_AFTER_SECONDS, CLOSES_AFTER_SECONDS = 10, 60
# Stamps are whole seconds, so lines ten seconds apart can read as nine.
_STAMP_SECONDS = 1
_QUOTED_LINES, _KEPT_READINGS = 3, 20

# Taking a line apart costs more than reading its figures, and few lines are quoted.
LazyLine = Callable[[], Line]


@dataclass(slots=True)
class PoolReading:
    """One engine's figures, with the preemptions since its last reading. `time` is a daemon's, `clock` the log's."""

    engine: str
    workload: Workload
    time: float | None
    clock: float | None = None
    line: LazyLine | None = None
    stats: StatsLine | None = None
    max_num_seqs: int | None = None


def waits_for_pool(workload: Workload, max_num_seqs: int | None) -> bool:
    """Return whether requests wait, other than behind `--max-num-seqs`."""
    return bool(workload.waiting) and (max_num_seqs is None or workload.running != max_num_seqs)


class Episodes:
    """Each episode is one failure. `new_failure` makes it from the first reading, and later readings update it."""

    def __init__(self, new_failure: Callable[[PoolReading], Failure]) -> None:
        self.open: Failure | None = None
        # The open episode's latest reading under pressure.
        self.latest = PoolReading("", Workload(), None)
        self._new_failure = new_failure
        # By engine, the readings under pressure that haven't lasted long enough yet.
        self._spells: dict[str, list[PoolReading]] = {}

    def add(self, reading: PoolReading) -> None:
        self.expire(reading)
        workload = reading.workload
        usage = (workload.kv_usage or 0) if waits_for_pool(workload, reading.max_num_seqs) else 0
        if workload.preemptions or usage >= POOL_FULL:
            spell = self._spells.setdefault(reading.engine, [])
            spell.append(reading)
            del spell[1:-_KEPT_READINGS]
            if self.open or workload.preemptions or _has_lasted(spell):
                self._press(spell)
        # A full pool dips whenever a request finishes. Only real room, or an empty queue, ends a spell.
        elif usage <= POOL_CROWDED and workload.kv_usage is not None:
            self._spells.pop(reading.engine, None)

    def expire(self, now: PoolReading) -> None:
        self._spells = {engine: spell for engine, spell in self._spells.items() if not _is_over(spell[-1], now)}
        if self.open and _is_over(self.latest, now):
            self.close()

    def close(self, count_spell: bool = False) -> None:
        """`count_spell`: pressure that hasn't lasted long enough is an episode too."""
        if count_spell and self._spells:
            self._press(next(iter(self._spells.values())))
        if self.open:
            self.open.end = self.latest.line().time if self.latest.line else self.latest.time
        self.open, self._spells = None, {}

    def _press(self, spell: list[PoolReading]) -> None:
        failure = self.open = self.open or self._new_failure(spell[0])
        worst = failure.workload = failure.workload or Workload()
        failure.serving, self.latest, self._spells = True, spell[-1], {}
        for reading in spell:
            now = reading.workload
            if reading.line and len(failure.evidence) < _QUOTED_LINES:
                failure.evidence.append(reading.line().evidence())
            if now.running is not None and (now.waiting or 0, now.running) >= (worst.waiting or 0, worst.running or 0):
                worst.running, worst.waiting = now.running, now.waiting
            # Just after a preemption, a full pool can read well under 90%.
            if now.running and (now.kv_usage or 0) > POOL_CROWDED:
                failure.figures.fewest_running = min(now.running, failure.figures.fewest_running or now.running)
            if now.kv_usage is not None:
                worst.kv_usage = max(worst.kv_usage or 0, now.kv_usage)
            if now.preemptions is not None:
                worst.preemptions = (worst.preemptions or 0) + now.preemptions


def _has_lasted(spell: list[PoolReading]) -> bool:
    seconds = _seconds_between(spell[0], spell[-1])
    needed = OPENS_AFTER_SECONDS - (_STAMP_SECONDS if spell[0].line else 0)
    return len(spell) > 1 and (seconds is None or abs(seconds) >= needed)


def _is_over(latest: PoolReading, now: PoolReading) -> bool:
    return (_seconds_between(latest, now) or 0) > CLOSES_AFTER_SECONDS


def _seconds_between(earlier: PoolReading, later: PoolReading) -> float | None:
    """The log's clock wins where it has moved, since lines can arrive in a burst."""
    by_clock = elapsed(earlier.clock, later.clock)
    return by_clock if by_clock or earlier.time is None or later.time is None else abs(later.time - earlier.time)

"""KV exhaustion: from readings of the pool to one incident for each episode."""

import json
from dataclasses import dataclass, field

from oomwatch.records.case import Case
from oomwatch.records.codec import from_json, to_json
from oomwatch.records.failure import Evidence, Failure, Figures
from oomwatch.records.incident import Event
from oomwatch.records.machine import Workload
from oomwatch.tracking.work import POOL_FULL

OPENS_AFTER_SECONDS = 10
CLOSES_AFTER_SECONDS = 60
# A long episode's report is brought up to date ever less often.
FIRST_REVISION_SECONDS = 10
RAREST_REVISION_SECONDS = 900


@dataclass(slots=True)
class Episode:
    start: float
    last_pressure: float
    source: str
    worst: Workload = field(default_factory=lambda: Workload(0, 0, 0.0, 0))
    # As last reported. It lets an episode that outlives the daemon close with its evidence.
    case: Case | None = None
    events: list[Event] = field(default_factory=list)
    reported_at: float | None = None
    closed: bool = False
    fewest_running: int | None = None

    def failure(self) -> Failure:
        worst = self.worst
        text = (
            f"The KV pool was up to {worst.kv_usage or 0:.0%} full, with up to {worst.running} requests running "
            f"and {worst.waiting} waiting; preemptions: {worst.preemptions}"
        )
        return Failure(
            "kv_pressure",
            text,
            key=f"kv pressure {self.start:.3f}",
            fatal=False,
            time=self.start,
            end=self.last_pressure if self.closed else None,
            serving=True,
            workload=Workload(worst.running, worst.waiting, worst.kv_usage, worst.preemptions),
            figures=Figures(fewest_running=self.fewest_running),
            evidence=[Evidence(self.source, None, text)],
        )


class Episodes:
    def __init__(self, memo: str | None) -> None:
        self.open = _restore(memo)
        # Pressure that hasn't lasted long enough yet.
        self._candidate: Episode | None = None
        self._closed: list[Episode] = []

    def add(self, time: float, workload: Workload, pool_bound: bool, preemptions: int, source: str) -> None:
        queueing = pool_bound and bool(workload.waiting)
        if not queueing and not preemptions:
            self._candidate = None
            return
        self.expire(time)
        self._candidate = self._candidate or Episode(time, time, source)
        if self.open is None and (preemptions or time - self._candidate.start >= OPENS_AFTER_SECONDS):
            self.open = self._candidate
        episode = self.open or self._candidate
        worst = episode.worst
        episode.last_pressure = time
        if workload.running and (workload.kv_usage or 0) >= POOL_FULL:
            episode.fewest_running = min(workload.running, episode.fewest_running or workload.running)
        worst.running = max(worst.running or 0, workload.running or 0)
        worst.waiting = max(worst.waiting or 0, workload.waiting or 0)
        worst.kv_usage = max(worst.kv_usage or 0, workload.kv_usage or 0)
        worst.preemptions = (worst.preemptions or 0) + preemptions

    def expire(self, now: float) -> None:
        if self.open and abs(now - self.open.last_pressure) >= CLOSES_AFTER_SECONDS:
            self.close()

    def close(self) -> None:
        if self.open:
            self.open.closed = True
            self._closed.append(self.open)
        self.open = self._candidate = None

    def take_due(self, now: float, final: bool) -> list[Episode]:
        self.expire(now)
        due, self._closed = self._closed, []
        if (episode := self.open) and _is_due(episode, now, final):
            episode.reported_at = now
            due.append(episode)
        return due

    def memo(self) -> str | None:
        return json.dumps(to_json(self.open)) if self.open else None


def _is_due(episode: Episode, now: float, final: bool) -> bool:
    if episode.reported_at is None or episode.case is None:
        return True
    reported = episode.case.failure
    if (reported.workload, reported.figures.fewest_running) == (episode.worst, episode.fewest_running):
        return False
    pause = min(RAREST_REVISION_SECONDS, max(FIRST_REVISION_SECONDS, (episode.reported_at - episode.start) / 2))
    return final or now - episode.reported_at >= pause or now - episode.last_pressure >= FIRST_REVISION_SECONDS / 2


def _restore(memo: str | None) -> Episode | None:
    try:
        return from_json(Episode, json.loads(memo)) if memo else None
    except ValueError:
        return None

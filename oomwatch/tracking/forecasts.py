"""Warnings from how use moves over time."""

from collections import defaultdict, deque

from oomwatch.records.case import Trend
from oomwatch.records.incident import Forecast
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.units import format_duration
from oomwatch.tracking.held_memory import HeldMemory
from oomwatch.tracking.host_creep import HostCreep
from oomwatch.tracking.host_warnings import LEAK_ADVICE, creep_warnings, pace_text
from oomwatch.tracking.neighbour_growth import NeighbourGrowth, neighbour_bytes
from oomwatch.tracking.probed_run import WorkerRun
from oomwatch.tracking.trends import Series

# The first requests grow every cache.
WARM_UP_SECONDS = 120
POOL_WINDOW_SECONDS = 10
POOL_WARNING_USAGE = 0.75
POOL_WARNING_SECONDS = 60
# A steady server's pool rises and falls all day. Only a rise clearly past the last hour's highs is news.
POOL_HISTORY_MINUTES = 60
POOL_NEW_HIGH = 0.05
POOL_WARNING_HOLD_SECONDS = 30


class Forecaster:
    """The warnings of one server run."""

    def __init__(self) -> None:
        self._own: defaultdict[int, Series] = defaultdict(Series)
        self._neighbours: defaultdict[int, NeighbourGrowth] = defaultdict(NeighbourGrowth)
        # Of the GPUs with the probe.
        self._held: dict[int, HeldMemory] = {}
        self.host = HostCreep()
        self._pool: deque[tuple[float, float]] = deque(maxlen=4 * POOL_WINDOW_SECONDS)
        # By minute, the pool's highest use.
        self._pool_highs: dict[int, float] = {}
        self._pool_warning: Forecast | None = None
        self._pool_warned_at = 0.0

    def add(
        self,
        now: float,
        served_seconds: float,
        gpus: list[GpuState],
        host: HostState,
        work: Workload,
        workers: dict[int, WorkerRun],
    ) -> None:
        """`workers` are those with the probe, by GPU."""
        warm, running = served_seconds >= WARM_UP_SECONDS, work.running or 0
        self._held = {gpu: self._held.get(gpu) or HeldMemory() for gpu in workers}
        for gpu in gpus:
            self._neighbours[gpu.gpu].add(now, gpu)
            own = None if gpu.used_bytes is None else gpu.used_bytes - (neighbour_bytes(gpu) or 0)
            if gpu.gpu in workers:
                own = self._held[gpu.gpu].read(now, own, workers[gpu.gpu])
            if warm and own is not None:
                self._own[gpu.gpu].add(now, own, running)
        if warm:
            self.host.add(now, host, running)
        elif served_seconds > 0:
            self.host.warm_up(host)
        if work.kv_usage is not None:
            self._add_pool(now, work.kv_usage)

    def gpu_trends(self, now: float, gpus: list[GpuState]) -> list[Trend]:
        found = []
        for gpu, room in (dict.fromkeys(self._held) | {gpu.gpu: _gpu_room(gpu) for gpu in gpus}).items():
            spare = self._held[gpu].spare_bytes if gpu in self._held else 0
            found.append(self._neighbours[gpu].trend(gpu, now, room))
            found.append(self._own[gpu].trend("gpu", gpu, now, None if room is None else room + spare))
        return list(filter(None, found))

    def warnings(self, now: float, gpus: list[GpuState], generating: bool) -> list[Forecast]:
        found = [_warning(trend, probed=trend.gpu in self._held) for trend in self.gpu_trends(now, gpus)]
        found += creep_warnings(self.host.present)
        held = self._pool_warning if now - self._pool_warned_at < POOL_WARNING_HOLD_SECONDS else None
        return [*found, held] if held and generating else found

    def _add_pool(self, now: float, usage: float) -> None:
        minute = int(now // 60)
        highs = {at: high for at, high in self._pool_highs.items() if at > minute - POOL_HISTORY_MINUTES}
        self._pool_highs = highs | {minute: max(usage, highs.get(minute, 0))}
        self._pool.append((now, usage))
        # The last one to two minutes may be this same rise.
        usual = max((high for at, high in highs.items() if at < minute - 1), default=0)
        if usage < POOL_WARNING_USAGE:
            self._pool_warning = None
        elif usage >= usual + POOL_NEW_HIGH and (seconds := self._seconds_to_fill(now)) is not None:
            summary = f"The KV pool is {usage:.0%} full. At this rate it fills in {format_duration(seconds)}."
            advice = "Requests will then wait or be preempted, but the server won't crash."
            advice += " Send fewer requests at once, or enlarge the pool."
            self._pool_warning, self._pool_warned_at = Forecast("kv_filling", summary, advice, None, seconds), now

    def _seconds_to_fill(self, now: float) -> float | None:
        """None unless it fills soon. A prompt's jump is no slope, so both halves of the window must rise."""
        recent = [(time, usage) for time, usage in self._pool if time >= now - POOL_WINDOW_SECONDS]
        if len(recent) < POOL_WINDOW_SECONDS / 2:
            return None
        (start, first), (middle, halfway), (end, usage) = recent[0], recent[len(recent) // 2], recent[-1]
        rate = min((halfway - first) / (middle - start), (usage - halfway) / (end - middle))
        return (1 - usage) / rate if rate > 0 and 1 - usage <= rate * POOL_WARNING_SECONDS else None


def _gpu_room(gpu: GpuState) -> int | None:
    return None if gpu.total_bytes is None or gpu.used_bytes is None else gpu.total_bytes - gpu.used_bytes


def _warning(trend: Trend, probed: bool) -> Forecast:
    pace = pace_text(trend)
    if trend.what == "neighbour":
        summary = f"Other processes on GPU {trend.gpu} have grown by {pace}."
        advice = "Move them off this GPU, or cap them: they take the room that vLLM's peaks need."
        return Forecast("neighbour_growing", summary, advice, trend.gpu, trend.seconds_to_limit)
    what = "The memory that stays allocated between steps on" if probed else "Use of"
    summary = f"{what} GPU {trend.gpu} has grown by {pace}."
    return Forecast("gpu_creep", summary, LEAK_ADVICE, trend.gpu, trend.seconds_to_limit)

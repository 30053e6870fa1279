"""Peaks of the two memories that are read once a second: the KV pool and the host."""

from collections import deque
from dataclasses import replace

from oomwatch.records.machine import HostState
from oomwatch.records.timeline import Peak
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import Confidence, Phase, Stage
from oomwatch.tracking.host_creep import host_use
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.rises import Rise, RiseFinder
from oomwatch.tracking.window import WindowMaximum

HOST_STALE_SECONDS = 5
# A killed process takes seconds to free tens of GiB, and its exit shows only after that.
DYING_SECONDS = 15


class PoolLevel:
    def __init__(self) -> None:
        self.window = WindowMaximum()
        self._finder = RiseFinder(least_rise=0.1, rest_seconds=30, longest_seconds=60, fall=0.25)
        self._rises: list[Rise | None] = []
        self._was_bound = False

    def add(self, time: float, usage: float | None, pool_bound: bool) -> None:
        if usage is None:
            return
        self.window.add(time, usage)
        # A pool that became the constraint is worth a peak, however little it rose.
        self._rises.append(self._finder.add(time, usage, notable=pool_bound and not self._was_bound))
        self._was_bound = pool_bound

    def end_run(self) -> None:
        self._rises.append(self._finder.finish())
        self._finder.forget()

    def collect(self, now: float, track: PhaseTrack, pool_bytes: int | None) -> list[Peak]:
        rises, self._rises = [*self._rises, self._finder.settle(now)], []
        peaks = []
        for rise in filter(None, rises):
            phase, _, confidence = _phase_at(track, rise.top_time)
            used, size = (int(share * pool_bytes) if pool_bytes else None for share in (rise.top, rise.size))
            peaks.append(
                Peak(rise.top_time, "kv", phase, confidence, used_bytes=used, rise_bytes=size, kv_usage=rise.top)
            )
        return peaks


class HostLevel:
    def __init__(self) -> None:
        self.window = WindowMaximum()
        self._finder = RiseFinder(least_rise=256 * MIB, rest_seconds=3, longest_seconds=30)
        self._rises: list[Rise | None] = []
        self._readings: deque[tuple[float, HostState]] = deque(maxlen=2 * DYING_SECONDS)
        # From the pod, for when the cgroup can't be read.
        self.limit: int | None = None

    def add(self, time: float, host: HostState) -> None:
        host = replace(host, cgroup_limit_bytes=host.cgroup_limit_bytes or self.limit)
        self._readings.append((time, host))
        used, _ = host_use(host)
        if used is None:
            self._finder.forget()
        else:
            self.window.add(time, used)
            self._rises.append(self._finder.add(time, used))

    def latest(self, now: float) -> HostState:
        recent = (host for time, host in reversed(self._readings) if now - time < HOST_STALE_SECONDS)
        return next(recent, HostState(cgroup_limit_bytes=self.limit))

    def fullest_before(self, time: float, run_began: float) -> HostState | None:
        # A run that is known only by its end begins with it.
        since = max(time - DYING_SECONDS, min(run_began, time - HOST_STALE_SECONDS))
        recent = [host for at, host in reversed(self._readings) if since < at <= time]
        if not recent:
            return HostState(cgroup_limit_bytes=self.limit) if self.limit else None
        # /dev/shm has a limit of its own, and may have been fullest at another moment.
        shm_bytes = max((host.shm_used_bytes for host in recent if host.shm_used_bytes is not None), default=None)
        return replace(max(recent, key=lambda host: host_use(host)[0] or 0), shm_used_bytes=shm_bytes)

    def collect(self, now: float, track: PhaseTrack) -> list[Peak]:
        rises, self._rises = [*self._rises, self._finder.settle(now)], []
        peaks = []
        for rise in filter(None, rises):
            # The rise came at some time in the second before the reading.
            phase, stage, _ = _phase_at(track, rise.top_time - 0.5)
            confidence: Confidence = "high" if phase == "load" else "low" if phase == "unknown" else "medium"
            used, size = int(rise.top), int(rise.size)
            peaks.append(Peak(rise.top_time, "host", phase, confidence, used_bytes=used, rise_bytes=size, stage=stage))
        return peaks


def _phase_at(track: PhaseTrack, time: float) -> tuple[Phase, Stage | None, Confidence]:
    span = track.at(time)
    return (span.phase, span.stage, "high") if span and span.phase != "unknown" else ("unknown", None, "low")

"""Creep in host memory and in /dev/shm, and whose it is."""

import functools
from collections import defaultdict, deque
from dataclasses import replace
from typing import Literal

from oomwatch.engine.processes import titled_role
from oomwatch.records.case import Growth, GrowthKind, HostCache, Trend
from oomwatch.records.machine import HostState
from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.trends import CREEP_WINDOWS, LEAST_GROWTH_BYTES, PARTS, Series

SEARCH_SECONDS = 20
# A killed process frees its memory before its exit shows, and that ends every trend.
REMEMBERED_SECONDS = 120
LEAST_PART_BYTES = 32 * MIB
# A part is named if it grew by this share of what the largest did.
NAMED_SHARE = 0.25
# A cache counts only its tensors. The allocator needs some more.
CACHE_OVERHEAD = 1.25
# What a process held at first sight is not the cache's, but only up to this much: oomwatch may have come late.
# The first is twice what a worker usually holds (memory/host.py), and the second is for vLLM's queues.
_MOST_BESIDE_CACHE = {"anonymous": 6 * GIB, "shared": GIB}

# A kind of memory and its process. Without a process, it is all of that kind.
_Part = tuple[GrowthKind, str | None]
_Sizes = dict[_Part, int]
_ALL_SHARED: _Part = ("shared", None)
_SHM: _Part = ("shm", None)
_OUTSIDE: _Part = ("outside", None)


def host_use(host: HostState) -> tuple[int | None, int | None]:
    """vLLM's host memory without the page cache, and the limit on it."""
    if host.cgroup_used_bytes is not None and host.cgroup_limit_bytes is not None:
        return host.cgroup_held_bytes, host.cgroup_limit_bytes
    # Without a limit, the cgroup may be a whole login session's.
    return host.tree_bytes, host.cgroup_limit_bytes or host.total_bytes


class HostCreep:
    def __init__(self) -> None:
        self.caches: list[HostCache] = []
        # Of the host and of /dev/shm, each over the shortest window that shows it.
        self.present: list[Trend] = []
        self._total, self._shm = Series(), Series()
        # Half an hour and a day, as in a series.
        self._fine: deque[tuple[float, _Sizes]] = deque(maxlen=1800 // SEARCH_SECONDS + 5)
        self._coarse: deque[tuple[float, _Sizes]] = deque(maxlen=150)
        self._at_start: _Sizes = {}
        self._longest: list[Trend] = []
        self._longest_at = 0.0

    def warm_up(self, host: HostState) -> None:
        """Take a reading from the first requests, whose growth is no creep but does fill the caches."""
        self._at_start = self._at_start or _sizes(host)

    def add(self, now: float, host: HostState, running: int) -> None:
        used = host_use(host)[0]
        for series, size in ((self._total, used), (self._shm, host.shm_used_bytes)):
            if size is not None:
                series.add(now, size, running)
        if self._fine and now - self._fine[-1][0] < SEARCH_SECONDS:
            return
        self.warm_up(host)
        self._fine.append((now, _sizes(host)))
        if not self._coarse or now - self._coarse[-1][0] >= 600:
            self._coarse.append(self._fine[-1])
        found = [trends for trends in (self._search("host", now, host), self._search("shm", now, host)) if trends]
        self.present = [trends[0] for trends in found]
        if found:
            self._longest, self._longest_at = [trends[-1] for trends in found], now

    def before(self, time: float) -> list[Trend]:
        """The trends that led up to a failure, each over the longest window that shows it."""
        return self._longest if time - self._longest_at < REMEMBERED_SECONDS else []

    def _search(self, what: Literal["host", "shm"], now: float, host: HostState) -> list[Trend]:
        used, limit = host_use(host)
        rooms = [host.available_bytes, _left(used, limit)]
        rooms += [_left(host.shm_used_bytes, host.shm_total_bytes)] * (what == "shm")
        room = min((room for room in rooms if room is not None), default=None)
        series = self._total if what == "host" else self._shm
        trends = filter(None, (series.trend(what, None, now, room, (window,)) for window in CREEP_WINDOWS))
        return [replace(trend, growth=self._growth(trend, now)) for trend in trends]

    def _growth(self, trend: Trend, now: float) -> tuple[Growth, ...]:
        """Return the parts that account for the trend, the largest first."""
        window = trend.over_seconds
        points = self._fine if window <= 1800 else self._coarse
        first, last = (_floors(points, end - window / PARTS, end) for end in (now - window + window / PARTS, now))
        if not first or not last:
            return ()
        grown = {part: size - first.get(part, 0) for part, size in last.items() if part != _ALL_SHARED}
        if trend.what == "shm":
            grown = {part: size for part, size in grown.items() if part[0] in ("shared", "shm")}
        # Files in /dev/shm that no process maps are outside the processes too.
        if grown.get(_SHM, 0) > grown.get(_OUTSIDE, 0) / 2:
            grown.pop(_OUTSIDE, None)
        least = max(NAMED_SHARE * max(grown.values(), default=0), LEAST_GROWTH_BYTES / 16)
        named = sorted((part for part, size in grown.items() if size >= least), key=lambda part: -grown[part])
        latest, mapped = last | self._fine[-1][1], any(kind == "shared" for kind, _ in named)
        return tuple(self._with_cache(Growth(*part, latest[part]), first, latest, mapped) for part in named)

    def _with_cache(self, growth: Growth, first: _Sizes, latest: _Sizes, mapped: bool) -> Growth:
        """Add the cache that has had room for this growth, if there is one. `mapped`: shared memory grew too."""
        if growth.kind == "anonymous" and titled_role([growth.process or ""]) != "worker":
            part: _Part = ("anonymous", growth.process)
        elif growth.kind in ("shared", "shm") and mapped:
            part = _ALL_SHARED
        else:
            return growth
        caches = [cache for cache in self.caches if cache.kind == part[0]]
        size = sum(cache.size_bytes for cache in caches)
        cached = max(0, latest.get(part, 0) - min(self._at_start.get(part, 0), _MOST_BESIDE_CACHE[part[0]]))
        unfilled = int(CACHE_OVERHEAD * size) - cached
        # vLLM commonly touches all of a buffer at the start. What grows after that is something else.
        if unfilled <= 0 or (part == _ALL_SHARED and first.get(part, 0) > 0.9 * size):
            return growth
        return replace(growth, cache=caches[-1], cached_bytes=cached, unfilled_bytes=unfilled)


def _sizes(host: HostState) -> _Sizes:
    sizes: _Sizes = defaultdict(int)
    for process in host.processes:
        sizes["anonymous", process.name] += process.anonymous_bytes or 0
        sizes["shared", process.name] += process.shared_bytes or 0
    sizes[_ALL_SHARED], sizes[_SHM] = host.shared_bytes or 0, host.shm_used_bytes or 0
    if host.processes:
        sizes[_OUTSIDE] = (host_use(host)[0] or 0) - (host.tree_bytes or 0)
    return {_one_copy(part): size for part, size in sizes.items() if size >= LEAST_PART_BYTES}


@functools.lru_cache(maxsize=64)
def _one_copy(part: _Part) -> _Part:
    """Hundreds of readings share their keys."""
    return part


def _floors(points: deque[tuple[float, _Sizes]], start: float, end: float) -> _Sizes:
    """Each part's least size in this time, so that a spike is no growth."""
    within = [sizes for time, sizes in points if start < time <= end]
    return {part: min(sizes.get(part, 0) for sizes in within) for part in within[-1]} if within else {}


def _left(used: int | None, limit: int | None) -> int | None:
    return None if used is None or limit is None else limit - used

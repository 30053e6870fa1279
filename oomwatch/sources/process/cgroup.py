"""The memory cgroup of a process, v1 or v2."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from oomwatch.sources.process import procfs
from oomwatch.sources.process.procfs import read_file

MOUNT = "/sys/fs/cgroup"
# v1 spells "no limit" as the largest multiple of the page size.
NO_LIMIT = 2**62
# The count of OOM kills rises before the victim has freed its memory and exited.
KILL_TO_EXIT_SECONDS = 10


class CgroupUse(NamedTuple):
    # The working set, which leaves out the page cache that the kernel drops first.
    used_bytes: int | None
    # Without any of the caches that the kernel drops before it kills.
    unreclaimable_bytes: int | None
    limit_bytes: int | None


class Cgroup:
    """It holds its folders open: they may have been reached through a process that is gone by the next reading."""

    def __init__(self, folders: list[int], version: int) -> None:
        # The process's own, then its ancestors as far as they can be seen.
        self._folders, self._version = folders, version
        self._kills, self._killed_at = math.inf, -math.inf

    def use(self) -> CgroupUse:
        own = self._folders[0]
        if self._version == 1:
            stat = read_file("memory.stat", own)
            limit = _field(stat, "hierarchical_memory_limit") or _number("memory.limit_in_bytes", own)
            used = _less(_number("memory.usage_in_bytes", own), _field(stat, "total_inactive_file"))
            unreclaimable = _less(used, _field(stat, "total_active_file"))
            return CgroupUse(used, unreclaimable, limit if limit and limit < NO_LIMIT else None)
        limits = [(limit, folder) for folder in self._folders if (limit := _number("memory.max", folder)) is not None]
        # What counts against a limit is the use of the whole group that has it.
        limit, folder = min(limits, key=lambda pair: pair[0], default=(None, own))
        stat = read_file("memory.stat", folder)
        used = _less(_number("memory.current", folder), _field(stat, "inactive_file"))
        # Shared memory is on the lists of anonymous pages, so it stays in.
        unreclaimable = _less(_less(used, _field(stat, "active_file")), _field(stat, "slab_reclaimable") or 0)
        return CgroupUse(used, unreclaimable, limit)

    def oom_kills(self) -> int | None:
        name = "memory.oom_control" if self._version == 1 else "memory.events"
        kills = _field(read_file(name, self._folders[0]), "oom_kill")
        if kills is not None:
            if kills > self._kills:
                self._killed_at = time.monotonic()
            self._kills = kills
        return kills

    def killed_lately(self) -> bool:
        self.oom_kills()
        return time.monotonic() - self._killed_at < KILL_TO_EXIT_SECONDS

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.pop())


def find_cgroup(pid: int) -> Cgroup | None:
    """Only a folder that lists the process will do: in a sidecar, the likeliest path leads to our own cgroup."""
    rows = [row for line in read_file(procfs.path(pid, "cgroup")).splitlines() if len(row := line.split(":", 2)) == 3]
    paths = [(1, path) for _, controllers, path in rows if "memory" in controllers.split(",")]
    paths += [(2, path) for _, controllers, path in rows if not controllers]
    for version, path in paths[:1]:
        for base in (MOUNT, procfs.path(pid, f"root{MOUNT}")):
            base += "/memory" if version == 1 else ""
            for folders in _possible_places(base, path):
                if str(pid) in read_file(f"{folders[0]}/cgroup.procs").split():
                    return _open(folders, version)
    return None


def _possible_places(base: str, path: str) -> Iterator[list[str]]:
    """A mount may start anywhere along the path. Each place comes with its ancestors inside the mount."""
    parts = [part for part in path.split("/") if part not in ("", "..")]
    for first in range(len(parts) + 1):
        yield [os.path.join(base, *parts[first:last]) for last in range(len(parts), first - 1, -1)]


def _open(folders: list[str], version: int) -> Cgroup | None:
    descriptors = []
    with contextlib.suppress(OSError):
        for folder in folders:
            descriptors.append(os.open(folder, os.O_PATH | os.O_DIRECTORY))
    return Cgroup(descriptors, version) if descriptors else None


def _less(whole: int | None, part: int | None) -> int | None:
    return None if whole is None or part is None else max(0, whole - part)


def _number(name: str, folder: int) -> int | None:
    text = read_file(name, folder).strip()
    return int(text) if text.isdecimal() else None


def _field(text: str, name: str) -> int | None:
    match = re.search(rf"(?m)^{name} (\d+)", text)
    return int(match[1]) if match else None

"""Which server a process of vLLM's belongs to."""

import os
import re
from collections.abc import Callable

from oomwatch.engine.processes import is_oomwatch, is_python
from oomwatch.sources.process import procfs
from oomwatch.sources.process.table import Entry, describe

_MAX_DEPTH = 64
# Programs that take in orphans, other than as PID 1.
_REAPERS = re.compile(r"systemd|init|(docker|dumb|podman)-init|tini(-static)?|catatonit|conmon|containerd-shim")


def _read_now(pid: int) -> Entry | None:
    process = procfs.process(pid)
    return describe(process) if process else None


def lineage(pid: int, look_up: Callable[[int], Entry | None] = _read_now) -> list[Entry]:
    """The process, then its ancestors. Empty if it is gone."""
    line: list[Entry] = []
    # A parent that is younger than its child has taken the PID of the true one.
    while (entry := look_up(pid)) and (not line or entry.start <= line[-1].start) and len(line) < _MAX_DEPTH:
        line.append(entry)
        pid = entry.parent
    return line


def server_in(line: list[Entry]) -> Entry | None:
    """The server at the top of a lineage: vLLM's own, or the application that started a titled process."""
    for entry in reversed(line):
        if entry.arguments is not None:
            return entry
    titled = [index for index, entry in enumerate(line) if entry.titled]
    if not titled or titled[-1] + 1 == len(line):
        return None
    parent = line[titled[-1] + 1]
    return None if _takes_orphans(parent) else parent


def is_ray(entry: Entry) -> bool:
    """Ray's actors are children of the cluster, not of the server that they work for."""
    return entry.name == "raylet"


def is_orphan(line: list[Entry]) -> bool:
    """An engine or a worker whose server is gone."""
    top = next((entry for entry in reversed(line) if entry.titled), None)
    # A parent outside our PID namespace reads as 0, and may well be alive.
    return top is not None and server_in(line) is None and top is not line[-1]


def _takes_orphans(entry: Entry) -> bool:
    if entry.pid == os.getpid() or is_oomwatch(entry.argv) or _REAPERS.fullmatch(entry.name):
        return True
    return entry.pid == 1 and (not is_python(entry.argv) or entry.name == "supervisord")

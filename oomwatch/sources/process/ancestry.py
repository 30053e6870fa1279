"""Which server a process of vLLM's belongs to."""

import os
import re

from oomwatch.engine.processes import is_oomwatch, is_python
from oomwatch.sources.process import procfs
from oomwatch.sources.process.procfs import Process
from oomwatch.sources.process.table import Entry, describe

_MAX_DEPTH = 64
# Programs that take in orphans, other than as PID 1.
_REAPERS = re.compile(r"systemd|init|(docker|dumb|podman)-init|tini(-static)?|catatonit|conmon|containerd-shim")


def lineage(process: Process) -> list[Entry]:
    """The process, then its ancestors."""
    line = [process]
    # A parent that is younger than its child has taken the PID of the true one.
    while (parent := procfs.process(line[-1].parent)) and parent.start <= line[-1].start and len(line) < _MAX_DEPTH:
        line.append(parent)
    return [describe(each, procfs.argv(each.pid)) for each in line]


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
    return entry.process.name == "raylet"


def is_orphan(line: list[Entry]) -> bool:
    """An engine or a worker whose server is gone."""
    top = next((entry for entry in reversed(line) if entry.titled), None)
    # A parent outside our PID namespace reads as 0, and may well be alive.
    return top is not None and server_in(line) is None and top is not line[-1]


def _takes_orphans(entry: Entry) -> bool:
    process = entry.process
    if process.pid == os.getpid() or is_oomwatch(entry.argv) or _REAPERS.fullmatch(process.name):
        return True
    return process.pid == 1 and (not is_python(entry.argv) or process.name == "supervisord")

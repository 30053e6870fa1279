"""The machine's processes, kept up to date by reading only those that are new."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from oomwatch.engine.processes import Role, server_arguments, titled_role
from oomwatch.sources.process import procfs
from oomwatch.sources.process.procfs import Process

# A new process may still exec another program or take a title; an old one seldom does.
YOUNG_SECONDS = 30
OLD_EVERY = 10


@dataclass(frozen=True, slots=True)
class Entry:
    process: Process
    argv: list[str]
    # Where it is a vLLM server.
    arguments: list[str] | None
    titled: Role | None

    @property
    def is_vllm(self) -> bool:
        return self.arguments is not None or self.titled is not None


def describe(process: Process, argv: list[str]) -> Entry:
    return Entry(process, argv, server_arguments(argv), titled_role(argv))


class ProcessTable:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._rounds = 0

    def refresh(self) -> None:
        """Add new processes and drop those that are gone."""
        pids = set(psutil.pids()) - {os.getpid()}
        for pid in self.entries.keys() - pids:
            del self.entries[pid]
        for pid in pids - self.entries.keys():
            self.read(pid)

    def refresh_for_search(self) -> None:
        """Also read again those that may have become vLLM: the young and vLLM's each time, the rest in turn."""
        self._rounds += 1
        for pid, entry in list(self.entries.items()):
            turn = pid % OLD_EVERY == self._rounds % OLD_EVERY and not entry.process.in_kernel
            if turn or entry.is_vllm or (entry.argv and entry.process.age < YOUNG_SECONDS):
                self.read(pid)
        self.refresh()

    def read(self, pid: int) -> Entry | None:
        """None if it has exited."""
        process, known = procfs.process(pid), self.entries.pop(pid, None)
        if process is None:
            return None
        if known and (known.process.start != process.start or known.process.name != process.name):
            known = None
        # Reading a command line takes the process's memory lock, so a settled one is left alone.
        if known and process.age > YOUNG_SECONDS:
            entry = Entry(process, known.argv, known.arguments, known.titled)
        else:
            entry = describe(process, [] if process.in_kernel else procfs.argv(pid))
        self.entries[pid] = entry
        return None if process.exited else entry

    def living(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.process.exited]

    def lineage(self, entry: Entry) -> list[Entry]:
        """The process, then its ancestors, as last read."""
        line = [entry]
        while (parent := self.entries.get(line[-1].process.parent)) and parent not in line:
            line.append(parent)
        return line

    def descendants(self, root: Process) -> Iterator[Entry]:
        """Parents before their children."""
        children = defaultdict(list)
        for entry in self.living():
            children[entry.process.parent].append(entry)
        queue = [root]
        for parent in queue:
            for child in sorted(children.pop(parent.pid, []), key=lambda entry: entry.process.start):
                if child.process.start >= parent.start:
                    queue.append(child.process)
                    yield child

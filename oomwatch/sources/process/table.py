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


@dataclass
class Entry(Process):
    """A process with its command line."""

    argv: list[str]
    # None unless it is a vLLM server.
    arguments: list[str] | None
    # The role that its title gives it, such as VLLM::EngineCore.
    titled: Role | None

    @property
    def is_vllm(self) -> bool:
        return self.arguments is not None or self.titled is not None


def describe(process: Process) -> Entry:
    argv = [] if process.in_kernel else procfs.argv(process.pid)
    return Entry(**vars(process), argv=argv, arguments=server_arguments(argv), titled=titled_role(argv))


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
        """Also look for processes that have become vLLM. Young ones are read every time, and old ones take turns."""
        self._rounds += 1
        for pid, entry in list(self.entries.items()):
            turn = pid % OLD_EVERY == self._rounds % OLD_EVERY and not entry.in_kernel
            if turn or entry.is_vllm or (entry.argv and entry.age < YOUNG_SECONDS):
                self.read(pid)
        self.refresh()

    def read(self, pid: int) -> Entry | None:
        """None if it has exited."""
        process, known = procfs.process(pid), self.entries.pop(pid, None)
        if process is None:
            return None
        # Reading a command line takes the process's memory lock, so a settled one is left alone.
        if known and (known.start, known.name) == (process.start, process.name) and process.age > YOUNG_SECONDS:
            entry = Entry(**vars(process), argv=known.argv, arguments=known.arguments, titled=known.titled)
        else:
            entry = describe(process)
        self.entries[pid] = entry
        return None if process.exited else entry

    def living(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.exited]

    def descendants(self, root: Process) -> Iterator[Entry]:
        """Parents before their children."""
        children = defaultdict(list)
        for entry in self.living():
            children[entry.parent].append(entry)
        queue = [root]
        for parent in queue:
            for child in sorted(children.pop(parent.pid, []), key=lambda entry: entry.start):
                if child.start >= parent.start:
                    queue.append(child)
                    yield child

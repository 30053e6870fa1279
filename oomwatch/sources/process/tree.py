"""One run of one server: its processes, their roles and their exits."""

from oomwatch.engine.processes import Role, display_name, is_oomwatch, is_spawned
from oomwatch.records.observation import Member
from oomwatch.sources.process.exits import ExitWatch
from oomwatch.sources.process.table import Entry, ProcessTable

# Before titles, an engine is told from a short-lived or pooled helper by its age and its CUDA and ZMQ threads.
UNTITLED_AGE_SECONDS, UNTITLED_THREADS = 3, 4


class Tree:
    def __init__(self, server: Entry, table: ProcessTable, exits: ExitWatch) -> None:
        self.server = server
        # The process by which this run is known: a launcher's stays when it gives way to the server itself.
        self.first = server.process
        self._table, self._exits = table, exits
        # By PID, parents first. A member stays one when its parent dies.
        self.entries: dict[int, Entry] = {}
        self.members: dict[int, Member] = {}
        self._titles_seen = False
        self._admit(server)

    def grow(self) -> bool:
        """Take in the descendants that the table knows of, and say whether there were new ones."""
        new = [each for each in self._table.descendants(self.server.process) if each.process.pid not in self.entries]
        new = [each for each in new if not is_oomwatch(each.argv)]
        self._titles_seen |= any(each.titled for each in new)
        for entry in new:
            self._admit(entry)
        return bool(new)

    def read(self) -> list[tuple[Member, int | None]]:
        """Read every member again. Return those that exited with their statuses, children first."""
        exited = []
        for pid, before in list(self.entries.items()):
            entry = self._table.read(pid)
            if entry is None or entry.process.start != before.process.start:
                del self.entries[pid]
                exited.append((self.members.pop(pid), self._exits.status(before.process)))
                self._exits.remove(before.process)
            # A process loses its command line a moment before it exits.
            elif entry.argv:
                self._admit(entry)
        return exited[::-1]

    def close(self) -> None:
        for entry in self.entries.values():
            self._exits.remove(entry.process)

    def _admit(self, entry: Entry) -> None:
        pid = entry.process.pid
        before, member = self.entries.get(pid), self.members.get(pid)
        self.entries[pid] = entry
        self._titles_seen |= entry.titled is not None
        if pid == self.server.process.pid:
            self.server = entry
        unchanged = before is not None and before.argv == entry.argv
        if member and unchanged and member.role != "helper":
            return
        name = member.name if member and unchanged else display_name(entry.argv, entry.process.name)
        self.members[pid] = Member(pid, name, self._role(entry))
        if self.members[pid].role != "helper":
            self._exits.add(entry.process)

    def _role(self, entry: Entry) -> Role:
        process = entry.process
        if process.pid == self.server.process.pid:
            return "server"
        parent = self.entries.get(process.parent)
        # A forked child shows its parent's command line or title, whatever it does.
        inherited = parent is not None and parent.argv == entry.argv
        if entry.titled:
            return "helper" if inherited or parent is None else entry.titled
        untitled_release = self.server.arguments is not None and not self._titles_seen
        if not untitled_release or parent is None or not (inherited or is_spawned(entry.argv)):
            return "helper"
        if process.threads < UNTITLED_THREADS or process.age < UNTITLED_AGE_SECONDS:
            return "helper"
        below: dict[Role, Role] = {"server": "engine", "engine": "worker"}
        return below.get(self.members[process.parent].role, "helper")

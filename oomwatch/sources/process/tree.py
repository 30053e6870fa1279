"""One run of one server: its processes, their roles and their exits."""

from oomwatch.engine.processes import Role, display_name, is_oomwatch, is_spawned
from oomwatch.records.observation import Member
from oomwatch.sources.process.exits import ExitWatch
from oomwatch.sources.process.table import Entry, ProcessTable

# In releases without titles, an engine differs from a helper by its age and by its CUDA and ZMQ threads.
UNTITLED_AGE_SECONDS, UNTITLED_THREADS = 3, 4


class Tree:
    def __init__(self, server: Entry, table: ProcessTable, exits: ExitWatch) -> None:
        self.server = server
        # The process by which this run is known. It stays the launcher after the server itself has appeared.
        self.first = server
        self._table, self._exits = table, exits
        # By PID, parents first. A member stays one when its parent dies.
        self.entries: dict[int, Entry] = {}
        self.members: dict[int, Member] = {}
        self._titles_seen = False
        self._admit(server)

    def grow(self) -> bool:
        """Take in the descendants that the table knows of, and say whether there were new ones."""
        new = [each for each in self._table.descendants(self.server) if each.pid not in self.entries]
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
            if entry is None or entry.start != before.start:
                del self.entries[pid]
                exited.append((self.members.pop(pid), self._exits.status(before)))
                self._exits.remove(before)
            # A process loses its command line a moment before it exits.
            elif entry.argv:
                self._admit(entry)
        return exited[::-1]

    def close(self) -> None:
        for entry in self.entries.values():
            self._exits.remove(entry)

    def _admit(self, entry: Entry) -> None:
        pid = entry.pid
        before, member = self.entries.get(pid), self.members.get(pid)
        self.entries[pid] = entry
        self._titles_seen |= entry.titled is not None
        if pid == self.server.pid:
            self.server = entry
        unchanged = before is not None and before.argv == entry.argv
        if member and unchanged and member.role != "helper":
            return
        name = member.name if member and unchanged else display_name(entry.argv, entry.name)
        self.members[pid] = Member(pid, name, self._role(entry))
        if self.members[pid].role != "helper":
            self._exits.add(entry)

    def _role(self, entry: Entry) -> Role:
        if entry.pid == self.server.pid:
            return "server"
        parent = self.entries.get(entry.parent)
        # A forked child shows its parent's command line or title, whatever it does.
        inherited = parent is not None and parent.argv == entry.argv
        if entry.titled:
            return "helper" if inherited or parent is None else entry.titled
        untitled_release = self.server.arguments is not None and not self._titles_seen
        if not untitled_release or parent is None or not (inherited or is_spawned(entry.argv)):
            return "helper"
        if entry.threads < UNTITLED_THREADS or entry.age < UNTITLED_AGE_SECONDS:
            return "helper"
        below: dict[Role, Role] = {"server": "engine", "engine": "worker"}
        return below.get(self.members[entry.parent].role, "helper")

"""Finds vLLM's processes and reports their memory and their exits."""

import signal
import time

import psutil

from oomwatch.engine.processes import as_typed
from oomwatch.engine.redaction import memory_env
from oomwatch.records.observation import Member, ProcessExit, ProcessState, ProcessSurvey
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.address import Address
from oomwatch.sources.process import procfs
from oomwatch.sources.process.ancestry import lineage, server_in
from oomwatch.sources.process.discovery import Discovery
from oomwatch.sources.process.exits import ExitWatch
from oomwatch.sources.process.host import Host
from oomwatch.sources.process.procfs import TICKS_PER_SECOND
from oomwatch.sources.process.table import Entry, ProcessTable
from oomwatch.sources.process.tree import Tree
from oomwatch.sources.source import Clock, Emit, Unavailable
from oomwatch.sources.target import Departure, Server, Target

INTERVAL_SECONDS = 1.0
# The list of all processes is read at every poll while the tree is changing, and then only now and again.
SETTLED_AFTER_POLLS, SETTLED_LISTING_EVERY = 20, 5
# As a signal, and as a shell reports it.
ASKED_TO_STOP = (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)
MAYBE_OOM_KILL = (None, -signal.SIGKILL, 128 + signal.SIGKILL)
SHARE_PIDS = "Check --pid and --vllm-url. In a container, share vLLM's PID namespace (shareProcessNamespace)."


class ProcessSource:
    name: SourceName = "process"
    deadline_seconds = 4.0

    def __init__(self, pid: int | None, address: Address | None, target: Target, clock: Clock) -> None:
        self._address, self._target, self._clock = address, target, clock
        self._table, self._exits = ProcessTable(), ExitWatch()
        self._host = Host(self._table)
        self._discovery = Discovery(address, target, self._table)
        self._tree: Tree | None = None
        self._quiet_polls = 0
        # The process under which the server is looked for: a shell, a script or an application.
        self._root: Entry | None = None
        self._missing_pid = pid
        # A process that is gone is no error: oomwatch may have been restarted after the crash.
        line = lineage(procfs.thread_group(pid)) if pid is not None else []
        if line and not line[0].exited:
            # nvidia-smi shows the engine's PID, so that is often the one at hand.
            self._root = self._discovery.given = (server_in(line) if line[0].titled else None) or line[0]
            self._follow(self._root)

    def wait(self, seconds: float) -> None:
        self._exits.wait(seconds)

    def poll(self, emit: Emit) -> float:
        try:
            if self._tree:
                self._read_tree(self._tree, emit)
            else:
                self._search()
        finally:
            self._target.has_no_port = self._discovery.has_no_port(self._tree.server if self._tree else None)
            # Until a unit's server is found, the default port may be another unit's.
            self._target.searched |= self._tree is not None or not self._target.unit
            survey = self._survey()
            self._target.engine_watched = any(member.role in ("engine", "worker") for member in survey.members)
            emit(survey)
        if self._tree:
            return INTERVAL_SECONDS
        if self._target.answering and not self._target.just_departed():
            raise Unavailable("vLLM answers, but oomwatch can't see its process", SHARE_PIDS, "off")
        if self._missing_pid is not None:
            raise Unavailable(f"oomwatch sees no process {self._missing_pid}", SHARE_PIDS, "waiting")
        if self._target.departure:
            raise Unavailable("vLLM has exited, and no new server has started", state="waiting")
        if unit := self._target.unit:
            remedy = "Start it. If it runs vLLM in a container, give --vllm-url."
            raise Unavailable(f"no vLLM process runs in {unit}", remedy, "waiting")
        raise Unavailable("no vLLM process was found", SHARE_PIDS, "waiting")

    def _search(self) -> None:
        if self._root and (root := procfs.current(self._root.key)) and not root.exited:
            self._table.refresh_for_search()
            found = self._discovery.under(self._root)
        elif self._missing_pid is not None and self._address is None:
            return
        else:
            self._root = found = self._discovery.find()
        if found and (found := self._table.read(found.pid)):
            self._grow(self._follow(found))

    def _follow(self, server: Entry) -> Tree:
        launcher, self._tree = self._tree, Tree(server, self._table, self._exits)
        if launcher:
            launcher.close()
            self._tree.first = launcher.first
        self._quiet_polls, self._missing_pid = 0, None
        self._publish(server)
        return self._tree

    def _publish(self, server: Entry) -> None:
        address, env = self._discovery.adopt(server), procfs.environment(server.pid)
        started = psutil.boot_time() + server.start / TICKS_PER_SECOND
        typed = as_typed(server.argv, self._target.command, env.get("PATH")) or None
        self._target.server = Server(server.pid, server.start, started, address, memory_env(env), typed)

    def _read_tree(self, tree: Tree, emit: Emit) -> None:
        before = tree.server
        exited = tree.read()
        for member, status in exited:
            self._report_exit(member, status, emit)
        if before.pid not in tree.entries:
            self._depart(tree)
            return
        if tree.server.argv != before.argv:
            self._publish(tree.server)
        self._quiet_polls = 0 if exited else self._quiet_polls + 1
        if self._quiet_polls < SETTLED_AFTER_POLLS or self._quiet_polls % SETTLED_LISTING_EVERY == 0:
            self._grow(tree)

    def _grow(self, tree: Tree) -> None:
        self._table.refresh()
        if tree.grow():
            self._quiet_polls = 0
        # A launcher stands for the server until the server itself appears.
        server = self._discovery.under(tree.server) if tree.server.arguments is None else None
        if server and server.pid != tree.server.pid:
            self._follow(server).grow()

    def _report_exit(self, member: Member, status: int | None, emit: Emit) -> None:
        # Helpers come and go by the hundred while kernels compile, and their statuses are seldom known.
        if member.role == "helper":
            return
        if member.role != "server":
            self._target.engine_exits += 1
        oom_killed = status in MAYBE_OOM_KILL and self._host.oom_killed_lately()
        # A server that has failed ends its own workers with the same signals.
        requested = member.role == "server" and status in ASKED_TO_STOP
        emit(ProcessExit(self._clock(), member, status, oom_killed, requested))

    def _depart(self, tree: Tree) -> None:
        tree.close()
        earlier = self._target.departure.members if self._target.departure else frozenset()
        remaining = {key for key in earlier if procfs.current(key)}
        remaining |= {tree.server.key, *(entry.key for entry in tree.entries.values())}
        self._target.departure = Departure(time.monotonic(), procfs.ticks_since_boot(), frozenset(remaining))
        self._tree = self._target.server = None

    def _survey(self) -> ProcessSurvey:
        tree, server = self._tree, self._target.server
        if tree is None or server is None:
            return ProcessSurvey(self._clock(), None, host=self._host.read(None))
        return ProcessSurvey(
            self._clock(),
            tree.first.pid,
            tree.first.age,
            tree.server.argv or None,
            server.env,
            list(tree.members.values()),
            self._host.read(tree),
            server.typed,
            states=[ProcessState(entry.pid, entry.cpu_seconds, entry.blocked) for entry in tree.entries.values()],
        )

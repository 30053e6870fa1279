"""The host memory around vLLM: the machine's, its cgroup's and its /dev/shm."""

import contextlib
import math
import time

import psutil

from oomwatch.records.machine import HostState
from oomwatch.sources.process import procfs
from oomwatch.sources.process.cgroup import Cgroup, find_cgroup
from oomwatch.sources.process.procfs import Process
from oomwatch.sources.process.resident import ResidentMemory
from oomwatch.sources.process.stale_files import SHM, Finding, find_stale_files
from oomwatch.sources.process.table import ProcessTable
from oomwatch.sources.process.tree import Tree

# A container's runtime or systemd may move a process to its cgroup after it has started.
RELOCATE_SECONDS = 30
STALE_SEARCH_SECONDS = 10
NO_PROCESS = "vLLM's process is not known"
NO_ACCESS = "can't be read: run oomwatch as vLLM's user, or with the SYS_PTRACE capability"
_FIELDS = (
    *("cgroup_used_bytes", "cgroup_unreclaimable_bytes", "cgroup_limit_bytes", "cgroup_oom_kills"),
    *("tree_bytes", "shared_bytes", "shm_used_bytes", "shm_total_bytes", "stale_bytes"),
)


class Host:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._resident = ResidentMemory()
        self._cgroup: Cgroup | None = None
        self._shm: str | None = None
        self._shm_is_ours = False
        self._stale, self._stale_sought_at = Finding(), -math.inf
        self._followed: tuple[tuple[int, int], str] | None = None
        self._located_at = -math.inf

    def read(self, tree: Tree | None) -> HostState:
        """Without a server, the last one's cgroup is read while it exists, and its /dev/shm if that is ours too."""
        host, machine_shared_bytes = HostState(), None
        with contextlib.suppress(OSError):
            memory = psutil.virtual_memory()
            host.total_bytes, host.available_bytes, machine_shared_bytes = memory.total, memory.available, memory.shared
        if tree:
            self._locate(tree.server)
        if shm := self._shm if tree else SHM if self._shm_is_ours else None:
            self._read_shm(shm, host)
        if self._cgroup:
            host.cgroup_used_bytes, host.cgroup_unreclaimable_bytes, host.cgroup_limit_bytes = self._cgroup.use()
            host.cgroup_oom_kills = self._cgroup.oom_kills()
        if tree:
            self._resident.fill(host, tree, machine_shared_bytes)
        for name in _FIELDS:
            if getattr(host, name) is None and name not in host.unknown:
                host.unknown[name] = self._why_unknown(name, host) if tree else NO_PROCESS
        return host

    def oom_killed_lately(self) -> bool:
        return self._cgroup is not None and self._cgroup.killed_lately()

    def _read_shm(self, folder: str, host: HostState) -> None:
        try:
            usage = psutil.disk_usage(folder)
        except OSError:
            return
        host.shm_used_bytes, host.shm_total_bytes = usage.used, usage.total
        if (now := time.monotonic()) - self._stale_sought_at >= STALE_SEARCH_SECONDS:
            self._stale, self._stale_sought_at = find_stale_files(folder, self._table), now
        host.stale_files, host.stale_bytes = self._stale.files, self._stale.size_bytes
        if self._stale.doubt:
            host.unknown["stale_bytes"] = self._stale.doubt

    def _locate(self, server: Process) -> None:
        now = time.monotonic()
        settled = now - self._located_at < RELOCATE_SECONDS and server.age > RELOCATE_SECONDS
        if self._followed and self._followed[0] == server.key and settled:
            return
        self._located_at = now
        followed = (server.key, procfs.read_file(procfs.path(server.pid, "cgroup")))
        # An exiting process has left its cgroup, whose count of kills is about to be needed.
        if (followed == self._followed and self._cgroup) or not procfs.argv(server.pid):
            return
        if self._cgroup:
            self._cgroup.close()
        self._followed, self._cgroup = followed, find_cgroup(server.pid)
        self._shm_is_ours, self._stale_sought_at = procfs.shares_our_mount(server.pid, SHM), -math.inf
        if procfs.may_inspect(server.pid):
            self._shm = procfs.path(server.pid, f"root{SHM}")
        else:
            self._shm = SHM if self._shm_is_ours else None

    def _why_unknown(self, name: str, host: HostState) -> str:
        if name == "shared_bytes":
            return "the kernel doesn't split a process's memory by kind"
        if name.startswith(("shm", "stale")):
            return f"vLLM has no {SHM}" if self._shm else f"vLLM's {SHM} {NO_ACCESS}"
        if self._cgroup is None:
            return f"vLLM's cgroup {NO_ACCESS}"
        if name == "cgroup_limit_bytes" and host.cgroup_used_bytes is not None:
            return "no limit is set"
        return "the kernel doesn't count it for vLLM's cgroup"

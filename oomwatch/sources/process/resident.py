"""The resident memory of vLLM's processes, by kind, and its total."""

from oomwatch.records.machine import HostProcess, HostState
from oomwatch.sources.process import procfs
from oomwatch.sources.process.tree import Tree

# Enough for an engine and a worker on each of eight GPUs, and their API servers. Compilers come by the hundred.
MOST_PROCESSES = 24


class ResidentMemory:
    def __init__(self) -> None:
        # By PID and resident size. A process whose size hasn't changed is not read again.
        self._kinds: dict[tuple[int, int], tuple[int, ...]] = {}

    def fill(self, host: HostState, tree: Tree, machine_shared_bytes: int | None) -> None:
        """Add the processes and their totals to `host`, which already has the figures of the cgroup and /dev/shm."""
        sizes = [(pid, entry.resident_bytes) for pid, entry in tree.entries.items() if entry.resident_bytes]
        self._kinds = {key: self._kinds.get(key) or procfs.resident_by_kind(key[0]) for key in sizes}
        processes = [
            HostProcess(pid, tree.members[pid].name, *kinds) for (pid, _), kinds in self._kinds.items() if kinds
        ]
        if not processes:
            # gVisor gives only the sum.
            host.tree_bytes = sum(size for _, size in sizes)
            return
        processes.sort(key=lambda each: -(each.anonymous_bytes or 0) - (each.shared_bytes or 0))
        host.processes = processes[:MOST_PROCESSES]
        shared = [each.shared_bytes or 0 for each in processes]
        host.shared_bytes = _shared_once(shared, host.shm_used_bytes, machine_shared_bytes)
        host.tree_bytes = host.shared_bytes + sum(each.anonymous_bytes or 0 for each in processes)
        # Forked processes share anonymous pages too, which only the cgroup counts once.
        host.tree_bytes = min(host.tree_bytes, host.cgroup_unreclaimable_bytes or host.tree_bytes)


def _shared_once(sizes: list[int], shm_used_bytes: int | None, machine_shared_bytes: int | None) -> int:
    """Return the shared memory of processes that may map the same segments.

    Together they can't map more of /dev/shm than it holds. What one maps beyond that is its own, such as pinned memory.
    """
    total = sum(sizes)
    if shm_used_bytes is not None:
        total = min(total, shm_used_bytes + sum(max(0, size - shm_used_bytes) for size in sizes))
    return max(*sizes, min(total, machine_shared_bytes or total))

"""Who owns each process on a GPU, and how much of the GPU's use each owner has."""

import time
from dataclasses import dataclass

from oomwatch.engine.processes import display_name
from oomwatch.records.machine import GpuProcess, GpuState, Owner
from oomwatch.records.units import MIB
from oomwatch.sources.nvml.driver import Holder
from oomwatch.sources.process import procfs
from oomwatch.sources.process.ancestry import is_orphan, is_ray, lineage, server_in
from oomwatch.sources.process.discovery import in_pod
from oomwatch.sources.process.table import Entry
from oomwatch.sources.target import Target

# A process can take a title or lose its parent, so it is placed again now and then.
PLACEMENT_SECONDS = 5
MAX_REMEMBERED = 4096
# Less than any CUDA context that vLLM makes.
NEGLIGIBLE_BYTES = 128 * MIB


@dataclass(frozen=True, slots=True)
class Placement:
    owner: Owner
    name: str | None = None
    # The process's own PID, where the driver gave one of its threads.
    pid: int | None = None
    other_server: bool = False
    # That server is in another container.
    rival: bool = False


class Owners:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Older drivers give a container the host's PIDs, which there may be those of unrelated processes.
        self.pids_are_ours = procfs.sees_host_pids()
        self._placed: dict[int, tuple[float, object, Placement]] = {}

    def place(self, pid: int) -> Placement:
        now, target = time.monotonic(), self._target
        situation = (target.server, target.departure, target.just_departed(), target.answering, self.pids_are_ours)
        placed_at, placed_in, placement = self._placed.get(pid, (0.0, None, None))
        if placement is None or placed_in != situation or now - placed_at > PLACEMENT_SECONDS:
            if len(self._placed) > MAX_REMEMBERED:
                self._placed.clear()
            placement = self._place(pid, placement)
            self._placed[pid] = (now, situation, placement)
        return placement

    def processes(self, holders: list[Holder]) -> list[GpuProcess]:
        """A process may be in several of the driver's lists, each time with its whole use."""
        sizes: dict[int, int | None] = {}
        for pid, used in holders:
            sizes[pid] = sizes.get(pid) if used is None else max(used, sizes.get(pid) or 0)
        self.pids_are_ours = self.pids_are_ours or any(self.place(pid).owner == "vllm" for pid in sizes)
        processes = []
        for pid, used in sizes.items():
            placement = self.place(pid)
            # A driver that lists a thread in place of its process gives it 0 bytes, which is no figure.
            size = None if placement.pid and not used else used
            processes.append(
                GpuProcess(placement.pid or pid, placement.owner, placement.name, size, placement.other_server)
            )
        return processes

    def has_rival(self, processes: list[GpuProcess]) -> bool:
        return any(each.owner == "other" and self.place(each.pid).rival for each in processes)

    def _place(self, listed_pid: int, before: Placement | None) -> Placement:
        pid = procfs.thread_group(listed_pid)
        line = lineage(pid)
        if not line:
            still_ours = before and before.owner == "vllm" and (self._target.server or self._target.just_departed())
            return before if before and still_ours else Placement("unknown")
        owner = self._owner(line)
        is_vllm = any(entry.is_vllm for entry in line)
        if owner == "other" and not (self.pids_are_ours or is_vllm or _uses_a_gpu(pid)):
            return Placement("unknown")
        name, other_server = display_name(line[0].argv, line[0].name), owner == "other" and is_vllm
        rival = other_server and not procfs.shares_our_network(pid)
        return Placement(owner, name, pid if pid != listed_pid else None, other_server, rival)

    def _owner(self, line: list[Entry]) -> Owner:
        server, departure = self._target.server, self._target.departure
        keys = {entry.key for entry in line}
        if departure and keys & departure.members:
            return "vllm" if self._target.just_departed() else "leftover"
        if server and (server.pid, server.start) in keys:
            return "vllm"
        if is_orphan(line):
            return "leftover"
        its_server = server_in(line)
        if its_server is None:
            # An unseen server's engine may have no title.
            unseen = server is None and self._target.answering and departure is None
            return "unknown" if unseen or line[0].titled else "other"
        if is_ray(its_server):
            return "unknown"
        # With no server of our own yet, this one may be about to be found.
        ran_beside_ours = departure is not None and its_server.start < departure.ticks
        in_another_pod = in_pod() and not procfs.shares_our_network(its_server.pid)
        return "other" if server or ran_beside_ours or in_another_pod else "unknown"


def _uses_a_gpu(pid: int) -> bool:
    return any(path.startswith("/dev/nvidia") for path in procfs.open_files(pid))


def split_use(state: GpuState, *, vllm_is_visible: bool) -> None:
    """Fill in the shares of `used_bytes` that the process list proves.

    `vllm_is_visible`: if vLLM were on this GPU, it would be in the list and be recognised.
    """
    ours = [each.used_bytes for each in state.processes if each.owner == "vllm"]
    others = [each.used_bytes for each in state.processes if each.owner in ("other", "leftover")]
    vllm_bytes, other_bytes = (sum(size or 0 for size in sizes) for sizes in (ours, others))
    rest = None if state.used_bytes is None else max(0, state.used_bytes - vllm_bytes - other_bytes)
    unplaced = any(each.owner == "unknown" for each in state.processes)
    all_told = not unplaced and (vllm_is_visible or (rest is not None and rest < NEGLIGIBLE_BYTES))
    if None not in ours and (ours or all_told):
        state.vllm_bytes = vllm_bytes
    if None not in others and (others or state.vllm_bytes is not None):
        state.other_bytes = other_bytes
    if state.vllm_bytes is not None or state.other_bytes is not None:
        state.unattributed_bytes = rest
    if None in ours or None in others:
        state.note = state.note or "the driver gives no figure for the memory of each process"
    elif state.vllm_bytes is None:
        state.note = state.note or "vLLM's processes can't be recognised in the driver's list (common in containers)"

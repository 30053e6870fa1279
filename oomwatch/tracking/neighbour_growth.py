"""Telling a neighbour that grows from a second server that starts."""

from oomwatch.records.case import Trend
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB
from oomwatch.tracking.trends import CREEP_WINDOWS, Series

ALL_WINDOWS = (60, *CREEP_WINDOWS)
# A server's start rises in steps for some minutes, and then stops. It fills none of these windows.
LONG_WINDOWS = CREEP_WINDOWS[1:]
# vLLM's default takes 90% of a GPU or more. One that holds less than this has left room on purpose.
SHARING_BELOW = 0.85
# As in the neighbour alert: more use than this that no listed process holds is another container's.
HIDDEN_NEIGHBOUR_BYTES = GIB


def neighbour_bytes(gpu: GpuState) -> int | None:
    """Return what other processes hold, whether or not the driver lists them."""
    return None if gpu.other_bytes is None else gpu.other_bytes + _hidden_bytes(gpu)


def _hidden_bytes(gpu: GpuState) -> int:
    unlisted = gpu.unattributed_bytes or 0
    return unlisted if gpu.vllm_bytes and unlisted > HIDDEN_NEIGHBOUR_BYTES else 0


class NeighbourGrowth:
    """The other processes on one GPU."""

    def __init__(self) -> None:
        self._all = Series()
        # Those that are known to be no vLLM server.
        self._programs = Series()
        self._sharing = False

    def add(self, now: float, gpu: GpuState) -> None:
        if gpu.other_bytes is None:
            return
        servers = sum(process.used_bytes or 0 for process in gpu.processes if process.other_server)
        self._all.add(now, gpu.other_bytes + _hidden_bytes(gpu))
        self._programs.add(now, gpu.other_bytes - servers)
        self._sharing = (gpu.vllm_bytes or 0) < SHARING_BELOW * (gpu.total_bytes or 0)

    def trend(self, gpu: int, now: float, room: int | None) -> Trend | None:
        together = self._all.trend("neighbour", gpu, now, room, LONG_WINDOWS if self._sharing else ALL_WINDOWS)
        return together or self._programs.trend("neighbour", gpu, now, room, ALL_WINDOWS)

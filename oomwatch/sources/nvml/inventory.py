"""The machine's GPUs and what was last read of each. One that fails doesn't stop the rest."""

from dataclasses import dataclass, field
from typing import Any

from pynvml import NVMLError

from oomwatch.records.machine import GpuProcess, GpuState
from oomwatch.sources.nvml.driver import Device, Driver, Holder, explain
from oomwatch.sources.nvml.owners import split_use

# Graphics and MPS lists are read when the use has changed or they were not empty, and every so often anyway.
OTHER_LISTS_EVERY = 5


@dataclass(slots=True, eq=False)
class Gpu:
    device: Device
    watched: bool = False
    used: int | None = None
    error: Any = None
    # The least use since a rise was last acted on.
    floor: int = 0
    lists_processes: bool = False
    # All its processes, and the graphics and MPS clients among them.
    holders: list[Holder] = field(default_factory=list)
    other_holders: list[Holder] = field(default_factory=list)
    used_when_listed: int | None = None
    listings: int = 0
    utilization: float | None = None

    def list_processes(self) -> None:
        changed = self.used != self.used_when_listed or self.used is None
        computing = self.device.holders("Compute")
        if changed or self.other_holders or self.listings % OTHER_LISTS_EVERY == 0:
            self.other_holders = (self.device.holders("Graphics") or []) + (self.device.holders("MPSCompute") or [])
        self.lists_processes, self.holders = computing is not None, (computing or []) + self.other_holders
        self.used_when_listed = self.used
        self.listings += 1

    def state(self, processes: list[GpuProcess], *, vllm_is_visible: bool) -> GpuState:
        device = self.device
        state = GpuState(device.index, device.uuid, device.name, watched=self.watched, note=device.note)
        if self.error:
            state.note = explain(self.error).reason
            return state
        if device.has_memory:
            state.total_bytes, state.used_bytes = device.total_bytes, self.used
        state.utilization, state.processes = self.utilization, processes
        if not self.lists_processes:
            state.note = state.note or "the driver doesn't list this GPU's processes"
        elif self.used != self.used_when_listed:
            state.note = state.note or "this GPU's use has changed since its processes were listed"
        else:
            split_use(state, vllm_is_visible=vllm_is_visible)
        return state


class Inventory:
    def __init__(self) -> None:
        self.driver = Driver()
        self.gpus: list[Gpu] = []
        # By index, the error of each GPU that has never been readable.
        self.unopened: dict[int, Any] = {}

    def enumerate(self) -> None:
        """Find GPUs that are new, have returned or have been partitioned anew."""
        known = {gpu.device.uuid: gpu for gpu in self.gpus}
        found, self.unopened = {}, {}
        for index in range(self.driver.count()):
            try:
                found.update({device.uuid: device for device in self.driver.devices(index)})
            except NVMLError as error:
                self.unopened[index] = error.with_traceback(None)
        gpus = [known.get(uuid) or Gpu(device) for uuid, device in found.items()]
        for gpu in gpus:
            gpu.device = found[gpu.device.uuid]
        answering = {device.index for device in found.values()}
        for uuid, gpu in known.items():
            if uuid not in found and gpu.device.index not in answering:
                gpu.error = self.unopened.pop(gpu.device.index, gpu.error)
                gpus.append(gpu)
        self.gpus = sorted(gpus, key=lambda gpu: gpu.device.index)

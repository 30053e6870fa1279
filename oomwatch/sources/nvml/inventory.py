"""The machine's GPUs and what was last read of each. One that fails doesn't stop the rest."""

from dataclasses import dataclass, field
from typing import Any

from pynvml import NVMLError

from oomwatch.records.machine import GpuProcess, GpuState
from oomwatch.sources.nvml.driver import Device, Driver, Holder, explain
from oomwatch.sources.nvml.owners import Owners, split_use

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
    # None where the driver doesn't tell.
    holders: list[Holder] | None = None
    other_holders: list[Holder] = field(default_factory=list)
    used_when_listed: int | None = None
    listings: int = 0
    utilization: float | None = None


class Inventory:
    def __init__(self) -> None:
        self.driver = Driver()
        self.gpus: list[Gpu] = []
        self.devices: list[Device] = []
        # By index, why a GPU that has never been readable isn't.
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
        self.devices = [gpu.device for gpu in self.gpus]

    def list_processes(self, gpu: Gpu) -> None:
        changed = gpu.used != gpu.used_when_listed or gpu.used is None
        gpu.holders = gpu.device.holders("Compute")
        if changed or gpu.other_holders or gpu.listings % OTHER_LISTS_EVERY == 0:
            gpu.other_holders = (gpu.device.holders("Graphics") or []) + (gpu.device.holders("MPSCompute") or [])
        gpu.used_when_listed = gpu.used
        gpu.listings += 1

    def processes(self, gpu: Gpu, owners: Owners) -> list[GpuProcess]:
        return [] if gpu.error else owners.processes((gpu.holders or []) + gpu.other_holders)

    def state(self, gpu: Gpu, processes: list[GpuProcess], *, vllm_is_visible: bool) -> GpuState:
        device = gpu.device
        state = GpuState(device.index, device.uuid, device.name, watched=gpu.watched, note=device.note)
        if gpu.error:
            state.note = explain(gpu.error).reason
            return state
        if device.has_memory:
            state.total_bytes, state.used_bytes = device.total_bytes, gpu.used
        state.utilization, state.processes = gpu.utilization, processes
        if gpu.holders is None:
            state.note = state.note or "the driver doesn't list this GPU's processes"
        elif gpu.used != gpu.used_when_listed:
            state.note = state.note or "this GPU's use has changed since its processes were listed"
        else:
            split_use(state, vllm_is_visible=vllm_is_visible)
        return state

    def unopened_states(self) -> list[GpuState]:
        return [GpuState(index, watched=False, note=explain(error).reason) for index, error in self.unopened.items()]

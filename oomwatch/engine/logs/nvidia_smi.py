"""The table that `nvidia-smi` prints."""

import re

from oomwatch.engine.logs.line import quote
from oomwatch.records.machine import GpuProcess, GpuState, Owner
from oomwatch.records.units import MIB

_MAX_GPUS, _MAX_PROCESSES = 64, 64
_DEVICE = re.compile(r"\| +(\d{1,2}) +(\S.{0,60}?) +(?:On|Off|WDDM|TCC) +\| +[0-9A-Fa-f]{4,8}:")
_MEMORY = re.compile(r"\| +(\d{1,7})MiB / +(\d{1,7})MiB +\|(?: +(\d{1,3})%)?")
_PROCESS = re.compile(
    r"\| +(\d{1,2}) +(?:(?:N/A|\d+) +){0,2}(\d{1,10}) +(?:C|G|C\+G|M\+C|M) +(\S.{0,80}?) +(?:(\d{1,7})MiB|N/A) +\|"
)
_NOTE = "From a pasted nvidia-smi: its moment is unknown, and its total includes what the driver reserves."


class SmiReader:
    """Of several tables, the last one's figures are kept."""

    def __init__(self) -> None:
        self.gpus: dict[int, GpuState] = {}
        self._awaiting_memory: GpuState | None = None

    def read(self, text: str) -> bool:
        text = text[:300].strip()
        if not text.startswith(("|", "+-")):
            return False
        if (device := _DEVICE.match(text)) and int(device[1]) < _MAX_GPUS:
            gpu = GpuState(int(device[1]), name=quote(device[2]), note=_NOTE)
            self.gpus[gpu.gpu] = self._awaiting_memory = gpu
        elif (memory := _MEMORY.search(text)) and self._awaiting_memory:
            gpu, self._awaiting_memory = self._awaiting_memory, None
            gpu.used_bytes, gpu.total_bytes = int(memory[1]) * MIB, int(memory[2]) * MIB
            gpu.utilization = int(memory[3]) / 100 if memory[3] else None
        elif (process := _PROCESS.match(text)) and int(process[1]) < _MAX_GPUS:
            processes = self.gpus.setdefault(int(process[1]), GpuState(int(process[1]), note=_NOTE)).processes
            used = int(process[4]) * MIB if process[4] else None
            if len(processes) < _MAX_PROCESSES:
                processes.append(GpuProcess(int(process[2]), _owner(process[3]), quote(process[3]), used))
        else:
            return "NVIDIA-SMI" in text or (bool(self.gpus) and text.endswith(("|", "+")))
        return True


def _owner(name: str) -> Owner:
    if "vllm" in name.lower():
        return "vllm"
    return "unknown" if re.search(r"python|ray::|pt_main", name) else "other"

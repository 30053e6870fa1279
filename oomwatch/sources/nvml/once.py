"""One look at the GPUs, for commands that don't watch."""

import queue
import threading
import time

from oomwatch.records.errors import UserError
from oomwatch.records.machine import GpuState
from oomwatch.records.observation import GpuSurvey, Observation
from oomwatch.sources.nvml.source import NvmlSource
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Target

# Without persistence mode, starting NVML takes a second or two for each GPU.
DEADLINE_SECONDS = 20.0


def read_gpus(deadline_seconds: float = DEADLINE_SECONDS) -> list[GpuState]:
    """Every GPU. One that can't be read has a note instead of figures. UserError if none can."""
    results: queue.SimpleQueue[list[GpuState] | Unavailable] = queue.SimpleQueue()

    def keep(observation: Observation) -> None:
        if isinstance(observation, GpuSurvey) and any(gpu.uuid for gpu in observation.gpus):
            results.put(observation.gpus)

    def read() -> None:
        try:
            NvmlSource([], Target(), time.monotonic).poll(keep)
        except Unavailable as trouble:
            results.put(trouble)

    threading.Thread(target=read, name="read-gpus", daemon=True).start()
    try:
        result = results.get(timeout=deadline_seconds)
    except queue.Empty:
        raise UserError(f"NVML gave no answer in {deadline_seconds:g} s") from None
    if isinstance(result, Unavailable):
        raise UserError(result.reason)
    return result

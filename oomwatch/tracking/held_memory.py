"""vLLM's use of one GPU without PyTorch's cache. A leak shows in it, and a staircase doesn't."""

from oomwatch.tracking.probed_run import WorkerRun

# NVML's survey and the probe's report each tell of a change in the cache within about a second.
SETTLE_SECONDS = 3


class HeldMemory:
    def __init__(self) -> None:
        # The cache that no step so far has needed. A leak fills it before NVML moves.
        self.spare_bytes = 0
        self._outside_torch = 0
        self._reserved, self._reserved_at = 0, 0.0

    def read(self, now: float, own_bytes: int | None, worker: WorkerRun) -> int | None:
        """`own_bytes` is vLLM's use as NVML shows it. None until the worker has taken a step."""
        if (report := worker.latest) is None:
            return None
        if report.reserved_bytes != self._reserved:
            self._reserved, self._reserved_at = report.reserved_bytes, now
        elif own_bytes is not None and now - self._reserved_at >= SETTLE_SECONDS:
            self._outside_torch = own_bytes - report.reserved_bytes
        self.spare_bytes = max(0, report.reserved_bytes - report.resident_bytes - worker.working_bytes)
        return report.resident_bytes - worker.encoder_cache_bytes + self._outside_torch

"""When a headless node's load is over. It opens no port, and most releases print no line when it is ready."""

from dataclasses import dataclass

from oomwatch.engine.flags import effective_bool, effective_float
from oomwatch.logs.failures import HEADLESS_QUIET_SECONDS
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.vocabulary import Stage

# The pool fills the budget but for the activations' peak and a margin.
_FULL_SHARE = 0.8
_USUAL_UTILIZATION = 0.9


@dataclass(slots=True)
class HeadlessLoad:
    # The log's stage, whether the load is in its last steps, and since when both are so.
    _progress: tuple[Stage | None, bool] = (None, False)
    _since: float = 0

    def is_over(self, now: float, launch: Launch, stage: Stage | None, gpus: list[GpuState]) -> bool:
        nothing_left = stage == "warmup" or (stage == "kv_alloc" and bool(effective_bool(launch, "--enforce-eager")))
        has_pool = stage not in ("init", "weights") and _holds_pool(launch, gpus)
        # Once so, it stays so: a server that is put to sleep gives its pool back.
        last_steps = self._progress[1] or nothing_left or has_pool
        if (stage, last_steps) != self._progress:
            self._progress, self._since = (stage, last_steps), now
        return last_steps and now - self._since >= HEADLESS_QUIET_SECONDS


def _holds_pool(launch: Launch, gpus: list[GpuState]) -> bool:
    share = _FULL_SHARE * (effective_float(launch, "--gpu-memory-utilization") or _USUAL_UTILIZATION)
    # In a container the driver may not say whose the memory is.
    held = [((gpu.used_bytes or 0) - (gpu.other_bytes or 0), gpu.total_bytes) for gpu in gpus]
    return any(total and size >= share * total for size, total in held)

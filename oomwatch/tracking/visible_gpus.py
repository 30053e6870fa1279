"""Which of a machine's GPUs a launch can see, and how many of them it could use."""

import re

from oomwatch.engine.placement import gpu_count
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState

# A GPU is idle while the rest of it would hold a server at utilization 0.9.
IDLE_SHARE = 0.1
_GPU_ID = re.compile(r"[0-9]{1,2}|(?:GPU|MIG)-[0-9a-f][0-9a-f-]*", re.IGNORECASE)


def visible_gpus(launch: Launch, machine: list[GpuState]) -> list[GpuState | None]:
    """The GPUs in CUDA's order. None stands for one that the launch names and `machine` lacks."""
    by_index = {str(gpu.gpu): gpu for gpu in sorted(machine, key=lambda gpu: gpu.gpu)}
    visible: list[GpuState | None] = list(by_index.values())
    container = _ids(launch, "NVIDIA_VISIBLE_DEVICES")
    # A list no longer than the container's was taken inside it. A container numbers its GPUs from 0.
    if 0 < len(container) < len(machine):
        visible = [_named(gpu_id, by_index) for gpu_id in container]
        by_index = {str(index): gpu for index, gpu in enumerate(visible) if gpu}
    return [_named(gpu_id, by_index) for gpu_id in _ids(launch, "CUDA_VISIBLE_DEVICES")] or visible


def usable_gpus(launch: Launch, machine: list[GpuState]) -> int | None:
    """The number of vLLM's own GPUs, and of the idle ones that it can see. None where nothing lists them."""
    visible = sorted(visible_gpus(launch, machine), key=lambda gpu: gpu is not None and not gpu.watched)
    own = gpu_count(launch)
    return own + sum(gpu is None or _is_idle(gpu) for gpu in visible[own:]) if visible else None


def _is_idle(gpu: GpuState) -> bool:
    return gpu.used_bytes is not None and gpu.used_bytes <= IDLE_SHARE * (gpu.total_bytes or 0)


def _ids(launch: Launch, variable: str) -> list[str]:
    ids = [gpu_id.strip() for gpu_id in launch.env.get(variable, "").split(",")]
    return list(dict.fromkeys(ids)) if all(map(_GPU_ID.fullmatch, ids)) else []


def _named(gpu_id: str, by_index: dict[str, GpuState]) -> GpuState | None:
    by_uuid = (gpu for gpu in by_index.values() if (gpu.uuid or "").lower().startswith(gpu_id.lower()))
    return by_index.get(gpu_id) or next(by_uuid, None)

"""The model of one node's RAM and /dev/shm."""

from dataclasses import dataclass

from oomwatch.engine import releases
from oomwatch.engine.host_buffers import QUEUE_BYTES, host_buffers
from oomwatch.engine.placement import node_gpu_count, pipeline_parallel, tensor_parallel
from oomwatch.engine.version import NEWEST, parse_version
from oomwatch.records.launch import Launch
from oomwatch.records.plan import HostNeeds
from oomwatch.records.units import GIB, MIB

# For each worker, and for the API server. The least is about what importing PyTorch and vLLM takes. The usual is what
# workers held beside their buffer in vllm-project/vllm#48436.
_LEAST_PROCESS_BYTES, _USUAL_PROCESS_BYTES = 512 * MIB, 3 * GIB


@dataclass(frozen=True, slots=True)
class Host:
    """What a node, or a container on it, allows. None is unknown."""

    ram_bytes: int | None = None
    shm_bytes: int | None = None
    # By how much a measured server's RAM differed from the model's figure.
    correction_bytes: int = 0


def host_needs(launch: Launch, host: Host) -> HostNeeds:
    gpus, buffers = node_gpu_count(launch), host_buffers(launch)
    in_shm = sum(buffer.size_bytes for buffer in buffers if buffer.in_shm)
    # One worker runs inside its engine. Several have a queue each, and the engine has one more.
    queues = gpus + 1 if tensor_parallel(launch) * pipeline_parallel(launch) > 1 else 0
    # A queue's pages are taken only as they are used, so vLLM's check wants room for just one.
    checked = queues > 0 and (parse_version(launch.version) or NEWEST) in releases.CHECKS_SHM
    shm = in_shm + queues * QUEUE_BYTES
    least_ram = sum(buffer.size_bytes for buffer in buffers) + (gpus + 1) * _LEAST_PROCESS_BYTES
    ram = sum(buffer.most_bytes for buffer in buffers) + (gpus + 1) * _USUAL_PROCESS_BYTES + host.correction_bytes
    ram_limit, shm_limit = ram if host.ram_bytes is None else host.ram_bytes, host.shm_bytes
    # The processes' usual size is a rough figure, so alone it decides nothing.
    decides = least_ram > ram_limit or any(buffer.is_asked_for(launch) for buffer in buffers)
    return HostNeeds(
        least_ram_bytes=least_ram,
        ram_bytes=ram,
        ram_limit_bytes=host.ram_bytes,
        least_shm_bytes=max(in_shm, QUEUE_BYTES * checked),
        shm_bytes=shm,
        shm_limit_bytes=shm_limit,
        ram_short_bytes=max(0, ram - ram_limit) if decides else 0,
        shm_short_bytes=0 if shm_limit is None else max(0, shm - shm_limit),
    )

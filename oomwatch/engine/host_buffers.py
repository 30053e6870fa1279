"""What vLLM sets aside in one node's RAM and /dev/shm because its flags say so."""

import json
import math
from dataclasses import dataclass

from oomwatch.engine import releases
from oomwatch.engine.flags import effective, effective_float, effective_mapping
from oomwatch.engine.placement import node_gpu_count, pipeline_parallel, tensor_parallel
from oomwatch.engine.version import NEWEST, engine_of, parse_version
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.records.units import GIB, MIB

KV_OFFLOAD, CONNECTOR, WEIGHT_OFFLOAD, SWAP = (
    "--kv-offloading-size",
    "--kv-transfer-config",
    "--cpu-offload-gb",
    "--swap-space",
)
LMCACHE = "LMCACHE_MAX_LOCAL_CPU_SIZE"
# Each worker answers through a ring of ten chunks of 24 MiB in /dev/shm (`MessageQueue` in shm_broadcast.py).
QUEUE_BYTES = 240 * MIB
_EXTRA, _SIZE = "kv_connector_extra_config", "cpu_bytes_to_use"


@dataclass(frozen=True, slots=True)
class HostBuffer:
    # The flag or the variable that sizes it.
    flag: str
    size_bytes: int
    # It is pinned through PyTorch, which rounds each tensor up to a power of two: vllm-project/vllm#53042, #56410.
    rounded: bool = False
    in_shm: bool = False

    @property
    def most_bytes(self) -> int:
        return self.size_bytes * (2 if self.rounded else 1)

    @property
    def holds_kv(self) -> bool:
        return self.flag in (KV_OFFLOAD, CONNECTOR, LMCACHE)

    def is_asked_for(self, launch: Launch) -> bool:
        return self.flag in launch.flags or self.flag in launch.env


def host_buffers(launch: Launch) -> list[HostBuffer]:
    """Return the buffers of one node."""
    gpus = node_gpu_count(launch)
    flags = [WEIGHT_OFFLOAD, SWAP] if engine_of(launch) == "V0" and launch.platform != "cpu" else [WEIGHT_OFFLOAD]
    buffers = [HostBuffer(flag, _bytes(effective_float(launch, flag), GIB * gpus), rounded=True) for flag in flags]
    return [buffer for buffer in (_kv_buffer(launch, gpus), *buffers) if buffer and buffer.size_bytes]


def resized(launch: Launch, buffer: HostBuffer, share: float) -> Change:
    """Return the change that leaves at most this share of a KV buffer, in whole GiB. Less than one is no buffer."""
    if buffer.flag != CONNECTOR:
        present = float(launch.env.get(buffer.flag) or effective(launch, buffer.flag) or 0)
        name, size = f"env:{LMCACHE}" if buffer.flag == LMCACHE else KV_OFFLOAD, math.floor(present * share)
        shown = int(present) if present.is_integer() else present
        if size > 0:
            return Change(name, shown, size, "down")
        if buffer.flag == KV_OFFLOAD:
            return Change(name, shown, None, "unset")
        # Without the variable, LMCache would take its default.
        return Change(CONNECTOR, effective(launch, CONNECTOR), None, "unset")
    config, present_text = effective_mapping(launch, CONNECTOR), effective(launch, CONNECTOR)
    size = math.floor(_bytes(config[_EXTRA][_SIZE]) * share / GIB) * GIB
    text = json.dumps(config | {_EXTRA: config[_EXTRA] | {_SIZE: size}})
    return Change(CONNECTOR, present_text, text, "set") if size > 0 else Change(CONNECTOR, present_text, None, "unset")


def _kv_buffer(launch: Launch, gpus: int) -> HostBuffer | None:
    version, config = parse_version(launch.version) or NEWEST, effective_mapping(launch, CONNECTOR)
    extra = config[_EXTRA] if isinstance(config.get(_EXTRA), dict) else {}
    # The size is that of one engine, shared out among its ranks.
    engines = gpus / (tensor_parallel(launch) * pipeline_parallel(launch))
    if gibibytes := effective_float(launch, KV_OFFLOAD):
        flag, size = KV_OFFLOAD, _bytes(gibibytes, GIB * engines)
        if effective(launch, "--kv-offloading-backend") == "lmcache":
            return None if version in releases.LMCACHE_IN_ITS_OWN_SERVER else HostBuffer(flag, size)
        simple = launch.env.get("VLLM_USE_SIMPLE_KV_OFFLOAD") == "1"
    elif config.get("kv_connector") in ("OffloadingConnector", "SimpleCPUOffloadConnector"):
        flag, size = CONNECTOR, _bytes(extra.get(_SIZE), engines)
        simple = config["kv_connector"] != "OffloadingConnector"
    elif config.get("kv_connector") in ("LMCacheConnector", "LMCacheConnectorV1"):
        # Each worker has a buffer of this many GiB.
        return HostBuffer(LMCACHE, _bytes(launch.env.get(LMCACHE), GIB * gpus))
    else:
        return None
    if simple:
        return HostBuffer(flag, size)
    tiered = extra.get("spec_name") == "TieringOffloadingSpec"
    in_shm = tiered or (version in releases.OFFLOADS_KV_TO_SHM and launch.platform != "rocm")
    return HostBuffer(flag, size, rounded=not in_shm, in_shm=in_shm)


def _bytes(value: object, times: float = 1) -> int:
    """Return 0 for what is no size. vLLM takes a number in JSON also as text."""
    try:
        return max(0, int(float(str(value)) * times))
    except (ValueError, OverflowError):
        return 0

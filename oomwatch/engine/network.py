"""The buffers through which vLLM's ranks and servers talk. They are its own memory, but outside PyTorch's figures."""

from oomwatch.engine.flags import effective, effective_bool
from oomwatch.engine.placement import data_parallel, gpu_count
from oomwatch.engine.replica import replica_of
from oomwatch.records.launch import Launch
from oomwatch.records.units import GIB

# NCCL's communicators come before vLLM's first look at the free memory. The most that was reported is 8.76 GiB
# (vllm-project/vllm#45517).
_MOST_BEFORE_WEIGHTS_BYTES = 9 * GIB
# Later buffers grow with the experts and the batch, so only a guess bounds them: DeepEP's low-latency ones take about
# 8 bytes for each expert, token and hidden unit, which is 14 GiB for DeepSeek-V3 with 1,024 tokens.
_MOST_SHARE = 0.25
# These connectors move the KV cache from GPU to GPU.
_CONNECTORS = ("Nixl", "Nccl", "Mooncake", "MoRI")


def network_libraries(launch: Launch) -> list[str]:
    """Return the names of what may hold large buffers on each GPU. NCCL within one node doesn't."""
    backend, transfer = effective(launch, "--all2all-backend") or "", effective(launch, "--kv-transfer-config") or ""
    spreads_experts = effective_bool(launch, "--enable-expert-parallel") and data_parallel(launch) > 1
    names = {
        "NCCL": replica_of(launch) is not None,
        "DeepEP" if backend.startswith("deepep") else "expert parallelism": bool(spreads_experts or backend),
        "NIXL" if "Nixl" in transfer else "the KV connector": any(name in transfer for name in _CONNECTORS),
    }
    return [name for name, is_used in names.items() if is_used]


def most_network_bytes(launch: Launch, total_bytes: int, before_weights: bool = False) -> int:
    """Return how much outside PyTorch may be such buffers, so that its size alone shows no neighbour."""
    most = int(_MOST_SHARE * total_bytes) if network_libraries(launch) else 0
    if not before_weights:
        return most
    has_communicators = gpu_count(launch) > 1 or replica_of(launch) is not None
    return min(most, _MOST_BEFORE_WEIGHTS_BYTES) if has_communicators else 0

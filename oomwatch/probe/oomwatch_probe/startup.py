"""Who a worker is, and what it measured while starting. A figure that its version doesn't keep is left out."""

from __future__ import annotations

import os
from typing import Any

from .gpu import Gpu
from .link import Message


def find(owner: Any, path: str) -> Any:
    """Return the attribute at a dotted path, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def identity(worker: Any, gpu: Gpu) -> Message:
    # The engines of a dense model all have rank 0, and differ only in their index.
    engine = find(worker, "parallel_config.data_parallel_index") or find(worker, "parallel_config.data_parallel_rank")
    return {"pid": os.getpid(), "rank": worker.rank, "engine": engine or 0, "device": gpu.index, "uuid": gpu.uuid}


def startup_memory(worker: Any, gpu: Gpu, graph_bytes: int | None) -> Message:
    figures = {
        "total_bytes": find(worker, "init_snapshot.total_memory") or gpu.total_bytes,
        "free_at_start_bytes": find(worker, "init_snapshot.free_memory") or find(worker, "init_gpu_memory"),
        "requested_bytes": find(worker, "requested_memory"),
        "weights_bytes": find(worker, "model_runner.model_memory_usage"),
        "non_torch_bytes": find(worker, "non_torch_memory"),
        "activation_bytes": find(worker, "peak_activation_memory"),
        "cuda_graph_estimate_bytes": find(worker, "cudagraph_memory_estimate") or None,
        "cuda_graph_bytes": graph_bytes,
        "kv_pool_bytes": find(worker, "cache_config.kv_cache_memory_bytes")
        or find(worker, "available_kv_cache_memory_bytes"),
    }
    if (consumed := find(worker, "total_consumed")) is not None:
        # Later versions keep two sums in place of their parts.
        figures["non_torch_bytes"] = max(0, consumed - figures["weights_bytes"])
        if os.environ.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") != "0":
            figures["activation_bytes"] -= figures["cuda_graph_estimate_bytes"] or 0
    pool = find(worker, "model_runner.extensible_kv_cache")
    if pool is not None:
        figures["provisional_pool_bytes"] = figures["kv_pool_bytes"]
        figures["kv_pool_bytes"] = worker.cache_config.num_gpu_blocks * pool.bytes_per_block
        figures["transient_bytes"] = max(pool.reserved_headroom_bytes, find(pool, "torch_reserve_growth_bytes") or 0)
    known = {name: int(value) for name, value in figures.items() if value is not None}
    return {**known, "pool_committed": pool is not None}

"""How much of a GPU other processes held, from the figures in PyTorch's out-of-memory message."""

from oomwatch.records.failure import Allocation
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB
from oomwatch.records.vocabulary import Basis

# A CUDA and NCCL context, or a desktop, holds up to about this much. More is a neighbour.
CONTEXT_OR_DESKTOP_BYTES = 3 * GIB
# Beyond that, NCCL buffers and CUDA graphs have been seen to take up to this share of a GPU outside PyTorch.
_NON_TORCH_SHARE = 0.06


def used_bytes(allocation: Allocation) -> int | None:
    if not allocation.total_bytes or allocation.free_bytes is None:
        return None
    return max(0, allocation.total_bytes - allocation.free_bytes)


def torch_bytes(allocation: Allocation) -> int | None:
    if allocation.torch_allocated_bytes is None:
        return None
    return allocation.torch_allocated_bytes + (allocation.torch_unallocated_bytes or 0)


def beyond_own_overhead(non_torch_bytes: int, total_bytes: int) -> bool:
    return non_torch_bytes > CONTEXT_OR_DESKTOP_BYTES + _NON_TORCH_SHARE * total_bytes


def others_in(
    allocation: Allocation, context_bytes: int, pool_apart: int | None = 0, network_bytes: int = 0
) -> tuple[int, Basis] | None:
    """What wasn't the failing process's. None where its own memory outside PyTorch could explain the rest.

    `pool_apart` is an extensible pool, which is in none of PyTorch's figures; None where its size is unknown.
    `network_bytes` is the most that vLLM's own network buffers may hold.
    """
    used, in_torch = used_bytes(allocation), torch_bytes(allocation)
    if used is None or (pool_apart is None and allocation.process_bytes is None and allocation.allowed_bytes):
        return None
    in_torch = in_torch and in_torch + (pool_apart or 0)
    own = _own_bytes(allocation, in_torch, network_bytes)
    if own is not None:
        return max(0, used - own), "measured"
    if in_torch is None:
        # The message is cut short. Whichever listed process is vLLM, the others hold at least this.
        sizes = sorted(size for _, size in allocation.listed_processes if size <= used)
        return (sum(sizes[:-1]), "estimated") if len(sizes) > 1 else None
    listed = sum(size for _, size in allocation.listed_processes if size <= used)
    if 0 < listed <= used - in_torch:
        return listed, "measured"
    if beyond_own_overhead(used - in_torch, allocation.total_bytes or 0) and used - in_torch > network_bytes:
        return used - in_torch - context_bytes, "estimated"
    return None


def other_ranks_bytes(allocation: Allocation, gpu: GpuState | None) -> int:
    """Return what the message lists for vLLM's other processes, such as a rank's context on its peer's GPU."""
    own = {process.pid for process in gpu.processes if process.owner == "vllm"} if gpu else set()
    sizes = sorted(size for pid, size in allocation.listed_processes if pid in own)
    # The failing process lists itself where the message doesn't give its size apart.
    return sum(sizes if allocation.process_bytes else sizes[:-1])


def _own_bytes(allocation: Allocation, in_torch: int | None, network_bytes: int) -> int | None:
    """In a container the failing process lists itself under a host PID: it is the closest to what PyTorch holds."""
    total = allocation.total_bytes or 0
    if allocation.process_bytes is not None and 0 < allocation.process_bytes <= total:  # WSL prints 2^64
        return allocation.process_bytes
    if in_torch is None:
        return None
    sizes = [size for _, size in allocation.listed_processes if size <= total]
    plausible_excess = CONTEXT_OR_DESKTOP_BYTES + 2 * _NON_TORCH_SHARE * total + network_bytes
    own = min((size for size in sizes if size >= 0.99 * in_torch), default=None)
    if own is None and sizes and in_torch + sum(sizes) > total:
        return max(sizes)  # memory released by sleep mode still counts as allocated by PyTorch
    return own if own is not None and own - in_torch <= plausible_excess else None

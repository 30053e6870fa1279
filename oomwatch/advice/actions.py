"""Changes outside vLLM's flags: the allocator, the neighbours, the host and the clients."""

import math

from oomwatch.advice.sentences import listing
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import GIB, MIB, format_bytes

# PyTorch reads the first name on ROCm too, and still reads it now that the last exists.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments:True"
_STRANDED_BYTES_WORTH_A_FIX = 256 * MIB
_NEIGHBOUR_BYTES_WORTH_A_FIX = GIB // 2


def breaks_with_expandable_segments(ctx: FailureContext) -> bool:
    # Sleep mode keeps the weights and the pool in private pools, far larger than any graphs'.
    sleeps = (
        ctx.allocation.private_pool_bytes and ctx.allocation.torch_allocated_bytes and not has_graphs(ctx.allocation)
    )
    sleeps = sleeps or ctx.point.work == "wake_up" or any("cumem" in frame.file for frame in ctx.failure.frames)
    return bool(sleeps or ctx.switch("--enable-sleep-mode") or ctx.text("--kv-transfer-config"))


def expandable_segments(ctx: FailureContext) -> Fix | None:
    stranded, env = ctx.allocation.torch_unallocated_bytes or 0, ctx.launch.env
    if stranded < max(ctx.shortfall or 0, _STRANDED_BYTES_WORTH_A_FIX) or breaks_with_expandable_segments(ctx):
        return None
    name = next((name for name in _ALLOCATOR_VARIABLES if name in env), _ALLOCATOR_VARIABLES[0])
    present = env.get(name)
    if _EXPANDABLE in (present or "") or "cudaMallocAsync" in (present or ""):
        return None
    kept = [option for option in (present or "").split(",") if option and "expandable_segments" not in option]
    return Fix(
        [Change(f"env:{name}", present, ",".join([*kept, _EXPANDABLE]), "set")],
        f"lets PyTorch reuse the {format_bytes(stranded)} that it held in pieces",
        "none, but vLLM won't start with it beside sleep mode or a KV connector",
    )


def free_gpu(ctx: FailureContext) -> Fix:
    others = ctx.ledger.other_processes_bytes
    if others and others >= _NEIGHBOUR_BYTES_WORTH_A_FIX:
        why = f"stopping {_holders(ctx, others)}, or moving vLLM to another GPU, frees {format_bytes(others)}"
    else:
        why = "run nvidia-smi on the host, and stop what else holds memory on this GPU or move vLLM to another"
    return Fix([Change("action:free_gpu")], why, "none to vLLM")


def _holders(ctx: FailureContext, held: int) -> str:
    """By PID, where up to three processes hold nearly all of it."""
    named = [process for process in ctx.neighbours[:3] if (process.used_bytes or 0) > held / 20]
    if sum(process.used_bytes or 0 for process in named) < 0.9 * held:
        return "the other processes"
    return f"PID{'s' * (len(named) > 1)} {listing([str(process.pid) for process in named])}"


def free_gpu_if_enough(ctx: FailureContext) -> Fix | None:
    """For a small neighbour that isn't the cause, but whose memory would have done; or for one that can't be seen."""
    others = ctx.ledger.other_processes_bytes or 0
    unseen = ctx.total is None and ctx.point.stage in ("weights", "kv_alloc")
    return free_gpu(ctx) if unseen or others >= max(_NEIGHBOUR_BYTES_WORTH_A_FIX, ctx.shortfall or 0) else None


def limit_requests(why: str, cost: str = "some requests wait in the client, or are refused") -> Fix:
    return Fix([Change("action:limit_requests")], why, cost)


def host_limit(ctx: FailureContext) -> int | None:
    host = ctx.case.host
    return ctx.failure.figures.host_limit_bytes or (host.cgroup_limit_bytes if host else None)


def more_host_memory(ctx: FailureContext) -> Fix:
    limit = host_limit(ctx)
    if limit is None:
        why = "raise the container's or the process's memory limit, or take a host with more RAM"
        return Fix([Change("action:raise_host_memory")], why, "host RAM")
    # The true peak is unknown: the limit cut it off.
    new = math.ceil(1.5 * limit / GIB) * GIB
    why = f"{format_bytes(limit)} weren't enough; try {format_bytes(new)}, then trim to the peak that oomwatch shows"
    return Fix([Change("action:raise_host_memory")], why, f"{format_bytes(new - limit)} more host RAM")

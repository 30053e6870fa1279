"""`host_memory`: host RAM, or its limit."""

import math
import re

from oomwatch.advice import avoid
from oomwatch.advice.actions import host_limit, limit_requests, more_host_memory
from oomwatch.advice.headroom import shrink_pool, smaller_pool_fix
from oomwatch.advice.pool import pool_of
from oomwatch.advice.resize import smaller
from oomwatch.advice.sentences import needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.flags import effective_float
from oomwatch.engine.frames import has_function, in_file
from oomwatch.memory.failure_context import UTILIZATION, FailureContext
from oomwatch.memory.failure_point import is_cpu_refusal, says
from oomwatch.memory.model_size import gpu_count
from oomwatch.records.incident import Change, Fix, Gap
from oomwatch.records.units import GIB, format_bytes
from oomwatch.records.vocabulary import Confidence

HOST_HEADLINE = "Out of host memory"
_SWAP = "--swap-space"
_FOR_SWAP = "the swap space"
_OFFLOADING = re.compile(r"offload|cumem\.py:sleep$")
# The rest is for activations and the API server.
_FREE_SHARE_TAKEN = 0.8
_NOT_THE_GPU = "it is the host's RAM that ran out, not the GPU's"


def host_memory(ctx: FailureContext) -> Verdict | None:
    if _is_bare_bad_alloc(ctx):
        doubt = (
            "Native code threw std::bad_alloc, with no size and no sign of serving. Linux answers a lack of RAM with an"
            " OOM kill instead, so suspect libraries built for another PyTorch, or a limit on address space."
        )
        gap = Gap("Whether host RAM was short", "watch `free -m` during the start, and check `ulimit -v`")
        return Verdict("not_memory", "low", [doubt], gaps=[gap], headline="vLLM failed")
    finding = _finding(ctx)
    if finding is None:
        return None
    sentence, confidence = finding
    more, swap = more_host_memory(ctx), _less_swap(ctx)
    fixes = [swap, more] if _is_about_swap(ctx) else [more, swap]
    if ctx.on_cpu:
        fixes.insert(0 if ctx.point.serving is False else 1, _smaller_cpu_pool(ctx))
    elif ctx.failure.kind == "gpu_allocation" and ctx.point.stage != "weights":
        fixes.insert(1, shrink_pool(ctx))
    if ctx.point.serving is not False:
        fixes.append(limit_requests("queued requests, their images and their logprobs are all held in host RAM"))
    tempting = [] if ctx.failure.kind == "gpu_allocation" else avoid.when_it_is_not_the_gpu(ctx, _NOT_THE_GPU)
    unseen = Gap("The host's memory and its limit", "add the output of `kubectl describe pod` or `dmesg` to the log")
    gaps = [None if host_limit(ctx) or ctx.case.host else unseen]
    summary = [sentence, _use(ctx), _offloaded(ctx)]
    return Verdict("host_memory", confidence, summary, fixes, tempting, gaps, headline=HOST_HEADLINE)


def at_host_limit(ctx: FailureContext) -> bool:
    host = ctx.case.host
    if host is None:
        return False
    # The cgroup's own figure includes page cache, which the kernel gives back.
    at_limit = host.cgroup_limit_bytes and (host.tree_bytes or 0) > 0.9 * host.cgroup_limit_bytes
    exhausted = host.total_bytes and host.available_bytes is not None and host.available_bytes < 0.02 * host.total_bytes
    return bool(at_limit or exhausted)


def _is_bare_bad_alloc(ctx: FailureContext) -> bool:
    bare = "std::bad_alloc" in ctx.failure.message and ctx.allocation.requested_bytes is None
    before_any_work = not ctx.point.serving and ctx.point.stage in (None, "init")
    killed = says(ctx.case, "OOMKilled", "Killed process", "oom-kill")
    return ctx.failure.kind == "host_allocation" and bare and before_any_work and not (killed or at_host_limit(ctx))


def _finding(ctx: FailureContext) -> tuple[str, Confidence] | None:
    failure, figures = ctx.failure, ctx.failure.figures
    if failure.kind == "swap_space_too_large":
        size = f" of {format_bytes(figures.swap_bytes)}" if figures.swap_bytes else ""
        return f"vLLM refuses a swap space{size}, counted over all GPUs, that takes over 70% of the host's RAM.", "high"
    if failure.kind == "host_oom_kill":
        killer = "Ray's memory monitor" if says(ctx.case, "Ray", "raylet", "node running low") else "The kernel"
        return f"{killer} killed a process because host RAM, or its limit, ran out.", "high"
    if is_cpu_refusal(ctx.case) or (failure.kind == "free_memory_check" and ctx.on_cpu):
        return "On the CPU backend the KV pool is in host RAM, and less was free than vLLM asked for.", "high"
    if failure.kind == "host_allocation" or (failure.kind == "gpu_allocation" and ctx.on_cpu):
        return needed_and_free(ctx, "A buffer in host RAM"), "high"
    if failure.kind == "process_died" and figures.exit_status in (-9, 137) and at_host_limit(ctx):
        return "A process got SIGKILL with host RAM at its limit, as the kernel's OOM killer would do it.", "medium"
    if purpose := _pinned_for(ctx):
        return (
            "CUDA refused memory without the sizes that a failed GPU allocation prints."
            f" That points to the pinned host RAM for {purpose}."
        ), "medium" if has_function(failure.frames, "allocate_cpu_cache") else "low"
    return None


def _pinned_for(ctx: FailureContext) -> str | None:
    """Pinning host RAM fails with CUDA's bare error, where PyTorch's GPU allocator would print its figures."""
    frames = ctx.failure.frames
    raw = ctx.allocation.requested_bytes is None and says(ctx.case, "CUDA error: out of memory")
    if ctx.failure.kind != "gpu_allocation" or not raw:
        return None
    if in_file(frames, "cache_engine.py"):
        return _FOR_SWAP
    offloading = any(_OFFLOADING.search(f"{frame.file}:{frame.function}") for frame in frames[-1:])
    return "what vLLM offloads from the GPU" if offloading else None


def _is_about_swap(ctx: FailureContext) -> bool:
    return ctx.failure.kind == "swap_space_too_large" or _pinned_for(ctx) == _FOR_SWAP


def _less_swap(ctx: FailureContext) -> Fix | None:
    present = effective_float(ctx.launch, _SWAP)
    # The swap space is allocated with the KV pool.
    too_early = ctx.point.certain and ctx.point.stage == "weights"
    used = _is_about_swap(ctx) or (ctx.on_v0 and not (ctx.on_cpu or too_early) and ctx.may_have_flag(_SWAP))
    if not used or (present is not None and present <= 0):
        return None
    if present is None and ctx.failure.figures.swap_bytes and ctx.failure.figures.swap_bytes <= 4 * GIB:
        present = ctx.failure.figures.swap_bytes / GIB
    size = f"{format_bytes(present * GIB * gpu_count(ctx))} of" if present else "the"
    cost = "requests with several sequences (n > 1, beam search) fail when preempted on the V0 engine"
    return Fix([Change(_SWAP, present, 0, "down")], f"frees {size} host RAM set aside for swapping", cost)


def _smaller_cpu_pool(ctx: FailureContext) -> Fix | None:
    figures, pool = ctx.failure.figures, pool_of(ctx)
    free, total = ctx.allocation.free_bytes, ctx.allocation.total_bytes or figures.host_limit_bytes
    if free is None and total and figures.host_used_bytes and is_cpu_refusal(ctx.case):
        free = max(0, total - figures.host_used_bytes)
    if free and total and says(ctx.case, "CPU memory utilization"):
        share = math.floor(100 * _FREE_SHARE_TAKEN * free / total) / 100
        why = f"on the CPU backend it is a share of host RAM: this asks for {format_bytes(share * total)}"
        return Fix([Change(UTILIZATION, ctx.utilization, share, "down")], why, "a smaller KV pool") if share else None
    if pool.size is not None and pool.size < GIB:
        return None
    wanted = max(pool.size // 2, pool.size - round(_FREE_SHARE_TAKEN * (free or pool.size))) if pool.size else None
    resize = smaller(ctx, pool, wanted)
    return smaller_pool_fix(ctx, pool, resize) if resize else None


def _use(ctx: FailureContext) -> str | None:
    host, limit = ctx.case.host, host_limit(ctx)
    used = ctx.failure.figures.host_used_bytes or (host.tree_bytes or host.cgroup_used_bytes if host else None)
    if used and limit:
        return f"{format_bytes(used)} were in use, of {format_bytes(limit)}."
    if used or limit:
        return f"{format_bytes(used)} were in use." if used else f"The limit is {format_bytes(limit or 0)}."
    return None


def _offloaded(ctx: FailureContext) -> str | None:
    sizes = {"--cpu-offload-gb": gpu_count(ctx), "--kv-offloading-size": 1}
    kept = {flag: (effective_float(ctx.launch, flag) or 0) * times * GIB for flag, times in sizes.items()}
    return " ".join(f"{flag} keeps {format_bytes(size)} there." for flag, size in kept.items() if size > 0) or None

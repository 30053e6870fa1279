"""`host_memory`: host RAM, or its limit."""

from oomwatch.causes.host_sentences import growth_before, largest_process, stale_gap, stale_text
from oomwatch.causes.sentences import needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.machine import HostState
from oomwatch.records.units import format_bytes
from oomwatch.records.vocabulary import Confidence

HOST_HEADLINE = "Out of host memory"
_FOR_SWAP = "the swap space"


def host_memory(ctx: FailureContext) -> Verdict | None:
    if _is_bare_bad_alloc(ctx):
        doubt = (
            "Native code threw std::bad_alloc before any work, and gave no size. A lack of RAM would more likely end in"
            " an OOM kill. Suspect a library built for another PyTorch, or a limit on address space."
        )
        gap = Gap("Whether host RAM was short", "watch `free -m` during the start, and check `ulimit -v`")
        return Verdict("not_memory", "low", [doubt], gaps=[None if ctx.case.host else gap], headline="vLLM failed")
    finding = _finding(ctx)
    if finding is None:
        return None
    sentence, confidence = finding
    # V0 allocates its swap space with the KV pool.
    too_early = ctx.point.certain and ctx.point.stage == "weights"
    swap = Shortage("pinned_swap") if ctx.on_v0 and not (ctx.on_cpu or too_early) else None
    shortages = [Shortage("pinned_swap"), Shortage("host")] if _is_about_swap(ctx) else [Shortage("host"), swap]
    if ctx.failure.kind == "gpu_allocation" and not ctx.on_cpu and ctx.point.stage != "weights":
        shortages.insert(1, Shortage("allocation", condition="if it was the GPU that ran out"))
    shortages += [Shortage("requests")] * (ctx.point.serving is not False)
    unseen = Gap("The host's memory limit", "add the output of `kubectl describe pod` or `dmesg` to the log")
    offloaded = [f"{flag} keeps {format_bytes(size)} there." for flag, size in ctx.offloaded_bytes.items()]
    host = ctx.case.host
    gaps = [None if ctx.host_limit or host else unseen, stale_gap(host)]
    whose = growth_before(ctx, "host") or growth_before(ctx, "shm") or largest_process(host)
    summary = [sentence, _use(ctx), whose, *offloaded, stale_text(host)]
    return Verdict("host_memory", confidence, summary, shortages, gaps, HOST_HEADLINE)


def at_host_limit(ctx: FailureContext) -> bool:
    host = ctx.case.host
    if host is None:
        return False
    # The cgroup's working set includes page cache, which the kernel gives back.
    held = host.cgroup_unreclaimable_bytes or host.tree_bytes or 0
    at_limit = host.cgroup_limit_bytes and held > 0.9 * host.cgroup_limit_bytes
    exhausted = host.total_bytes and host.available_bytes is not None and host.available_bytes < 0.02 * host.total_bytes
    return bool(at_limit or exhausted)


def _is_bare_bad_alloc(ctx: FailureContext) -> bool:
    bare = "std::bad_alloc" in ctx.failure.message and ctx.allocation.requested_bytes is None
    before_any_work = not ctx.point.serving and ctx.point.stage in (None, "init")
    killed = signs.says(ctx.failure, "OOMKilled", "Killed process", "oom-kill")
    return ctx.failure.kind == "host_allocation" and bare and before_any_work and not (killed or at_host_limit(ctx))


def _finding(ctx: FailureContext) -> tuple[str, Confidence] | None:
    failure, figures = ctx.failure, ctx.failure.figures
    if failure.kind == "swap_space_too_large":
        size = f" of {format_bytes(figures.swap_bytes)}" if figures.swap_bytes else ""
        return f"The swap space{size} for all GPUs is over 70% of the host's RAM, so vLLM refused to start.", "high"
    if failure.kind == "host_oom_kill":
        killer = (
            "Ray's memory monitor" if signs.says(ctx.failure, "Ray", "raylet", "node running low") else "The kernel"
        )
        return f"{killer} killed a process because host RAM, or its limit, ran out.", "high"
    if signs.says(failure, *signs.CPU_REFUSED) or (failure.kind == "free_memory_check" and ctx.on_cpu):
        return "On the CPU backend the KV pool is in host RAM, and less was free than vLLM asked for.", "high"
    if failure.kind == "host_allocation" or (failure.kind == "gpu_allocation" and ctx.on_cpu):
        return needed_and_free(ctx, "A buffer in host RAM"), "high"
    if failure.kind == "process_died" and figures.exit_status in (-9, 137) and at_host_limit(ctx):
        return (
            "A process got SIGKILL while host RAM was at its limit. That points to the OOM killer.",
            "medium",
        )
    if purpose := _pinned_for(ctx):
        return (
            "CUDA refused memory, and the error lacks the sizes that come with a full GPU."
            f" That points to the pinned host RAM for {purpose}."
        ), "medium" if signs.passes_through(failure, signs.SWAP_SPACE) else "low"
    return None


def _pinned_for(ctx: FailureContext) -> str | None:
    """Pinning host RAM fails with CUDA's bare error, where PyTorch's GPU allocator would print its figures."""
    frames = ctx.failure.frames
    raw = ctx.allocation.requested_bytes is None and signs.says(ctx.failure, "CUDA error: out of memory")
    if ctx.failure.kind != "gpu_allocation" or not raw:
        return None
    if signs.passes_through(ctx.failure, signs.CACHE_ENGINE):
        return _FOR_SWAP
    offloading = any(signs.OFFLOADING.search(f"{frame.file}:{frame.function}") for frame in frames[-1:])
    return "what vLLM offloads from the GPU" if offloading else None


def _is_about_swap(ctx: FailureContext) -> bool:
    return ctx.failure.kind == "swap_space_too_large" or _pinned_for(ctx) == _FOR_SWAP


def _use(ctx: FailureContext) -> str | None:
    host, limit = ctx.case.host or HostState(), ctx.host_limit
    measured = (limit and host.cgroup_unreclaimable_bytes) or host.tree_bytes or host.cgroup_used_bytes
    used = ctx.failure.figures.host_used_bytes or measured
    if used and limit:
        return f"{format_bytes(used)} were in use, of {format_bytes(limit)}."
    if used or limit:
        return f"{format_bytes(used)} were in use." if used else f"The limit is {format_bytes(limit or 0)}."
    return None

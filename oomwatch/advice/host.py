"""Fixes for host RAM and /dev/shm, and what any other fix needs of them."""

import math
from dataclasses import replace

from oomwatch.advice.wording import clauses
from oomwatch.engine import signs
from oomwatch.engine.command import with_changes
from oomwatch.engine.docker_limits import MORE_RAM, MORE_SHM
from oomwatch.engine.flags import effective_float
from oomwatch.engine.host_buffers import WEIGHT_OFFLOAD, host_buffers, resized
from oomwatch.engine.host_caches import MEDIA_CACHE
from oomwatch.engine.host_files import removal_text
from oomwatch.engine.placement import node_gpu_count
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.host import Host, host_needs
from oomwatch.records.incident import Change, Fix
from oomwatch.records.launch import Launch
from oomwatch.records.machine import HostState
from oomwatch.records.plan import HostNeeds
from oomwatch.records.units import GIB, format_bytes


def with_host(fix: Fix, launch: Launch, host: Host) -> Fix:
    """Return the fix with the RAM and the /dev/shm that the changed command lacks on this host."""
    needs = host_needs(with_changes(launch, fix.changes), host)
    names = {change.name for change in fix.changes}
    added = [part for part in _larger_limits(needs) if part.changes[0].name not in names]
    changes = [*fix.changes, *(part.changes[0] for part in added)]
    return replace(fix, changes=changes, cost=clauses(fix.cost, *(part.cost for part in added)))


def host_at_failure(ctx: FailureContext) -> Host:
    """Return the host on which only what a fix adds can be too much. The rest was there when it failed."""
    needs, state, room = host_needs(ctx.launch, Host()), ctx.case.host or HostState(), ctx.host_room
    shm = state.shm_total_bytes and max(state.shm_total_bytes, needs.shm_bytes)
    if room is None:
        return Host(None, shm)
    limit = max(room, ctx.host_limit or state.total_bytes or 0)
    return Host(limit, shm, limit - room - needs.ram_bytes)


def planned_host_fixes(launch: Launch, host: Host) -> list[Fix]:
    parts = _larger_limits(host_needs(launch, host))
    why, cost = clauses(*(part.why for part in parts)), clauses(*(part.cost for part in parts))
    return [Fix([part.changes[0] for part in parts], why, cost), *_smaller_kv_buffer(launch, host)]


def more_ram(ctx: FailureContext) -> list[Fix]:
    limit, launch = ctx.host_limit, ctx.launch
    change = Change(MORE_RAM)
    why, cost = "raise the container's or the process's memory limit, or take a host with more RAM", "host RAM"
    if signs.says(ctx.failure, *signs.HUGE_PAGES):
        why += "; for huge pages, reserve them on the host and request them for the container"
    elif limit:
        # The true peak is unknown: the limit cut it off.
        new = _whole(max(1.5 * limit, host_needs(launch, Host()).ram_bytes if host_buffers(launch) else 0))
        why = (
            f"{format_bytes(limit)} weren't enough; try {format_bytes(new)}, then trim to the peak that oomwatch shows"
        )
        if new > _whole(1.5 * limit) and any(buffer.rounded for buffer in host_buffers(launch)):
            why += "; PyTorch rounds pinned memory up, to as much as twice its size"
        change, cost = _raised(MORE_RAM, new), f"{format_bytes(new - limit)} more host RAM"
    fewer = Change(WEIGHT_OFFLOAD, effective_float(launch, WEIGHT_OFFLOAD), None, "down")
    weights = [Fix([fewer], "keeps less in host RAM", "the GPU must hold those weights")] if fewer.from_ else []
    size = limit or (ctx.case.host or HostState()).total_bytes
    return [
        *_remove_stale_files(ctx),
        *_smaller_media_cache(ctx),
        Fix([change], why, cost),
        *_smaller_kv_buffer(launch, Host(size), failed=True),
        *weights,
    ]


def more_shm(ctx: FailureContext) -> list[Fix]:
    host, figures, launch = ctx.case.host or HostState(), ctx.failure.figures, ctx.launch
    size, spare = host.shm_total_bytes or 0, GIB * max(4, node_gpu_count(launch))
    in_shm, needed = sum(buffer.size_bytes for buffer in ctx.shm_buffers), figures.shm_needed_bytes or 0
    # A buffer's size is known. Any other need was cut off by the limit, so that is doubled.
    new = max(size, needed, in_shm) + 2 * spare if in_shm else 2 * max(size, needed, spare)
    larger = _larger_shm(new)
    larger.why += "; containers get 64 MiB by default"
    free = size if figures.shm_free_bytes is None else figures.shm_free_bytes
    change = Change("env:NCCL_SHM_DISABLE", launch.env.get("NCCL_SHM_DISABLE"), "1", "set")
    bypass = Fix([change], "NCCL stops using /dev/shm", "slower transfers between GPUs that lack a direct link")
    return [
        *_remove_stale_files(ctx),
        with_host(larger, launch, Host(ctx.host_limit)) if in_shm else larger,
        *(_smaller_kv_buffer(launch, Host(ctx.host_limit, free or None), failed=True) if in_shm else []),
        *[bypass] * signs.says(ctx.failure, "nccl", "NCCL"),
    ]


def _remove_stale_files(ctx: FailureContext) -> list[Fix]:
    """It is a fix where the server fits once they are gone."""
    host = ctx.case.host or HostState()
    held = host.stale_bytes or 0
    needs = host_needs(ctx.launch, Host(ctx.host_limit, host.shm_total_bytes))
    if held < max(GIB // 2, needs.least_shm_bytes // 10) or needs.shm_short_bytes or needs.ram_short_bytes:
        return []
    why = (
        f"frees the {format_bytes(held)} that an earlier vLLM left in /dev/shm: where vLLM runs,"
        f" {removal_text(host.stale_files)}; in Kubernetes, delete the pod, because a container's restart keeps them"
    )
    return [Fix([Change("action:remove_stale_files")], why, "none, but the next crash can leave such files again")]


def _smaller_media_cache(ctx: FailureContext) -> list[Fix]:
    """It is a fix where memory ran out as that cache filled."""
    parts = [part for trend in ctx.case.trends for part in trend.growth]
    if not parts or not all(part.cache and part.cache.flag == MEDIA_CACHE for part in parts):
        return []
    size = max(part.cache.size_bytes for part in parts if part.cache)
    held = min(size, *(part.cached_bytes for part in parts))
    # Half of that, in quarters of a GiB.
    change = Change(MEDIA_CACHE, size / GIB, math.floor(2 * held / GIB) / 4, "down")
    why = f"the cache then stops well below the {format_bytes(held)} at which memory ran out"
    return [Fix([change], why, "more images, audio and video are processed a second time")]


def _smaller_kv_buffer(launch: Launch, host: Host, failed: bool = False) -> list[Fix]:
    """`failed`: the buffer was too much, whatever the model says."""
    buffer, needs = next((each for each in host_buffers(launch) if each.holds_kv), None), host_needs(launch, host)
    if buffer is None:
        return []
    cost = "fewer earlier prompts are found in host RAM, so more are computed again"
    over = max(needs.ram_short_bytes / buffer.most_bytes, buffer.in_shm * needs.shm_short_bytes / buffer.size_bytes)
    if not over:
        lower = replace(resized(launch, buffer, 1), to=None, direction="down")
        return [Fix([lower], "keeps less KV cache in host RAM", cost)] * failed
    change = resized(launch, buffer, 1 - over)
    after = host_needs(with_changes(launch, [change]), host)
    where = "/dev/shm" if needs.shm_short_bytes else "host RAM"
    why = f"the offloaded KV cache then fits {where}" if change.to else f"{where} has no room for offloaded KV cache"
    return [] if after.ram_short_bytes or after.shm_short_bytes else [Fix([change], why, cost)]


def _larger_limits(needs: HostNeeds) -> list[Fix]:
    """Return one fix for each limit that is too low."""
    fixes = [_larger_shm(needs.shm_bytes + GIB)] if needs.shm_short_bytes else []
    if needs.ram_short_bytes:
        why = f"vLLM may take up to {format_bytes(needs.ram_bytes)} of host RAM"
        cost = f"{format_bytes(_whole(needs.ram_short_bytes))} more host RAM than it has now"
        fixes.append(Fix([_raised(MORE_RAM, needs.ram_bytes)], why, cost))
    return fixes


def _larger_shm(size: float) -> Fix:
    count = _whole(size) // GIB
    why = (
        f"docker run --shm-size {count}g, or in Kubernetes an emptyDir with medium Memory and sizeLimit {count}Gi on"
        " /dev/shm"
    )
    return Fix([_raised(MORE_SHM, size)], why, "what is used in /dev/shm counts against the memory limit")


def _raised(name: str, size: float) -> Change:
    return Change(name, to=f"{_whole(size) // GIB}GiB")


def _whole(size: float) -> int:
    return math.ceil(size / GIB) * GIB

"""Fixes for host RAM and /dev/shm, and what any other fix needs of them."""

import math
import shlex
from dataclasses import replace

from oomwatch.advice.wording import clauses
from oomwatch.engine import signs
from oomwatch.engine.command import with_changes
from oomwatch.engine.flags import effective_float
from oomwatch.engine.host_buffers import WEIGHT_OFFLOAD, resized
from oomwatch.engine.placement import node_gpu_count
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.host import Host, buffers_of, host_needs
from oomwatch.records.incident import Change, Fix
from oomwatch.records.launch import Launch
from oomwatch.records.machine import HostState
from oomwatch.records.plan import HostNeeds
from oomwatch.records.units import GIB, counted, format_bytes

_MORE_RAM, _MORE_SHM = Change("action:raise_host_memory"), Change("action:raise_shm")
_SHM_IS_RAM = "what is used there counts against the container's memory limit"
_NAMED_FILES = 3


def with_host(fix: Fix, launch: Launch, host: Host) -> Fix:
    """Return the fix with the RAM and the /dev/shm that the changed command lacks on this host."""
    needs = host_needs(with_changes(launch, fix.changes), host)
    if needs.shm_short_bytes and _MORE_SHM not in fix.changes:
        cost = clauses(fix.cost, f"a larger /dev/shm: {_set_shm(needs.shm_bytes + GIB)}")
        fix = replace(fix, changes=[*fix.changes, _MORE_SHM], cost=cost)
    if needs.ram_short_bytes and _MORE_RAM not in fix.changes:
        cost = clauses(fix.cost, f"up to {format_bytes(_whole(needs.ram_short_bytes))} more host RAM than there is")
        fix = replace(fix, changes=[*fix.changes, _MORE_RAM], cost=cost)
    return fix


def room_at_failure(ctx: FailureContext) -> Host:
    """Return the host on which only what a fix adds can be too much. The rest was there when it failed."""
    needs, room, shm = host_needs(ctx.launch, Host()), ctx.host_room, (ctx.case.host or HostState()).shm_total_bytes
    return Host(None if room is None else needs.ram_bytes + room, shm and max(shm, needs.shm_bytes))


def planned_host_fixes(launch: Launch, needs: HostNeeds) -> list[Fix]:
    changes, why, cost = [], [], []
    if needs.shm_short_bytes:
        changes, why, cost = [_MORE_SHM], [_set_shm(needs.shm_bytes + GIB)], [_SHM_IS_RAM]
    if needs.ram_short_bytes:
        changes.append(_MORE_RAM)
        why.append(f"a memory limit, or a host, of {format_bytes(_whole(needs.ram_bytes))} holds it all")
        cost.append(f"{format_bytes(_whole(needs.ram_short_bytes))} more host RAM")
    host = Host(needs.ram_limit_bytes, needs.shm_limit_bytes)
    return [Fix(changes, clauses(*why), clauses(*cost)), *_smaller_kv_buffer(launch, host)]


def more_ram(ctx: FailureContext) -> list[Fix]:
    limit, launch = ctx.host_limit, ctx.launch
    why, cost = "raise the container's or the process's memory limit, or take a host with more RAM", "host RAM"
    if signs.says(ctx.failure, *signs.HUGE_PAGES):
        why += "; for huge pages, reserve them on the host and request them for the container"
    elif limit:
        # The true peak is unknown: the limit cut it off.
        new = _whole(max(1.5 * limit, host_needs(launch, Host()).ram_bytes if buffers_of(launch) else 0))
        why = (
            f"{format_bytes(limit)} weren't enough; try {format_bytes(new)}, then trim to the peak that oomwatch shows"
        )
        cost = f"{format_bytes(new - limit)} more host RAM"
    fewer = Change(WEIGHT_OFFLOAD, effective_float(launch, WEIGHT_OFFLOAD), None, "down")
    weights = [Fix([fewer], "keeps less in host RAM", "the GPU must hold those weights")] if fewer.from_ else []
    size = limit or (ctx.case.host or HostState()).total_bytes
    return [
        *_remove_stale_files(ctx),
        Fix([_MORE_RAM], why, cost),
        *_smaller_kv_buffer(launch, Host(size), failed=True),
        *weights,
    ]


def more_shm(ctx: FailureContext) -> list[Fix]:
    host, figures, launch = ctx.case.host or HostState(), ctx.failure.figures, ctx.launch
    size, needs = host.shm_total_bytes or 0, host_needs(launch, Host())
    spare = GIB * max(4, node_gpu_count(launch))
    new = max(2 * max(size, figures.shm_needed_bytes or 0, spare), needs.least_shm_bytes + 2 * spare)
    if in_shm := any(buffer.in_shm for buffer in buffers_of(launch)):
        # The buffer's size is known, so there is no need to double it.
        new = max(size, needs.shm_bytes) + 2 * spare
    larger = Fix([_MORE_SHM], f"{_set_shm(new)}; containers get 64 MiB by default", _SHM_IS_RAM)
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
    held = sum(file.size_bytes for file in host.stale_files)
    needs = host_needs(ctx.launch, Host(ctx.host_limit, host.shm_total_bytes))
    if held < max(GIB // 2, needs.least_shm_bytes // 10) or needs.shm_short_bytes or needs.ram_short_bytes:
        return []
    paths = shlex.join(file.path for file in host.stale_files[:_NAMED_FILES])
    more = " and the others like them" * (len(host.stale_files) > _NAMED_FILES)
    why = (
        f"frees the {format_bytes(held)} in {counted(len(host.stale_files), 'file')} that an earlier vLLM left: remove"
        f" {paths}{more}; in Kubernetes, delete the pod, because a restart of its container keeps them"
    )
    return [Fix([Change("action:remove_stale_files")], why, "none, but the next crash can leave such files again")]


def _smaller_kv_buffer(launch: Launch, host: Host, failed: bool = False) -> list[Fix]:
    """`failed`: the buffer was too much, whatever the model says."""
    buffer, needs = next((each for each in buffers_of(launch) if each.holds_kv), None), host_needs(launch, host)
    if buffer is None:
        return []
    cost = "fewer earlier prompts are found in host RAM, so more are computed again"
    over = max(needs.ram_short_bytes / buffer.most_bytes, buffer.in_shm * needs.shm_short_bytes / buffer.size_bytes)
    if not over:
        return [
            Fix([replace(resized(launch, buffer, 1), to=None, direction="down")], "keeps less there", cost)
        ] * failed
    change = resized(launch, buffer, 1 - over)
    after = host_needs(with_changes(launch, [change]), host)
    where = "/dev/shm" if needs.shm_short_bytes else "host RAM"
    why = f"the offloaded KV cache then fits {where}" if change.to else f"{where} has no room for offloaded KV cache"
    return [] if after.ram_short_bytes or after.shm_short_bytes else [Fix([change], why, cost)]


def _set_shm(size: float) -> str:
    count = _whole(size) // GIB
    return (
        f"docker run --shm-size {count}g, or in Kubernetes an emptyDir with medium Memory and sizeLimit {count}Gi on"
        " /dev/shm"
    )


def _whole(size: float) -> int:
    return math.ceil(size / GIB) * GIB

"""What a plan says of host RAM and /dev/shm."""

import math
from dataclasses import replace

from oomwatch.advice.host import planned_host_fixes, with_host
from oomwatch.engine.host_buffers import host_buffers
from oomwatch.memory.host import Host, host_needs
from oomwatch.records.launch import Launch
from oomwatch.records.plan import HostNeeds, Plan
from oomwatch.records.units import format_bytes, listing
from oomwatch.records.vocabulary import Cause

HOST_CAUSES = ("host_memory", "shared_memory")


def judge_host(plan: Plan, host: Host) -> None:
    """Add the host's part to a plan that was made for the GPU."""
    launch = plan.launch
    plan.host = needs = host_needs(launch, host)
    if needs.ram_bytes > (host.ram_bytes or math.inf) and not needs.ram_short_bytes:
        plan.notes.append(f"{_ram_sentence(launch, needs)} That may be too little.")
    plan.fixes = [with_host(fix, launch, host) for fix in plan.fixes]
    if not (shortages := _shortages(launch, needs)):
        plan.summary = " ".join([plan.summary, *_unchecked(launch, needs)])
        return
    cause, margin, _ = min(shortages, key=lambda shortage: shortage[1])
    summary = " ".join(sentence for _, _, sentence in shortages)
    if plan.cause is None and plan.serves is not False:
        plan.fixes = planned_host_fixes(launch, host) if plan.goal is None or plan.goal.reached else plan.fixes
    if plan.fits is False or (margin >= 0 and (plan.cause or plan.serves is False)):
        plan.summary += f" {summary}"
        return
    plan.summary = f"{summary} On the GPU: {plan.summary[0].lower()}{plan.summary[1:]}"
    plan.fits, plan.serves, plan.cause = False if margin < 0 else None, None, cause
    plan.margin_bytes, plan.error_bytes = margin, 0
    if margin >= 0:
        short = needs.shm_short_bytes if cause == "shared_memory" else needs.ram_short_bytes
        plan.margin_bytes, plan.error_bytes = (margin - short) // 2, (margin + short) // 2
    elif plan.goal:
        plan.goal = replace(plan.goal, reached=False)


def _unchecked(launch: Launch, needs: HostNeeds) -> list[str]:
    """Return a sentence where a buffer needs something whose limit isn't known."""
    buffers = [each for each in host_buffers(launch) if each.is_asked_for(launch)]
    sizes = [f"{format_bytes(needs.ram_bytes)} of host RAM"] * (bool(buffers) and needs.ram_limit_bytes is None)
    if any(each.in_shm for each in buffers) and needs.shm_limit_bytes is None:
        sizes.append(f"a /dev/shm of {format_bytes(needs.shm_bytes)}")
    return [f"It also needs up to {listing(sizes)}, which wasn't checked."] if sizes else []


def _shortages(launch: Launch, needs: HostNeeds) -> list[tuple[Cause, int, str]]:
    """Return what may run short, each with its margin at best."""
    found: list[tuple[Cause, int, str]] = []
    if needs.shm_short_bytes:
        margin = (needs.shm_limit_bytes or 0) - needs.least_shm_bytes
        found.append(("shared_memory", margin, _shm_sentence(launch, needs)))
    if needs.ram_short_bytes:
        found.append(
            ("host_memory", (needs.ram_limit_bytes or 0) - needs.least_ram_bytes, _ram_sentence(launch, needs))
        )
    return found


def _shm_sentence(launch: Launch, needs: HostNeeds) -> str:
    users = [f"{each.flag} ({format_bytes(each.size_bytes)})" for each in host_buffers(launch) if each.in_shm]
    queues = needs.shm_bytes - sum(each.size_bytes for each in host_buffers(launch) if each.in_shm)
    users += [f"the workers' message queues (up to {format_bytes(queues)})"] * (queues > 0)
    return f"/dev/shm has {format_bytes(needs.shm_limit_bytes or 0)}, and must hold {listing(users)}."


def _ram_sentence(launch: Launch, needs: HostNeeds) -> str:
    buffers = host_buffers(launch)
    own = format_bytes(needs.ram_bytes - sum(buffer.most_bytes for buffer in buffers))
    users = [f"{each.flag} ({format_bytes(each.size_bytes)})" for each in buffers]
    users.append(f"vLLM's processes (about {own})")
    rounding = " PyTorch rounds pinned memory up, to as much as twice its size." * any(each.rounded for each in buffers)
    return (
        f"Host RAM is limited to {format_bytes(needs.ram_limit_bytes or 0)}, and must hold {listing(users)}.{rounding}"
    )

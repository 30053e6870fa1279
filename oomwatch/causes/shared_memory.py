"""`shared_memory`: /dev/shm is full."""

from oomwatch.causes.host_sentences import growth_before, stale_gap, stale_text
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.machine import HostState
from oomwatch.records.units import GIB, format_bytes
from oomwatch.records.vocabulary import Confidence

_SIGBUS = (-7, 135)


def shared_memory(ctx: FailureContext) -> Verdict | None:
    failure, figures, host = ctx.failure, ctx.failure.figures, ctx.case.host or HostState()
    used, size = host.shm_used_bytes, host.shm_total_bytes
    confidence: Confidence = "high"
    no_space = signs.says(failure, *signs.NO_SHARED_MEMORY) and signs.passes_through(failure, signs.SHARED_MEMORY)
    if ctx.failure.kind == "shared_memory" or (ctx.failure.kind == "other_error" and no_space):
        needed = f" for {format_bytes(figures.shm_needed_bytes)}" if figures.shm_needed_bytes else ""
        free = f"; {format_bytes(figures.shm_free_bytes)} were free" if figures.shm_free_bytes is not None else ""
        summary = f"/dev/shm had no room{needed}{free}. vLLM's processes and NCCL share data through it."
    elif ctx.failure.kind == "process_died" and figures.exit_status in _SIGBUS:
        if size and used is not None and size - used > GIB:
            return None
        if ctx.point.stage == "weights" and ctx.point.certain and size is None:
            return None  # a mapped checkpoint that is cut short, or whose file system went away, gives SIGBUS too
        confidence = "medium" if size and used is not None else "low"
        summary = "A process died of SIGBUS. In a container that commonly means that /dev/shm was full."
    else:
        return None
    measured = f"It held {format_bytes(used)} of {format_bytes(size)}." if size and used is not None else None
    buffers = ctx.shm_buffers
    offloaded = [f"{each.flag} keeps {format_bytes(each.size_bytes)} in it." for each in buffers]
    unseen = None if size else Gap("The size of /dev/shm", "run `df -h /dev/shm` in vLLM's container")
    return Verdict(
        "shared_memory",
        confidence,
        [summary, measured, *offloaded, stale_text(host), growth_before(ctx, "shm")],
        [Shortage("shm")],
        [unseen, stale_gap(host, suspected=bool(buffers))],
        headline="Out of shared memory",
    )

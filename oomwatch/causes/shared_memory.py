"""`shared_memory`: /dev/shm is full."""

import math

from oomwatch.advice import avoid
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.frames import in_file
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import says
from oomwatch.memory.model_size import gpu_count
from oomwatch.records.incident import Change, Fix, Gap
from oomwatch.records.machine import HostState
from oomwatch.records.units import GIB, format_bytes
from oomwatch.records.vocabulary import Confidence

_SIGBUS = (-7, 135)
# These create nothing on disk, so their "No space left on device" is about /dev/shm.
_SHM_USERS = ("multiprocessing/shared_memory.py", "multiprocessing/synchronize.py", "shm_broadcast.py")


def shared_memory(ctx: FailureContext) -> Verdict | None:
    figures, host = ctx.failure.figures, ctx.case.host or HostState()
    used, size = host.shm_used_bytes, host.shm_total_bytes
    confidence: Confidence = "high"
    no_space = says(ctx.case, "No space left on device") and in_file(ctx.failure.frames, *_SHM_USERS)
    if ctx.failure.kind == "shared_memory" or (ctx.failure.kind == "other_error" and no_space):
        needed = f" for {format_bytes(figures.shm_needed_bytes)}" if figures.shm_needed_bytes else ""
        free = f"; {format_bytes(figures.shm_free_bytes)} were free" if figures.shm_free_bytes is not None else ""
        summary = f"/dev/shm, through which vLLM's processes and NCCL talk, had no room{needed}{free}."
    elif ctx.failure.kind == "process_died" and figures.exit_status in _SIGBUS:
        if size and used is not None and size - used > GIB:
            return None
        if ctx.point.stage == "weights" and ctx.point.certain and size is None:
            return None  # a mapped checkpoint that is cut short, or whose file system went away, gives SIGBUS too
        confidence = "medium" if size and used is not None else "low"
        summary = "A process died of SIGBUS. In a container that commonly means that /dev/shm was full."
    else:
        return None
    new = math.ceil(max(2 * (size or 0), 2 * (figures.shm_needed_bytes or 0), 2 * GIB * max(4, gpu_count(ctx))) / GIB)
    larger = Fix(
        [Change("action:raise_shm")],
        f"docker run --shm-size {new}g, or in Kubernetes an emptyDir with medium Memory and sizeLimit {new}Gi on"
        " /dev/shm; containers get 64 MiB by default",
        "what is used there counts against the container's memory limit",
    )
    bypass = Fix(
        [Change("env:NCCL_SHM_DISABLE", ctx.launch.env.get("NCCL_SHM_DISABLE"), "1", "set")],
        "NCCL stops using /dev/shm",
        "slower transfers between GPUs that lack a direct link",
    )
    measured = f"It held {format_bytes(used)} of {format_bytes(size)}." if size and used is not None else None
    return Verdict(
        "shared_memory",
        confidence,
        [summary, measured],
        [larger, bypass if says(ctx.case, "nccl", "NCCL") else None],
        avoid.when_it_is_not_the_gpu(ctx, "/dev/shm is host RAM with a limit of its own"),
        [None if size else Gap("The size of /dev/shm", "run `df -h /dev/shm` in vLLM's container")],
        headline="Out of shared memory",
    )

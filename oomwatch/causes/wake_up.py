"""`wake_up`: the memory given up for sleep wasn't free again."""

from oomwatch.advice import avoid
from oomwatch.advice.headroom import shrink_pool
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import says
from oomwatch.records.incident import Avoid, Change, Fix
from oomwatch.records.units import format_bytes

# A trainer's optimizer state and cache are large, so a small step seldom helps.
_STEP = 0.1


def wake_up(ctx: FailureContext) -> Verdict | None:
    framed = ctx.point.work == "wake_up"
    # The sleep allocator also serves the first load, which the frames or the log would show.
    by_allocator = ctx.point.serving is not False and says(ctx.case, "cumem_allocator")
    if ctx.failure.kind != "gpu_allocation" or not (framed or by_allocator):
        return None
    others = ctx.ledger.other_processes_bytes
    summary = [
        "Leaving sleep mode maps the weights and the whole KV pool again, and that memory was no longer free.",
        f"Other processes held {format_bytes(others)}."
        if others
        else "Whatever used the GPU meanwhile, often a trainer, still held part of it.",
    ]
    release = Fix(
        [Change("action:free_gpu")],
        "before waking vLLM, offload the trainer's state and call torch.cuda.empty_cache() in its process",
        "a slower switch",
    )
    tempting: list[Avoid | None] = [
        Avoid(avoid.RAISING_UTILIZATION, "there is then more to map again"),
        Avoid("expandable_segments:True", "stops start-up with sleep mode in most versions"),
    ]
    fixes = [shrink_pool(ctx, blind_step=_STEP), release]
    return Verdict("wake_up", "high" if framed else "medium", summary, fixes, tempting, headline="Waking up failed")

"""`wake_up`: the memory given up for sleep wasn't free again."""

from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.units import GIB, format_bytes

# A trainer's optimizer state and cache are large, so a small step seldom helps.
_USUAL_SHARE = 0.1


def wake_up(ctx: FailureContext) -> Verdict | None:
    framed = ctx.point.work == "wake_up"
    # The sleep allocator also serves the first load, which the frames or the log would show.
    by_allocator = ctx.point.serving is not False and signs.says(ctx.failure, *signs.SLEEP_ALLOCATOR)
    if ctx.failure.kind != "gpu_allocation" or not (framed or by_allocator):
        return None
    others = ctx.ledger.other_processes_bytes
    summary = [
        "Leaving sleep mode maps the weights and the whole KV pool again, and that memory was no longer free.",
        f"Other processes held {format_bytes(others)}."
        if others
        else "Something that used the GPU during the sleep, often a trainer, still held part of it.",
    ]
    missing = None if others else int(_USUAL_SHARE * (ctx.total or 24 * GIB))
    shortages = [Shortage("serving", missing_bytes=missing), Shortage("neighbour")]
    return Verdict("wake_up", "high" if framed else "medium", summary, shortages, headline="Waking up failed")

"""`kv_exhaustion`: the pool is full, and requests wait or are preempted."""

from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.machine import Workload
from oomwatch.records.units import counted, listing


def kv_exhaustion(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "kv_pressure":
        return None
    workload, fewest = ctx.failure.workload or Workload(), ctx.failure.figures.fewest_running
    filled = f"It was full with as few as {fewest:,} running." if fewest and fewest < (workload.running or 0) else None
    overflowed = ctx.failure.fatal and not _ran_out_of_blocks(ctx)
    shortages = [Shortage("demand"), Shortage("swap") if overflowed else None, Shortage("requests")]
    summary = [_pressure(ctx.ledger.kv_tokens, workload), filled, _outcome(ctx)]
    return Verdict("kv_exhaustion", "high", summary, shortages, headline="KV pool exhausted")


def _outcome(ctx: FailureContext) -> str:
    if not ctx.failure.fatal:
        return "Nothing crashes: requests queue, and preempted ones are computed again, so latency rises."
    if _ran_out_of_blocks(ctx):
        return "The scheduler then asked for a block when none was free, which ended the engine."
    return "The preempted requests then overflowed vLLM's swap space in host RAM, which ended the engine."


def _ran_out_of_blocks(ctx: FailureContext) -> bool:
    return signs.says(ctx.failure, *signs.NO_FREE_BLOCK)


def _pressure(tokens: int | None, workload: Workload) -> str:
    size = f" of {tokens:,} tokens" if tokens else ""
    full = f"reached {workload.kv_usage:.0%}" if workload.kv_usage else "was full"
    figures = [
        f"{counted(workload.running, 'request')} running" if workload.running else None,
        f"{workload.waiting:,} waiting" if workload.waiting else None,
        counted(workload.preemptions, "preemption") if workload.preemptions else None,
    ]
    known = [figure for figure in figures if figure]
    return f"The KV pool{size} {full}" + (f", with {listing(known)}." if known else ".")

"""`memory_leak`: use crept up under steady work until it ran out. Only a timeline can show that."""

from oomwatch.causes.host import HOST_HEADLINE, host_memory
from oomwatch.causes.host_sentences import growth_text, is_in_files, may_leak, stale_text
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.units import MIB, format_bytes, format_duration

_SMALLEST_LEAK_BYTES = 256 * MIB


def memory_leak(ctx: FailureContext) -> Verdict | None:
    on_gpu = ctx.failure.kind == "gpu_allocation" and not ctx.on_cpu
    trends = [trend for trend in ctx.case.trends if trend.what == ("gpu" if on_gpu else "host") and may_leak(trend)]
    if not trends or ctx.point.serving is False or not (on_gpu or host_memory(ctx)):
        return None
    trend = max(trends, key=lambda trend: trend.bytes_per_second * trend.over_seconds)
    grown = trend.bytes_per_second * trend.over_seconds
    if grown < max(_SMALLEST_LEAK_BYTES, ctx.allocation.requested_bytes or 0):
        return None  # the allocation would have failed, or nearly, without the creep
    summary = (
        f"{'GPU' if on_gpu else 'Host'} use rose by {format_bytes(grown)} over {format_duration(trend.over_seconds)}"
        f" of steady work ({format_bytes(3600 * trend.bytes_per_second)} an hour) without levelling off, until none"
        " was left."
    )
    shortages = [Shortage("leak"), *([Shortage("serving"), Shortage("fragments")] if on_gpu else [Shortage("host")])]
    gap = Gap("What leaks", "turn off LoRA loading, structured output and multimodal caching in turn, and compare")
    if is_in_files(trend):
        gap = Gap("Who writes to /dev/shm", "run `ls -lsS /dev/shm` in vLLM's container; a restart may keep the files")
    whose = [] if on_gpu else [growth_text(trend), stale_text(ctx.case.host)]
    return Verdict("memory_leak", "medium", [summary, *whose], shortages, [gap], None if on_gpu else HOST_HEADLINE)

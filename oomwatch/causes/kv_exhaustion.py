"""`kv_exhaustion`: the pool is full, and requests wait or are preempted."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import limit_requests
from oomwatch.advice.batch import sequence_limit
from oomwatch.advice.capacity import eight_bit_cache, larger_pool_fix
from oomwatch.advice.pool import Pool, is_pinned, pool_of
from oomwatch.advice.resize import larger
from oomwatch.advice.sentences import counted, listing
from oomwatch.advice.weights import more_gpus
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import CONTEXT, SEQUENCES, FailureContext
from oomwatch.memory.failure_point import says
from oomwatch.records.incident import Avoid, Change, Fix
from oomwatch.records.machine import Workload

# Requests go on growing after the worst moment seen, and a pool that is 90% full is still an episode.
_GROWTH_MARGIN = 1.5
_LEAST_FACTOR = 2


def kv_exhaustion(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "kv_pressure":
        return None
    pool, workload = pool_of(ctx), ctx.failure.workload or Workload()
    demand = _demand(ctx, workload)
    factor = max(_LEAST_FACTOR, _GROWTH_MARGIN * demand)
    resize = larger(ctx, pool, round((factor - 1) * pool.size) if pool.size else None, factor)
    grown = larger_pool_fix(ctx, pool, resize) if resize else None
    if grown and resize and resize.size and pool.size and resize.size > demand * pool.size:
        grown.why += f": {resize.size / pool.size:.1f}x, since requests keep growing after the worst moment seen"
    # A pinned pool on a GPU of unknown size may not have the room.
    room_seen = ctx.on_cpu or ctx.total is not None
    enough = bool(resize and resize.size and pool.size and resize.size >= _GROWTH_MARGIN * demand * pool.size * 0.99)
    fewer = _fewer_running(ctx, workload)
    fixes = [
        *([grown, fewer] if enough and room_seen else [fewer, grown]),
        _more_swap(ctx),
        eight_bit_cache(ctx, pool),
        limit_requests("send fewer requests at once or lower their max_tokens; or add a replica"),
        None if is_pinned(ctx) else more_gpus(ctx),
    ]
    summary = [
        _pressure(pool, workload),
        f"At their lengths then, running them all takes about {demand:.1f}x the pool." if demand >= 1.05 else None,
        _outcome(ctx),
    ]
    tempting = [
        *avoid.when_the_pool_is_too_small(ctx),
        Avoid(f"raising {SEQUENCES}", "the pool is the limit, and more admitted requests mean more preemption"),
        Avoid(f"lowering {CONTEXT}", "blocks are handed out as needed, so it helps only by refusing long requests"),
    ]
    return Verdict("kv_exhaustion", "high", summary, fixes, tempting, headline="KV pool exhausted")


def _outcome(ctx: FailureContext) -> str:
    if not ctx.failure.fatal:
        return "Nothing crashes: requests queue, and preempted ones are computed again, so latency rises."
    if _ran_out_of_blocks(ctx):
        return "The scheduler then asked for a block when none was free, which ended the engine."
    return "The preempted requests then overflowed vLLM's swap space in host RAM, which ended the engine."


def _ran_out_of_blocks(ctx: FailureContext) -> bool:
    return says(ctx.case, "No free blocks", "NoFreeBlocksError")


def _demand(ctx: FailureContext, workload: Workload) -> float:
    """In pools, for the requests that the scheduler would admit."""
    if not workload.running:
        return 1
    wanting = workload.running + (workload.waiting or 0)
    return max(1, min(wanting, sequence_limit(ctx) or wanting) / workload.running)


def _fewer_running(ctx: FailureContext, workload: Workload) -> Fix | None:
    present = sequence_limit(ctx)
    running = min(filter(None, (workload.running, present)), default=None) if workload.running else None
    if running == 1 or present == 1:
        return None
    if running is None:
        why = "set it below the number running when the pool fills, and requests queue instead of being preempted"
        return Fix([Change(SEQUENCES, present, None, "down")], why, "fewer requests at a time")
    new = max(1, int(running / _GROWTH_MARGIN))
    why = f"{running:,} requests filled the pool; {new:,} leave them room to grow, so none is preempted"
    return Fix([Change(SEQUENCES, present, new, "down")], why, "the other requests wait in the queue")


def _more_swap(ctx: FailureContext) -> Fix | None:
    if not ctx.failure.fatal or _ran_out_of_blocks(ctx):
        return None
    present = ctx.count("--swap-space")
    change = Change("--swap-space", present, 4 * present if present else None, "up")
    return Fix([change], "preempted requests with several sequences (n > 1) wait there", "that much host RAM a GPU")


def _pressure(pool: Pool, workload: Workload) -> str:
    size = f" of {pool.tokens:,} tokens" if pool.tokens else ""
    full = f"reached {workload.kv_usage:.0%}" if workload.kv_usage else "was full"
    figures = [
        f"{counted(workload.running, 'request')} running" if workload.running else None,
        f"{workload.waiting:,} waiting" if workload.waiting else None,
        counted(workload.preemptions, "preemption") if workload.preemptions else None,
    ]
    known = [figure for figure in figures if figure]
    return f"The KV pool{size} {full}" + (f", with {listing(known)}." if known else ".")

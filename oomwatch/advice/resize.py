"""Which setting moves the KV pool's size, and by how much."""

import math
from dataclasses import dataclass

from oomwatch.advice.pool import BLOCKS, CPU_POOL, Pool, is_pinned
from oomwatch.advice.room import ceiling, measured_room, reserve_bytes, room_for_pinned_pool
from oomwatch.engine.budget import pool_for_utilization
from oomwatch.engine.flags import parse_int
from oomwatch.memory.failure_context import POOL_BYTES, UTILIZATION, FailureContext
from oomwatch.records.incident import Change
from oomwatch.records.units import GIB

_USUAL_UTILIZATION = 0.9
# Above this, failures in warm-up and in serving become common whatever the ledger says.
_HIGHEST_ADVISED = 0.95
# With the GPU's size unknown, a utilization is named only for a server that is clearly below the usual one.
_CLEARLY_LOW, _NEARLY_HIGHEST = 0.85, 0.93
_BLIND_STEP = 0.05
# A pool is about a quarter of a tight GPU.
_GPUS_TO_A_POOL = 4


@dataclass(frozen=True, slots=True)
class Resize:
    change: Change
    # By how much the pool moves, in either direction, and its size after; None where the figures don't tell.
    moved: int | None = None
    size: int | None = None


def smaller(ctx: FailureContext, pool: Pool, wanted: int | None, blind_step: float = _BLIND_STEP) -> Resize | None:
    """Take at least `wanted` bytes from the pool; without figures, `blind_step` of the GPU."""
    if is_pinned(ctx):
        cut = wanted / pool.size if wanted and pool.size and pool.size > 0 else _GPUS_TO_A_POOL * blind_step
        return _pinned(ctx, pool, 1 - cut)
    share = ctx.likely_utilization
    step = math.ceil(100 * wanted / ctx.total - 1e-6) / 100 if wanted and ctx.total else blind_step
    if share is None:
        moved = round(step * ctx.total) if ctx.total else None
        size = pool.size - moved if pool.size is not None and moved else None
        return Resize(Change(UTILIZATION, direction="down"), moved, size)
    # With the extensible cache, the top of the range goes to the context and a margin, not to the pool.
    top = min(share, ceiling(ctx, 0) or _HIGHEST_ADVISED) if ctx.rules.extensible else share
    new_share = math.floor(100 * (top - step) + 1e-6) / 100
    return _by_utilization(ctx, pool, share, new_share) if new_share >= _BLIND_STEP else None


def larger(ctx: FailureContext, pool: Pool, wanted: int | None, factor: float = 2) -> Resize | None:
    """Add `wanted` bytes, or as much of them as is safe. Without that figure a pinned pool grows by `factor`."""
    if is_pinned(ctx):
        return _larger_pinned(ctx, pool, wanted, factor)
    share = ctx.likely_utilization
    if share is not None and share >= _NEARLY_HIGHEST and not ctx.total:
        return None
    if share is None or not ctx.total:
        new = _USUAL_UTILIZATION if share is not None and share <= _CLEARLY_LOW else None
        return Resize(Change(UTILIZATION, ctx.utilization, new, "up"))
    limits = [_HIGHEST_ADVISED, ceiling(ctx, reserve_bytes(ctx.total)) or 0]
    if (room := measured_room(ctx)) is not None:
        limits.append(math.floor(100 * (share + room / ctx.total)) / 100)
    if wanted:
        limits.append(math.ceil(100 * (share + wanted / ctx.total)) / 100)
    return _by_utilization(ctx, pool, share, min(limits)) if min(limits) > share + 0.005 else None


def _larger_pinned(ctx: FailureContext, pool: Pool, wanted: int | None, factor: float) -> Resize | None:
    if not pool.size or pool.size <= 0:
        return _pinned(ctx, pool, factor)
    room, extra = room_for_pinned_pool(ctx), wanted or round((factor - 1) * pool.size)
    if room is not None and extra > room:
        extra = room - (pool.size + room) // 100  # the new size is rounded up
        if extra < pool.size / 20:
            return None
    resize = _pinned(ctx, pool, 1 + extra / pool.size)
    return resize if resize and (room is None or (resize.moved or 0) <= room) else None


def _pinned(ctx: FailureContext, pool: Pool, factor: float) -> Resize | None:
    """Scale whichever setting pins the pool. On the CPU the variable wins over the flag, and is in whole GiB."""
    if factor <= 0:
        return None
    present: float | None
    if blocks := ctx.count(BLOCKS):
        name, present, shown = BLOCKS, blocks, blocks
    elif ctx.on_cpu and (CPU_POOL in ctx.launch.env or not ctx.count(POOL_BYTES)):
        shown = parse_int(ctx.launch.env.get(CPU_POOL)) or 0
        name, present = f"env:{CPU_POOL}", shown or (pool.size / GIB if pool.size and pool.size > 0 else None)
    else:
        name, present, shown = POOL_BYTES, ctx.count(POOL_BYTES), ctx.count(POOL_BYTES) or 0
    new = None if present is None else _rounded(present * factor, up=factor > 1)
    if new is not None and (new < 1 or new == present):
        return None
    change = Change(name, shown or None, new, "up" if factor > 1 else "down")
    if new is None or not present or not pool.size:
        return Resize(change)
    size = round(pool.size * new / present)
    return Resize(change, abs(size - pool.size), size)


def _rounded(number: float, up: bool) -> int:
    """A whole number of three significant digits."""
    unit: int = 10 ** max(0, len(str(int(number))) - 3)
    return unit * (math.ceil(number / unit - 1e-6) if up else int(number / unit))


def _by_utilization(ctx: FailureContext, pool: Pool, share: float, new_share: float) -> Resize:
    change = Change(UTILIZATION, ctx.utilization, new_share, "up" if new_share > share else "down")
    if not ctx.total:
        return Resize(change)
    before, after = (pool_for_utilization(ctx.rules, ctx.ledger, each) or 0 for each in (share, new_share))
    moved = after - before
    return Resize(change, abs(moved), None if pool.size is None else pool.size + moved)

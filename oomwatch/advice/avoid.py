"""Tempting changes, and why each would do nothing, or harm, in a kind of failure."""

from oomwatch.advice.actions import breaks_with_expandable_segments
from oomwatch.memory.failure_context import CHUNKING, CONTEXT, SEQUENCES, UTILIZATION, FailureContext
from oomwatch.records.incident import Avoid

RAISING_UTILIZATION = f"raising {UTILIZATION}"
LOWERING_UTILIZATION = f"lowering {UTILIZATION}"
FP8_CACHE = "--kv-cache-dtype fp8"


def when_headroom_ran_out(ctx: FailureContext) -> list[Avoid | None]:
    """The pool existed, and something beside it didn't fit."""
    pinned, chunked = ctx.rules.pinned, ctx.switch(CHUNKING)
    return [
        _idle_utilization() if pinned else Avoid(RAISING_UTILIZATION, "enlarges the KV pool and leaves even less room"),
        Avoid(FP8_CACHE, "same pool size, so it frees nothing"),
        None if pinned else Avoid("quantizing the weights alone", "the saving goes to the KV pool, not to headroom"),
        Avoid(f"lowering {CONTEXT} alone", "the pool keeps its size") if chunked and not ctx.point.serving else None,
        Avoid("expandable_segments:True", "stops start-up with sleep mode or a KV connector")
        if breaks_with_expandable_segments(ctx)
        else None,
    ]


def before_the_pool(ctx: FailureContext) -> list[Avoid | None]:
    return [
        Avoid(f"changing {UTILIZATION}", "it only sizes the KV pool, which comes after this step"),
        Avoid(FP8_CACHE, "it only packs the KV pool, which comes after this step"),
        Avoid(f"lowering {CONTEXT} or {SEQUENCES}", "the weights are the same size whatever they are")
        if ctx.point.stage in ("weights", None)
        else None,
    ]


def when_the_pool_is_too_small(ctx: FailureContext) -> list[Avoid | None]:
    ignored = ctx.rules.pinned or "VLLM_CPU_KVCACHE_SPACE" in ctx.launch.env
    return [
        _idle_utilization() if ignored else Avoid(LOWERING_UTILIZATION, "shrinks the KV pool further"),
        Avoid("turning prefix caching off", "cached blocks already count as free") if ctx.point.serving else None,
        Avoid("--swap-space", "it is host RAM, and adds nothing to the pool")
        if not ctx.point.serving and not ctx.on_cpu and ctx.has_flag("--swap-space")
        else None,
    ]


def when_it_is_not_the_gpu(ctx: FailureContext, reason: str) -> list[Avoid | None]:
    return [] if ctx.on_cpu else [Avoid(f"changing {UTILIZATION}", reason)]


def _idle_utilization() -> Avoid:
    return Avoid(f"changing {UTILIZATION}", "the pool is pinned, so it sizes nothing")

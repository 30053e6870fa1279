"""Making the KV pool hold more tokens."""

from oomwatch.advice.pool import Pool
from oomwatch.advice.resize import Resize
from oomwatch.memory.failure_context import UTILIZATION, FailureContext
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import format_bytes

_KV_DTYPE = "--kv-cache-dtype"


def larger_pool_fix(ctx: FailureContext, pool: Pool, resize: Resize) -> Fix:
    memory = "host RAM" if ctx.on_cpu else "GPU memory"
    if resize.moved is None:
        if resize.change.name != UTILIZATION:
            return Fix([resize.change], "enlarges the KV pool", f"needs that much more free {memory}")
        return Fix(
            [resize.change],
            "each 0.01 more gives the KV pool 1% of the GPU",
            "less headroom: stay at or below 0.95, and only on a GPU that nothing else uses",
        )
    why = f"adds {format_bytes(resize.moved)} to the KV pool"
    if pool.tokens and pool.size and pool.size > 0 and resize.size:
        why += f", which grows from {pool.tokens:,} to about {pool.tokens * resize.size // pool.size:,} tokens"
    elif resize.size:
        why += f", which becomes {format_bytes(resize.size)}"
    return Fix([resize.change], why, f"{format_bytes(resize.moved)} less free {memory}")


def eight_bit_cache(ctx: FailureContext, pool: Pool) -> Fix | None:
    present = ctx.text(_KV_DTYPE)
    if ctx.on_cpu or present not in (None, "auto", "float16", "bfloat16") or ctx.count("--num-gpu-blocks-override"):
        return None
    holds = f"about {2 * pool.tokens:,} tokens" if pool.tokens else "about twice the tokens"
    return Fix(
        [Change(_KV_DTYPE, present, "fp8", "set")],
        f"the same pool holds {holds}" + ("" if present else ", unless the cache is already 8-bit"),
        "a little accuracy; not every GPU and attention backend supports it",
    )

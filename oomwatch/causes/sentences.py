"""Sentences that several rules share. Each is None where its figures are missing."""

from oomwatch.engine.placement import gpu_count
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.tensors import name_tensor
from oomwatch.records.units import GIB, format_bytes, listing, share_of, shortened

_MAX_QUOTE_CHARACTERS = 300


def needed_and_free(ctx: FailureContext, subject: str) -> str:
    """'The sampler needed 786 MiB (1,024 sequences x 201,088 vocabulary x 4 bytes); 298 MiB were free.'"""
    requested, free = ctx.allocation.requested_bytes, ctx.allocation.free_bytes
    if requested is None:
        return f"{subject} ran out of memory; this error gives no sizes."
    tensor = name_tensor(ctx)
    needed = f"{subject} needed {format_bytes(requested)}" + (f" ({tensor})" if tensor else "")
    if free is None:
        return f"{needed} and didn't get it."
    if free >= requested and ctx.allocation.allowed_bytes:
        return f"{needed}, which would have passed PyTorch's cap of {format_bytes(ctx.allocation.allowed_bytes)}."
    if free >= requested:
        return f"{needed}, which the driver refused although it counted {format_bytes(free)} as free."
    return f"{needed}; {format_bytes(free)} were free."


def pool_share(ctx: FailureContext) -> str | None:
    pool = ctx.ledger.kv_pool_bytes
    if not pool or not ctx.total:
        return None
    return f"The KV pool had taken {share_of(pool, ctx.total)}."


def weights_share(ctx: FailureContext) -> str | None:
    weights = ctx.case.memory.weights_bytes
    if not weights or not ctx.total:
        return None
    return f"The weights had taken {share_of(weights, ctx.total)}; there was no KV pool yet."


def outside_budget(ctx: FailureContext) -> str | None:
    """What the utilization left over, and what used it."""
    share, ledger, rules = ctx.utilization, ctx.ledger, ctx.rules
    if share is None or not ctx.total or rules.pinned or rules.extensible or share == 1:
        return None
    room = ctx.total * (1 - share)
    parts = (
        ("the CUDA and NCCL context", "context_bytes", rules.context_inside),
        ("CUDA graphs", "cuda_graph_bytes", rules.graphs_inside),
        ("other processes", "other_processes_bytes", rules.other_processes_inside),
    )
    users = [(name, part) for name, part, inside in parts if not inside and (getattr(ledger, part) or 0) > GIB / 10]
    sentence = f"Utilization {share:g} leaves {format_bytes(room)} outside vLLM's budget"
    taken = sum(getattr(ledger, part) for _, part in users) / room
    if taken < 0.5:
        return f"{sentence}."
    named = listing([f"{name} ({ledger_figure(ctx, part)})" for name, part in users])
    return f"{sentence}, and {named} used {'all' if taken >= 1 else 'nearly all' if taken > 0.8 else 'most'} of that."


def ledger_figure(ctx: FailureContext, part: str) -> str:
    about = "about " if ctx.ledger.basis.get(part) == "estimated" else ""
    return about + format_bytes(getattr(ctx.ledger, part) or 0)


def quoted(text: str) -> str:
    line = " ".join(text[: 4 * _MAX_QUOTE_CHARACTERS].partition("\\nCUDA kernel errors")[0].split())
    return shortened(line, _MAX_QUOTE_CHARACTERS)


def likely_size(ctx: FailureContext) -> str | None:
    """Return what the config or the name says of the weights, where the log never printed their size."""
    weights, gpus = ctx.weights, gpu_count(ctx.launch)
    if weights is None or ctx.memory.weights_bytes is not None:
        return None
    size = f"about {format_bytes(weights)}" + (f" on each of {gpus} GPUs" if gpus > 1 else "")
    return f"Going by the model's {'config' if ctx.case.shape else 'name'}, the weights come to {size}."

"""`no_kv_budget`: nothing was left for the pool."""

from oomwatch.causes.hints import may_take_pictures, pool_shortage
from oomwatch.causes.sentences import ledger_figure, likely_size
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.engine.network import network_libraries
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.units import format_bytes, listing, share_of


def no_kv_budget(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "no_kv_blocks":
        return None
    summary = [_budget(ctx), _spent(ctx) or likely_size(ctx), _network(ctx), _left(ctx)]
    shortages = [pool_shortage(ctx, "budget"), Shortage("media") if may_take_pictures(ctx) else None]
    if signs.says(ctx.failure, *signs.CPU_BUDGET_SPENT):
        summary = ["On the CPU backend the utilization is a share of host RAM. The weights and the runtime used it up."]
        shortages = [Shortage("cpu_share")]
    elif signs.says(ctx.failure, *signs.MEDIA_DECODERS):
        summary = ["Decoding video on the GPU reserves part of the KV pool's memory. Here it left nothing."]
        shortages = [Shortage("decoders")]
    return Verdict("no_kv_budget", "high", summary, shortages, headline="No memory left for the KV pool")


def _charged_graphs(ctx: FailureContext) -> int:
    """Of the versions that log an estimate, all but the first take it out of the pool."""
    charged = ctx.rules.graphs_inside or ctx.launch.version is None
    return (ctx.case.memory.cuda_graph_estimate_bytes or 0) if charged else 0


def _budget(ctx: FailureContext) -> str | None:
    if not ctx.total or not ctx.utilization or ctx.rules.pinned:
        return None
    budget = share_of(round(ctx.total * ctx.utilization), ctx.total)
    return f"Utilization {ctx.utilization:g} gives vLLM {budget}."


def _spent(ctx: FailureContext) -> str | None:
    parts = (("weights", "weights_bytes"), ("activations", "activation_bytes"), ("non-torch memory", "non_torch_bytes"))
    known = [f"{name} {ledger_figure(ctx, part)}" for name, part in parts if getattr(ctx.ledger, part)]
    if graphs := _charged_graphs(ctx):
        known.append(f"an estimate of {format_bytes(graphs)} for CUDA graphs")
    return f"Charged to the budget: {listing(known)}." if known else None


def _network(ctx: FailureContext) -> str | None:
    names = network_libraries(ctx.launch) if ctx.ledger.non_torch_bytes else []
    return f"The non-torch memory includes vLLM's own buffers for {listing(names)}." if names else None


def _left(ctx: FailureContext) -> str:
    size = ctx.memory.kv_pool_bytes
    if ctx.memory.pool_committed:
        return "After the warm-up vLLM sized the KV pool again, with a margin, and nothing was left."
    if size is not None and size < 0:
        return f"The budget was overdrawn by {format_bytes(-size)} before the KV pool got anything."
    return "The weights and the memory profile's peak left nothing for the KV pool."

"""`cuda_graphs`: out of memory while capturing them."""

from oomwatch.causes.sentences import needed_and_free, outside_budget, pool_share, weights_share
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage


def cuda_graphs(ctx: FailureContext) -> Verdict | None:
    estimating = ctx.failed_loading("profile") and ctx.point.work == "graphs"
    if not estimating and not (ctx.failed_loading("graph_capture") and not ctx.switch("--enforce-eager")):
        return None
    summary: list[str | None] = [needed_and_free(ctx, "Capturing CUDA graphs")]
    if estimating or ctx.rules.extensible:
        summary += ["vLLM does that before it allocates the KV pool.", weights_share(ctx)]
    else:
        summary += [pool_share(ctx), outside_budget(ctx) or "Graphs are captured in what the KV pool leaves over."]
    shortage = Shortage("graph_estimate" if estimating and not ctx.rules.extensible else "graphs")
    return Verdict("cuda_graphs", "high" if estimating else ctx.point.confidence, summary, [shortage])

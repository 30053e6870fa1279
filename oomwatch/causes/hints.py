"""What several rules read from a failure."""

from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage, Step
from oomwatch.memory.stand_ins import names_pictures
from oomwatch.records.vocabulary import Stage

_STEPS: dict[Stage, Step] = {
    "init": "weights",
    "weights": "weights",
    "profile": "profile",
    "kv_alloc": "allocation",
    "graph_capture": "graphs",
    "warmup": "sampler",
}


def pool_shortage(ctx: FailureContext, step: Step) -> Shortage:
    """An extensible pool is checked twice, and most refusals come from the first check."""
    return Shortage("provisional" if ctx.rules.extensible and not ctx.memory.pool_committed else step)


def may_take_pictures(ctx: FailureContext) -> bool:
    if ctx.case.shape and not ctx.switch("--language-model-only"):
        return ctx.case.shape.encoder is not None
    return names_pictures(ctx.launch) or bool(ctx.failure.figures.multimodal_tokens)


def allocation_shortage(ctx: FailureContext) -> Shortage:
    """Return the step of a failed allocation, by its stage or by the work that was under way."""
    point = ctx.point
    if point.stage in _STEPS:
        step = _STEPS[point.stage]
        # V0 has no warm-up of its own, and an extensible pool isn't allocated until the end.
        step = "graphs" if step == "sampler" and ctx.on_v0 else step
        return Shortage("sampler" if step == "allocation" and ctx.rules.extensible else step)
    return Shortage("serving", point.work or ("prefill" if ctx.failure.step else None))

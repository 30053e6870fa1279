"""Fixes for a start that would fail: the failure is foreseen, and diagnosed as a real one would be."""

from dataclasses import replace

from oomwatch.advice.refusals import find_refusals
from oomwatch.causes.diagnosis import diagnose
from oomwatch.memory.checks import Check, Step, deciding, run_checks
from oomwatch.memory.failure_context import CONTEXT, POOL_BYTES, UTILIZATION
from oomwatch.memory.model import Estimator, MemoryModel
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, FailedStep, Failure, FailureKind, Figures
from oomwatch.records.incident import Change, Fix, Incident
from oomwatch.records.launch import StartupMemory
from oomwatch.records.vocabulary import Stage

_REFUSED: dict[Step, FailureKind] = {
    "free_check": "free_memory_check",
    "budget": "no_kv_blocks",
    "context": "context_too_long",
    "state": "state_cache",
}
_STAGES: dict[Step, Stage] = {
    "weights": "weights",
    "profile": "profile",
    "allocation": "kv_alloc",
    "graphs": "graph_capture",
    "sampler": "warmup",
}
# One change often only moves the failure on to the next step.
_MOST_STEPS = 5
_POOL_FLAGS = (UTILIZATION, CONTEXT, POOL_BYTES)
_LOWERED_FOR: dict[Step, str] = {
    "free_check": "asks for no more than is free",
    "allocation": "keeps the pool within what is free",
    "graphs": "leaves room for CUDA graphs, which come after the pool",
    "sampler": "leaves room for the sampler's warm-up, which comes after the pool",
}


def foreseen_incident(model: MemoryModel, check: Check) -> Incident:
    """The failure at the bad end of the estimate's range, so that its fixes clear the whole range."""
    layout, available = check.rank.layout, check.available_bytes - check.error_bytes
    failure = Failure(_REFUSED.get(check.step, "gpu_allocation"), "", serving=False, stage=_STAGES.get(check.step))
    memory, total = _memory(model, check), model.setup.total_bytes
    if check.step == "free_check":
        failure.allocation = Allocation(total_bytes=total, free_bytes=available)
    elif check.step in _REFUSED:
        memory.kv_pool_bytes = available
        failure.figures = Figures(
            kv_needed_bytes=layout.needed_bytes(model.max_model_len),
            fitting_tokens=layout.longest_context(available),
            state_blocks=layout.blocks(available),
        )
    else:
        failure.allocation = Allocation(requested_bytes=max(1, check.needed_bytes - available), total_bytes=total)
        failure.related = ["warming up sampler"] if check.step == "sampler" else []
    return _diagnosed(model, failure, memory)


def foreseen_peak(model: MemoryModel, check: Check, missing_bytes: int) -> Incident:
    """It starts, and runs out at its first full batch."""
    step = FailedStep(prefill_requests=1, prefill_tokens=model.setup.batched_tokens)
    allocation = Allocation(requested_bytes=missing_bytes, total_bytes=model.setup.total_bytes)
    failure = Failure("gpu_allocation", "", serving=True, allocation=allocation, step=step)
    return _diagnosed(model, failure, _memory(model, check))


def tried_fixes(fixes: list[Fix], model: MemoryModel, estimator: Estimator) -> list[Fix]:
    """Those after which it starts, each with whatever else that takes."""
    if not model.tightest.parts.other_processes.size:
        fixes = [fix for fix in fixes if all(change.name != "action:free_gpu" for change in fix.changes)]
    tried = [_completed(fix, model, estimator) if not is_action(fix) else fix for fix in fixes]
    kept = [fix for fix in tried if fix and not _takes_smaller_weights(fix)]
    smaller = [fix for fix in fixes if _takes_smaller_weights(fix)]
    return kept + (smaller if not kept or _four_bits_load(model, estimator) else [])


def is_action(fix: Fix) -> bool:
    return any(change.name.startswith("action:") for change in fix.changes)


def _takes_smaller_weights(fix: Fix) -> bool:
    return any(change.name == "action:smaller_weights" for change in fix.changes)


def _four_bits_load(model: MemoryModel, estimator: Estimator) -> bool:
    after = estimator(model.setup.changed([Change("--quantization", to="awq")]))
    return model.setup.stand_in or after.tightest.pool.size > 0


def _completed(fix: Fix, model: MemoryModel, estimator: Estimator) -> Fix | None:
    steps, lowered_for = [fix], None
    while len(steps) <= _MOST_STEPS:
        changes = _joined([change for step in steps for change in step.changes])
        if any(change.to is None and change.direction != "unset" for change in changes):
            return None
        after = estimator(model.setup.changed(changes))
        check, refusals = deciding(run_checks(after)), find_refusals(after.setup)
        if check.passes and not refusals:
            return fix if len(steps) == 1 else _as_one(steps, changes, after, lowered_for)
        further = [refusals[0].fix] if refusals else foreseen_incident(after, check).fixes
        # One that needs more GPUs or another checkpoint as well is no fix of its own.
        if not further or is_action(further[0]):
            return None
        steps.append(further[0])
        if _lowers_utilization(further[0].changes):
            lowered_for = _LOWERED_FOR.get(check.step, lowered_for)
    return None


def _lowers_utilization(changes: list[Change]) -> bool:
    return any((change.name, change.direction) == (UTILIZATION, "down") for change in changes)


def _joined(changes: list[Change]) -> list[Change]:
    """A flag that is changed twice goes from its first value to its last."""
    joined: dict[str, Change] = {}
    for change in changes:
        start = joined.get(change.name, change).from_
        joined[change.name] = replace(change, from_=start)
        if isinstance(start, int | float) and isinstance(change.to, int | float) and change.direction in ("up", "down"):
            joined[change.name] = replace(change, from_=start, direction="up" if change.to > start else "down")
    return [change for change in joined.values() if change.to != change.from_ or change.to is None]


def _as_one(steps: list[Fix], changes: list[Change], after: MemoryModel, lowered_for: str | None) -> Fix:
    """What each step said of the pool is out of date, so that is said once, of the outcome."""
    others = [step for step in steps if any(change.name not in _POOL_FLAGS for change in step.changes)]
    outcome = f"requests of up to {after.max_model_len:,} tokens, in a pool of {after.kv_tokens:,}"
    why = [step.why for step in others]
    if lowered_for and _lowers_utilization(changes):
        why.append(f"the lower utilization {lowered_for}")
    why.append("the pool and the context are sized to fit each other and the GPU")
    costs = [cost for step in others for cost in step.cost.split("; ") if cost and "limited to" not in cost]
    return Fix(changes, "; ".join(why), "; ".join([*costs, outcome]))


def _memory(model: MemoryModel, check: Check) -> StartupMemory:
    rank, total = check.rank, model.setup.total_bytes
    memory = StartupMemory(total_bytes=total, weights_bytes=rank.parts.weights.size)
    if total:
        memory.free_at_start_bytes = total - rank.parts.context.size - rank.parts.other_processes.size
    if check.step not in ("free_check", "weights", "profile"):
        memory.activation_bytes, memory.non_torch_bytes = rank.parts.activation.size, rank.parts.non_torch.size
        memory.cuda_graph_bytes, memory.kv_pool_bytes = rank.parts.cuda_graph.size, rank.pool.size
    if check.step in ("allocation", "graphs", "sampler"):
        memory.kv_tokens = model.kv_tokens
        memory.max_concurrency = rank.layout.concurrency(rank.pool.size, model.max_model_len)
    return memory


def _diagnosed(model: MemoryModel, failure: Failure, memory: StartupMemory) -> Incident:
    setup = model.setup
    # Its use now says nothing of the failure; its neighbours do.
    gpus = [replace(setup.gpu, used_bytes=None)] if setup.gpu and setup.gpu.other_bytes else []
    return diagnose(Case(failure, setup.settled, memory, shape=None if setup.stand_in else setup.shape, gpus=gpus))

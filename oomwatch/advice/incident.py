"""The advice for one failure, from the shortages that its rule found."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from oomwatch.advice.actions import ACTIONS, EXPANDABLE, breaks_with_expandable_segments, smaller_model
from oomwatch.advice.directions import changes_to_avoid, direction_fixes
from oomwatch.advice.host import host_at_failure, with_host
from oomwatch.advice.levers import CHUNKING, CONTEXT, FREE_GPU, SEQUENCES, UTILIZATION
from oomwatch.advice.plans import changed_names, with_command
from oomwatch.advice.solver import MOST_FIXES, solve
from oomwatch.memory.calibration import model_of
from oomwatch.memory.checks import FILLING_THE_POOL, check_of
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.host import Host
from oomwatch.memory.model import MemoryModel
from oomwatch.memory.shortage import STEPS, Shortage
from oomwatch.records.incident import Avoid, Change, Fix

_NOT_THE_GPU = {"host": "it is the host's RAM that ran out", "shm": "/dev/shm is host RAM with a limit of its own"}


def advise(ctx: FailureContext, shortages: Sequence[Shortage]) -> tuple[list[Fix], list[Avoid]]:
    """Return the fixes in the order of their shortages, and what to avoid."""
    models = {shortage: model_of(ctx.facts(shortage)) for shortage in shortages if shortage.step in STEPS}
    solved = {shortage: _sized_fixes(ctx, model, shortage) for shortage, model in models.items()}
    freeing = [fix for fixes in solved.values() for fix in fixes if changed_names(fix) & {FREE_GPU}]
    fixes: list[Fix] = []
    for shortage in shortages:
        found = solved[shortage] if shortage in solved else ACTIONS[shortage.step](ctx)  # type: ignore[index]
        if shortage.step == "neighbour" and freeing:
            # The solver knows what else it takes, and the action whom to stop.
            alone = len(freeing[0].changes) == 1
            found = [replace(freeing[0], why=found[0].why if alone else freeing[0].why)]
        if shortage.condition:
            found = [replace(fix, why=f"{shortage.condition}: {fix.why}", checked=None) for fix in found[:1]]
        # The later shortages get a place too.
        fixes += found[: MOST_FIXES - (shortage is not shortages[-1])]
    if any(fix.checked for fix in fixes):
        # What the allocator would gain can't be checked.
        fixes.sort(key=lambda fix: EXPANDABLE in str(fix.changes[0].to))
    # A direction adds nothing to a fix that has a value for the same flag.
    valued = {change.name for fix in fixes for change in fix.changes if change.to is not None}
    distinct: dict[frozenset[str], Fix] = {}
    for fix in fixes:
        if fix.changes[0].to is not None or fix.changes[0].direction == "unset" or not changed_names(fix) <= valued:
            distinct.setdefault(frozenset(changed_names(fix)), fix)
    fixes = list(distinct.values())[:MOST_FIXES]
    host = host_at_failure(ctx)
    fixes = [_finished(ctx, fix, shortages, host) for fix in fixes or [smaller_model()] * bool(models)]
    return fixes, _avoid(ctx, shortages, models, fixes)


def _sized_fixes(ctx: FailureContext, model: MemoryModel, shortage: Shortage) -> list[Fix]:
    check = check_of(model, shortage.step)
    if check is None:
        # This version has no such step, as far as is known; something didn't fit beside the pool.
        fallback = replace(shortage, step="serving")
        return [] if fallback == shortage else _sized_fixes(ctx, model_of(ctx.facts(fallback)), fallback)
    fixes = solve(model) if _has_figures(ctx, model, shortage) else []
    valued = [fix for fix in fixes if all(_as_known(ctx, change).to == change.to for change in fix.changes)]
    if not model.unknown or (valued and valued[0] is fixes[0]):
        return valued or [smaller_model()]
    missing = ctx.allocation.requested_bytes or (shortage.missing_bytes or 0) // 3
    return direction_fixes(model, check, missing, partial(_as_known, ctx))


def _has_figures(ctx: FailureContext, model: MemoryModel, shortage: Shortage) -> bool:
    """Return whether enough is known to size a change for this step."""
    if shortage.condition or (ctx.on_cpu and shortage.step not in FILLING_THE_POOL):
        return False
    if shortage.step in FILLING_THE_POOL:
        facts, workload = ctx.facts(shortage), ctx.failure.workload
        counted = ctx.failure.figures.state_blocks or (shortage.step == "demand" and workload and workload.running)
        seen = facts.memory.kv_pool_bytes or facts.pool_tokens or counted
        return bool(seen) or not model.unknown & {"total", "weights"}
    sized = shortage.step not in ("weights", "profile") and ctx.memory.weights_bytes and ctx.memory.kv_pool_bytes
    return bool(sized or (ctx.total and ctx.weights))


def _finished(ctx: FailureContext, fix: Fix, shortages: Sequence[Shortage], host: Host) -> Fix:
    fix = replace(fix, changes=[_as_known(ctx, change) for change in fix.changes])
    if any(change.name.startswith("--") for change in fix.changes) and FREE_GPU not in changed_names(fix):
        if any(trend.what == "neighbour" for trend in ctx.case.trends):
            fix.cost += "; it assumes that the other process stops growing"
        if any(shortage.step == "leak" for shortage in shortages):
            fix.cost, fix.checked = f"{fix.cost}; it only postpones the failure", None
    return with_command(with_host(fix, ctx.launch, host), ctx.launch)


def _as_known(ctx: FailureContext, change: Change) -> Change:
    """A value that was sized from an assumed default is left open: the real one may be on its other side."""
    if not change.name.startswith("--") or ctx.text(change.name) is not None or change.name == CHUNKING:
        return change
    if change.name == SEQUENCES and ctx.failure.figures.warmup_requests:
        return change
    step, workload = ctx.failure.step, ctx.failure.workload
    seen = {
        "--max-num-batched-tokens": step and step.prefill_tokens + step.decode_tokens,
        SEQUENCES: workload and workload.running,
    }.get(change.name)
    below_seen = seen and isinstance(change.to, int) and change.to < seen
    sized = change.direction in ("set", "unset") or below_seen or ctx.at_default(change.name)
    # The model's own limit on the context is unknown without its config.
    unknown_limit = change.name == CONTEXT and ctx.case.shape is None and change.to != "auto"
    return replace(change, from_=None, to=change.to if sized and not unknown_limit else None)


def _avoid(
    ctx: FailureContext, shortages: Sequence[Shortage], models: dict[Shortage, MemoryModel], fixes: list[Fix]
) -> list[Avoid]:
    if len(models) == 1 and not (shortage := next(iter(models))).condition:
        avoid = changes_to_avoid(models[shortage], shortage.step, fixes)
        if shortage.step == "serving" and breaks_with_expandable_segments(ctx):
            avoid.append(Avoid(EXPANDABLE, "stops start-up with sleep mode or a KV connector"))
        return avoid
    if models or ctx.on_cpu:
        return []
    if not shortages:
        return [Avoid("tuning memory flags", "nothing shows that memory ran out")]
    reasons = [_NOT_THE_GPU[shortage.step] for shortage in shortages if shortage.step in _NOT_THE_GPU]
    return [Avoid(f"changing {UTILIZATION}", reason) for reason in reasons[:1]]

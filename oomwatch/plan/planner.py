"""Puts a Plan together."""

from dataclasses import replace

from oomwatch.advice.goals import SERVING_ROOM_BYTES, judge_goal, reaching_fixes, shortening_fixes, thrifty_fix
from oomwatch.advice.refusals import find_refusals
from oomwatch.engine.cards import cards_sold_as
from oomwatch.engine.command import corrected_command, parse_command
from oomwatch.memory.checks import Check, deciding, run_checks, starts
from oomwatch.memory.model import Estimator, MemoryModel, estimate_model
from oomwatch.memory.setup import Setup
from oomwatch.plan.fixes import foreseen_incident, foreseen_peak, is_action, tried_fixes
from oomwatch.plan.notes import flag_notes, model_notes
from oomwatch.plan.summary import summarize
from oomwatch.records.incident import Fix
from oomwatch.records.launch import Launch
from oomwatch.records.plan import Goal, Plan
from oomwatch.records.units import format_bytes

_MOST_FIXES = 4


def make_plan(
    setup: Setup, estimator: Estimator = estimate_model, context: int | None = None, concurrency: int | None = None
) -> Plan:
    model = estimator(setup)
    check = deciding(run_checks(model))
    plan = _figures(model, check)
    plan.notes = flag_notes(setup) + model_notes(model)
    _warn_of_nominal_size(plan, setup, estimator)
    if context or concurrency:
        plan.goal = judge_goal(model, context or model.max_model_len, concurrency or 1)
    if refusals := find_refusals(setup):
        plan.fits, plan.cause = False, "not_memory"
        plan.summary = " ".join(refusal.summary for refusal in refusals)
        plan.goal = plan.goal and replace(plan.goal, reached=False)
        fixes = [refusal.fix for refusal in refusals]
        why, cost = "; ".join(fix.why for fix in fixes), "; ".join(fix.cost for fix in fixes if fix.cost)
        fix = Fix([change for fix in fixes for change in fix.changes], why, cost)
        plan.fixes = tried_fixes([fix], model, estimator)
        if not plan.fixes:
            after = estimator(setup.changed(fix.changes))
            if not (still := deciding(run_checks(after))).passes:
                plan.summary += f" With that corrected, memory is the next problem. {summarize(after, still)}"
            plan.fixes = [fix]
    else:
        _add_advice(plan, model, check, estimator)
        if plan.goal:
            _add_goal_fixes(plan, plan.goal, model, estimator)
    plan.fixes = [_with_command(fix, setup.launch) for fix in _distinct(plan.fixes)]
    return plan


def _with_command(fix: Fix, launch: Launch) -> Fix:
    """No command line takes a key out of a YAML file."""
    typed = parse_command(launch.argv or []) if "--config" in launch.flags else None
    removed = {change.name for change in fix.changes if change.direction == "unset"} & launch.flags.keys()
    if typed and removed - typed.flags.keys():
        return replace(fix, why=f"make the change in {launch.flags['--config']}: {fix.why}")
    return replace(fix, command=corrected_command(launch, fix.changes))


def _figures(model: MemoryModel, check: Check) -> Plan:
    setup, rank = model.setup, model.tightest
    pool, ledger = rank.pool, replace(rank.ledger, kv_tokens=model.kv_tokens, basis=dict(rank.ledger.basis))
    ledger.basis["kv_tokens"] = "measured" if model.logged_kv_tokens else "estimated"
    return Plan(
        # Without a GPU, a pool that holds the context doesn't settle it.
        fits=None if check.passes and setup.total_bytes is None else check.passes,
        margin_bytes=check.margin_bytes,
        error_bytes=check.error_bytes + (check.slack_bytes if check.margin_bytes < 0 else 0),
        cause=None if check.passes else check.cause,
        summary=summarize(model, check),
        ledger=ledger,
        kv_pool_range_bytes=(max(0, pool.size - pool.error), max(0, pool.size + pool.error + pool.slack)),
        max_model_len=model.max_model_len,
        longest_context=model.longest_context,
        concurrency=round(rank.layout.concurrency(pool.size, model.max_model_len), 2),
        launch=setup.launch,
        gpu_name=setup.gpu.name if setup.gpu else None,
    )


def _add_advice(plan: Plan, model: MemoryModel, check: Check, estimator: Estimator) -> None:
    headroom = plan.ledger.headroom_bytes
    if not check.passes:
        incident = foreseen_incident(model, check)
    elif headroom is not None and headroom < SERVING_ROOM_BYTES:
        incident = foreseen_peak(model, run_checks(model)[-1], SERVING_ROOM_BYTES - headroom)
    else:
        return
    plan.fixes, plan.avoid = tried_fixes(incident.fixes, model, estimator), incident.avoid
    if check.step in ("profile", "budget", "context") and not any(map(_needs_only_flags, plan.fixes)):
        plan.fixes[:0] = shortening_fixes(model, estimator)
    if not any(map(_needs_only_flags, plan.fixes)):
        # Several flags together may spare a second GPU.
        found = reaching_fixes(judge_goal(model, model.max_model_len, 1), model, estimator)
        point = 1 if check.cause == "other_process" else 0
        if all(map(is_action, plan.fixes)):
            plan.fixes += [fix for fix in found if not _needs_only_flags(fix)]
        plan.fixes[point:point] = [fix for fix in found if _needs_only_flags(fix)][:2]


def _warn_of_nominal_size(plan: Plan, setup: Setup, estimator: Estimator) -> None:
    cards = cards_sold_as(setup.gpu) if setup.gpu else []
    if not cards:
        return
    sizes = ", ".join(f"{card.name} {format_bytes(card.total_bytes or 0)}" for card in cards)
    plan.notes.insert(0, f"The GPU's size was taken as given. On cards sold with that size, CUDA sees less: {sizes}.")
    doubtful = [card.name or "" for card in cards if plan.fits and not starts(estimator(replace(setup, gpu=card)))]
    if doubtful:
        plan.summary += f" But CUDA sees less on a real {' or '.join(doubtful)}, where it may not start: name the card."


def _needs_only_flags(fix: Fix) -> bool:
    return not is_action(fix) and not any(change.name.endswith("-parallel-size") for change in fix.changes)


def _add_goal_fixes(plan: Plan, goal: Goal, model: MemoryModel, estimator: Estimator) -> None:
    limit = model.setup.model_limit
    if goal.reached:
        thrifty = thrifty_fix(goal, model, estimator)
        plan.fixes = [thrifty] if thrifty else plan.fixes
    elif fixes := reaching_fixes(goal, model, estimator):
        plan.fixes = fixes
    elif limit and goal.context > limit:
        plan.notes.insert(0, f"No memory flag reaches {goal.context:,} tokens: the model's config ends at {limit:,}.")
    else:
        plan.notes.insert(0, "No change of flags reaches the goal on up to 8 of these GPUs.")


def _distinct(fixes: list[Fix]) -> list[Fix]:
    """Without those that make all the changes of an earlier one, and more."""
    kept: list[Fix] = []
    for fix in fixes:
        if fix.changes and not any(set(earlier.changes) <= set(fix.changes) for earlier in kept):
            kept.append(fix)
    return kept[:_MOST_FIXES]

"""Puts a Plan together."""

from dataclasses import replace

from oomwatch.advice.directions import changes_to_avoid
from oomwatch.advice.plans import failure_fixes, goal_fixes, refusal_fixes, with_command
from oomwatch.advice.refusals import find_refusals
from oomwatch.engine.cards import cards_sold_as
from oomwatch.memory.checks import Check, check_of, deciding
from oomwatch.memory.host import Host
from oomwatch.memory.model import MemoryModel, later_start
from oomwatch.plan.host import HOST_CAUSES, judge_host
from oomwatch.plan.notes import flag_notes, model_notes
from oomwatch.plan.summary import summarize
from oomwatch.records.incident import Fix
from oomwatch.records.plan import Goal, Plan
from oomwatch.records.units import format_bytes


def make_plan(
    model: MemoryModel, context: int | None = None, concurrency: int | None = None, host: Host | None = None
) -> Plan:
    setup, check, peak = model.setup, deciding(model), check_of(model, "serving")
    plan = _figures(model, check)
    plan.notes = flag_notes(setup) + model_notes(model)
    plan.serves = peak.margin_bytes >= 0 if peak and plan.fits else None
    _warn_of_nominal_size(plan, model)
    loaded = model
    if context or concurrency:
        tokens, requests = context or model.max_model_len, concurrency or 1
        load = replace(model.load, requests=requests, tokens=tokens, least_context=tokens, least_sequences=requests)
        loaded = replace(model, load=load)
        plan.goal = _judge_goal(loaded, check)
    if refusals := find_refusals(setup):
        plan.fits, plan.serves, plan.cause = False, None, "not_memory"
        plan.summary = " ".join(refusal.summary for refusal in refusals)
        plan.goal = plan.goal and replace(plan.goal, reached=False)
        plan.fixes = refusal_fixes(model, refusals)
        after = model.after([change for refusal in refusals for change in refusal.fix.changes])
        if not (still := deciding(after)).passes:
            plan.summary += f" With that corrected, memory is the next problem. {summarize(after, still)}"
    else:
        failing = peak if peak and plan.serves is False else None if check.passes else check
        plan.fixes = _goal_fixes(plan, loaded) or (failure_fixes(model, failing) if failing else [])
        plan.avoid = changes_to_avoid(model, failing.step, plan.fixes) if failing else []
    judge_host(plan, host or Host())
    plan.fixes = [with_command(fix, setup.launch) for fix in plan.fixes]
    return plan


def is_too_close(plan: Plan) -> bool:
    """Return whether the start or the goal is within the estimate's error. A rehearsal has other host limits."""
    if plan.cause in HOST_CAUSES:
        return False
    return (plan.fits is None and plan.cause is not None) or (plan.goal is not None and plan.goal.reached is None)


def _figures(model: MemoryModel, check: Check) -> Plan:
    """The ledger is the usual start's. The verdict, the limits and the range's bottom hold for the first one too."""
    setup, usual, pool = model.setup, later_start(model), model.tightest.pool
    rank = usual.tightest
    ledger = replace(rank.ledger, kv_tokens=usual.kv_tokens, basis=dict(rank.ledger.basis))
    ledger.basis["kv_tokens"] = "measured" if model.logged_kv_tokens else "estimated"
    return Plan(
        # Without a GPU, a pool that holds the context doesn't settle it.
        fits=None if check.passes and setup.total_bytes is None else check.passes,
        margin_bytes=check.margin_bytes,
        error_bytes=0 if check.proven_bytes == 0 else check.error_bytes + check.slack_bytes * (check.margin_bytes < 0),
        cause=None if check.passes else check.cause,
        summary=summarize(model, check),
        ledger=ledger,
        kv_pool_range_bytes=(max(0, pool.size - pool.error), max(0, pool.size + pool.error + pool.slack)),
        max_model_len=model.max_model_len,
        longest_context=model.longest_context,
        concurrency=round(rank.layout.concurrency(rank.pool.size, model.max_model_len), 2),
        launch=setup.launch,
        gpu_name=setup.gpu.name if setup.gpu else None,
    )


def _warn_of_nominal_size(plan: Plan, model: MemoryModel) -> None:
    setup = model.setup
    cards = cards_sold_as(setup.gpu) if setup.gpu else []
    if not cards:
        return
    sizes = ", ".join(f"{card.name} {format_bytes(card.total_bytes or 0)}" for card in cards)
    plan.notes.insert(0, f"The GPU's size was taken as given. On cards sold with that size, CUDA sees less: {sizes}.")
    doubtful = [
        card.name or ""
        for card in cards
        if plan.fits and not deciding(model.estimator(replace(setup, gpu=card))).passes
    ]
    if doubtful:
        plan.summary += f" But CUDA sees less on a real {' or '.join(doubtful)}, where it may not start: name the card."


def _judge_goal(model: MemoryModel, start: Check) -> Goal:
    load, demand = model.load, check_of(model, "demand")
    allowed = load.tokens <= model.max_model_len and load.requests <= model.setup.sequences
    answers = {allowed, start.passes, demand and demand.passes}
    reached = False if False in answers else None if None in answers else True
    return Goal(load.tokens, load.requests, reached, model.tightest.layout.needed_bytes(load.tokens, load.requests))


def _goal_fixes(plan: Plan, model: MemoryModel) -> list[Fix]:
    limit = None if model.setup.launch.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1" else model.setup.model_limit
    if plan.goal is None:
        return []
    if limit and plan.goal.context > limit:
        note = f"No memory flag reaches {plan.goal.context:,} tokens: the model's config ends at {limit:,}."
    elif (fixes := goal_fixes(model, plan.goal.reached)) or plan.goal.reached:
        return fixes
    else:
        note = "No change of flags reaches the goal on up to 8 times these GPUs."
    plan.notes.insert(0, note)
    return []

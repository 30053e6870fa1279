"""The advice for a failure that hasn't happened: a plan's refusals, failing steps and goal, and a warning."""

from dataclasses import replace

from oomwatch.advice.actions import smaller_model
from oomwatch.advice.levers import BATCH, CONTEXT, FREE_GPU, SEQUENCES, SMALLER_WEIGHTS
from oomwatch.advice.pool_size import leeway, moved_pool
from oomwatch.advice.refusals import Refusal, find_refusals
from oomwatch.advice.solver import MOST_FIXES, solve
from oomwatch.advice.wording import clauses
from oomwatch.engine.command import parse_command
from oomwatch.engine.corrected_command import corrected_command, corrected_container, variables_to_set
from oomwatch.engine.flags import effective_int
from oomwatch.memory.checks import Check, run_checks
from oomwatch.memory.model import MemoryModel
from oomwatch.records.incident import Change, Fix
from oomwatch.records.launch import Launch
from oomwatch.records.units import GIB, format_bytes, listing

_WORTH_FREEING_BYTES = 2 * GIB


def failure_fixes(model: MemoryModel, check: Check) -> list[Fix]:
    """Return the fixes for a step that fails or may fail. Where a neighbour is the cause, stopping it comes first."""
    fixes = [fix for fix in solve(model) if fix.changes] or [smaller_model()] * (check.passes is False)
    if check.cause == "other_process":
        fixes.sort(key=lambda fix: all(change.name != FREE_GPU for change in fix.changes))
    return fixes[:MOST_FIXES]


def refusal_fixes(model: MemoryModel, refusals: list[Refusal]) -> list[Fix]:
    """Return the refusals' own changes as one fix, with whatever else it takes to start."""
    own = [refusal.fix for refusal in refusals]
    changes = [change for fix in own for change in fix.changes]
    why, cost = clauses(*(fix.why for fix in own)), clauses(*(fix.cost for fix in own))
    if not all(fix.changes for fix in own):
        return []
    fixes = solve(model, changes)[:MOST_FIXES] or [Fix(changes, "", "")]
    return [replace(fix, why=clauses(why, fix.why), cost=clauses(cost, fix.cost)) for fix in fixes]


def goal_fixes(model: MemoryModel, reached: bool | None) -> list[Fix]:
    """Return the fixes that reach the model's load; where it is reached, the least memory that does."""
    setup, load = model.setup, model.load
    limits = [Change(SEQUENCES, setup.sequences, load.requests, "up")] * (load.requests > setup.sequences)
    limits += [Change(BATCH, setup.batched_tokens, load.requests, "up")] * (load.requests > setup.batched_tokens)
    length = max(load.tokens, effective_int(setup.launch, "--long-prefill-token-threshold") or 0)
    if length != setup.max_model_len:
        limits.append(Change(CONTEXT, setup.max_model_len, length, "up" if length > setup.max_model_len else "down"))
    limits += [change for refusal in find_refusals(setup.changed(limits)) for change in refusal.fix.changes]
    if not reached:
        fixes = solve(model, limits)[:MOST_FIXES]
        return [replace(fix, why=clauses(fix.why, _holds(model.after(fix.changes)))) for fix in fixes if fix.changes]
    shorter = model.after(limits)
    changes = [*limits, *filter(None, [moved_pool(shorter, leeway(shorter).least)])]
    after = model.after(changes)
    freed = model.tightest.pool.size - after.tightest.pool.size
    if freed < _WORTH_FREEING_BYTES or not all(check.passes for check in run_checks(after)):
        return []
    why = f"leaves {format_bytes(freed)} more for other work; {_holds(after)}"
    cost = "further requests wait, and less is kept for prefix caching"
    return [Fix(changes, why, cost, checked=None if model.unknown else "model")]


def warning_advice(model: MemoryModel) -> str:
    """Return the first fix for a server that still runs, as a sentence."""
    fix = next(iter(solve(model)), None) or smaller_model()
    flags = [f"{change.name} {change.to or 'unset'}" for change in fix.changes if change.name.startswith("--")]
    return clauses(f"restart with {listing(flags)}" if flags else "", fix.why)


def changed_names(fix: Fix) -> set[str]:
    return {change.name for change in fix.changes}


def with_command(fix: Fix, launch: Launch) -> Fix:
    """No command line takes a key out of a YAML file, or names a checkpoint that is still to be chosen."""
    if any(change.name == SMALLER_WEIGHTS for change in fix.changes):
        return fix
    typed = parse_command(launch.argv or []) if "--config" in launch.flags else None
    removed = {change.name for change in fix.changes if change.direction == "unset"} & launch.flags.keys()
    if typed and removed - typed.flags.keys():
        return replace(fix, why=f"make the change in {launch.flags['--config']}: {fix.why}")
    command = corrected_command(launch, fix.changes)
    secrets = variables_to_set(command or "")
    to_set = f"you must set {listing(secrets)} first, because reports keep no secrets" if secrets else ""
    return replace(
        fix, command=command, container=corrected_container(launch, fix.changes), cost=clauses(fix.cost, to_set)
    )


def _holds(model: MemoryModel) -> str:
    rank, tokens = model.tightest, model.load.tokens
    requests = rank.layout.concurrency(rank.pool.size, tokens)
    return f"a pool of {format_bytes(rank.pool.size)} holds {requests:,.1f} requests of {tokens:,} tokens"

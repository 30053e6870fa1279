"""A plan as terminal text or JSON."""

import json

from oomwatch.records.codec import to_json
from oomwatch.records.plan import Goal, HostNeeds, Plan
from oomwatch.records.units import MIB, counted, format_bytes
from oomwatch.report.console import Console, Style
from oomwatch.report.ledger_view import footprint
from oomwatch.report.safe import printable_command
from oomwatch.report.terminal import write_advice, write_ledger

_NEXT_STEP = "If it still runs out of memory, give its log to `oomwatch explain`, or start it with `oomwatch run`."
_REHEARSE = "To find out, rehearse it where vLLM {} is installed. That takes a few minutes:"


def render_plan(plan: Plan, format: str, color: bool = False) -> str:
    if format == "json":
        return json.dumps(to_json(plan), indent=2) + "\n"
    console = Console(color)
    console.write(*_title(plan))
    details = (plan.launch.model, f"vLLM {plan.launch.version}", plan.gpu_name)
    console.write(" | ".join(filter(None, details)), "dim", wrap=False)
    console.gap()
    console.write(plan.summary)
    if plan.goal:
        console.write(_goal_text(plan.goal, plan))
    elif plan.serves:
        console.write(_NEXT_STEP)
    console.gap()
    if plan.rehearse:
        console.write(_REHEARSE.format(plan.launch.version))
        console.write(printable_command(plan.rehearse), indent=2, wrap=False)
        console.gap()
    write_advice(console, plan.fixes, plan.avoid)
    write_ledger(console, plan.ledger, "Where the memory would go")
    console.rows(_capacity_rows(plan), "What it holds")
    console.rows(_host_rows(plan.host), "What each node needs")
    mostly_pool = (plan.ledger.kv_pool_bytes or 0) > (plan.ledger.weights_bytes or 0)
    held = footprint(plan.ledger, plan.launch) if plan.fits and mostly_pool and not plan.goal else ""
    console.bullets(filter(None, [held, *plan.notes]), "Notes")
    return console.text() + "\n"


def _title(plan: Plan) -> tuple[str, Style]:
    margin, error = plan.margin_bytes or 0, plan.error_bytes
    amount = format_bytes(abs(margin)) + (" to spare" if margin >= 0 else " short")
    amount += f", give or take {format_bytes(error)}" if error and error >= MIB else ""
    if plan.serves is False:
        return "It will start, and is expected to run out of memory while serving", "warn"
    if plan.fits and plan.goal and not plan.goal.reached:
        return f"It will start, but {'may miss' if plan.goal.reached is None else 'misses'} its goal", "warn"
    if plan.fits:
        return f"It will start: {amount}", "good"
    if plan.cause is None:
        return "The pool holds the context", "good"
    if plan.cause == "not_memory":
        return "It won't start: vLLM refuses these flags", "bad"
    if plan.fits is None:
        return f"Too close to call ({plan.cause}): {amount}", "warn"
    return f"It won't start ({plan.cause}): {amount}", "bad"


def _goal_text(goal: Goal, plan: Plan) -> str:
    requests = f"{counted(goal.concurrency, 'request')} of {goal.context:,} tokens"
    verdict = {True: "reached", False: "not reached as it stands", None: "too close to call"}[goal.reached]
    if goal.context > (plan.max_model_len or goal.context):
        return f"The goal of {requests} is {verdict}: --max-model-len is {plan.max_model_len:,}."
    return (
        f"The goal of {requests} is {verdict}: it takes {format_bytes(goal.kv_needed_bytes)} of KV cache,"
        f" and the pool has {format_bytes(plan.ledger.kv_pool_bytes or 0)}."
    )


def _host_rows(host: HostNeeds | None) -> list[tuple[str, str]]:
    if host is None:
        return []
    sizes = (("RAM", host.ram_bytes, host.ram_limit_bytes), ("/dev/shm", host.shm_bytes, host.shm_limit_bytes))
    return [
        (name, f"about {format_bytes(size)}" + (f", of {format_bytes(limit)}" if limit else ""))
        for name, size, limit in sizes
        if size
    ]


def _capacity_rows(plan: Plan) -> list[tuple[str, str]]:
    ledger = plan.ledger
    if not ledger.kv_pool_bytes:
        return []
    least, most = plan.kv_pool_range_bytes or (0, 0)
    spread = f" (between {format_bytes(least)} and {format_bytes(most)})" if most - least >= 16 * MIB else ""
    requests = f"{plan.concurrency or 0:,.2f} of {plan.max_model_len or 0:,} tokens"
    rows = [
        ("KV pool", format_bytes(ledger.kv_pool_bytes) + spread),
        ("KV tokens", f"{ledger.kv_tokens or 0:,} ({ledger.basis.get('kv_tokens')})"),
        ("Longest context", f"{plan.longest_context or 0:,} tokens"),
        ("Requests at once", f"{requests}; more if they are shorter"),
    ]
    if ledger.headroom_bytes is not None and ledger.headroom_bytes >= 0:
        rows.append(("Headroom", f"{format_bytes(ledger.headroom_bytes)} for what vLLM's memory profile misses"))
    return rows

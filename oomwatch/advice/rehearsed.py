"""Fixes in a rehearsal: in the user's own spelling, and proved by a restart."""

import re
from dataclasses import replace

from oomwatch.advice.plans import changed_names, with_command
from oomwatch.advice.wording import clauses, merged
from oomwatch.records.incident import Fix
from oomwatch.records.launch import Launch


def respelled(fix: Fix, ran: Launch, typed: Launch) -> Fix:
    """Return a fix of the command that ran as one of the command that the user typed."""
    if fix.command:
        return with_command(replace(fix, cost=_without_secrets_clause(fix.cost)), typed)
    return replace(fix, why=fix.why.replace(ran.flags.get("--config", ""), typed.flags.get("--config", "")))


def proven(fixes: list[Fix], typed: Launch) -> Fix:
    """Return these fixes, made one after the other, as one. The server survived with all of them."""
    changes = merged([change for fix in fixes for change in fix.changes])
    # A fix whose every change was made again has outdated figures.
    standing = [
        fix
        for index, fix in enumerate(fixes, 1)
        if not changed_names(fix) <= {name for later in fixes[index:] for name in changed_names(later)}
    ]
    why = clauses(*(fix.why for fix in standing))
    cost = clauses(*(_without_secrets_clause(fix.cost) for fix in standing))
    return with_command(Fix(changes, why, cost, checked="restart"), typed)


def _without_secrets_clause(cost: str) -> str:
    """`with_command` adds it anew."""
    return re.sub(r"(; )?you must set .*", "", cost)

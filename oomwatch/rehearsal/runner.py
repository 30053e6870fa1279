"""A whole rehearsal: the user's command and then, if asked, its fixes until one survives."""

import functools
from collections.abc import Iterator
from pathlib import Path

from oomwatch.advice.levers import CONTEXT
from oomwatch.advice.rehearsed import proven
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Fix, Incident
from oomwatch.records.ledger import Ledger
from oomwatch.records.rehearsal import Attempt, Rehearsal
from oomwatch.records.units import counted, listing
from oomwatch.rehearsal.attempt import Tried, try_command
from oomwatch.rehearsal.command import Command
from oomwatch.rehearsal.replay import replay_note
from oomwatch.rehearsal.start import Say, Stage
from oomwatch.rehearsal.verdict import NO_SHORTAGE

# The user's own command, and three fixes.
_MOST_ATTEMPTS = 4


def rehearse(
    command: Command, stage: Stage, folder: Path, say: Say, fix: bool, context: int | None, replayed: Incident | None
) -> Rehearsal:
    """No fix is tried that would refuse requests of `context` tokens."""

    def attempt(command: Command, number: int) -> Tried:
        numbered = functools.partial(_say_attempt, say, number) if fix else say
        return try_command(command, stage, folder / f"attempt-{number}", numbered)

    first = last = attempt(command, 1)
    attempts, seen, notes = [_attempt(first, None)], [_settings(command)], []
    made: list[Fix] = []
    if replayed:
        note = replay_note(replayed, [report.incident for report in first.verdict.reports], first.start.loads)
        notes.append(f"Attempt 1: {note}" if fix and not first.verdict.survived else note)
        if replayed.phase == "load":
            notes.append("A failure at start-up is replayed by the start alone. Without --replay, loads follow it.")
    while fix and not last.verdict.survived:
        # A pool may run out too briefly for an incident of its own.
        fixes = last.verdict.fixes or (replayed.fixes if replayed and not last.start.failure else [])
        following = next(_changed_commands(last.command, fixes, context, seen), None)
        if following is None or len(attempts) == _MOST_ATTEMPTS:
            why = f"after {counted(len(attempts), 'attempt')}" if following else "because no flag is left to try"
            notes.append(f"--fix gave up {why}.")
            break
        chosen, changed = following
        seen.append(_settings(changed))
        # Where a fix breaks something else, the verdict so far stands, and its next fix may do.
        try:
            tried = attempt(changed, len(attempts) + 1)
        except UserError as error:
            attempts.append(Attempt(changed.shown, None, fix=chosen))
            notes.append(f"Attempt {len(attempts)}: {error}")
            continue
        attempts.append(_attempt(tried, chosen))
        if attempts[-1].cause not in NO_SHORTAGE:
            last, made = tried, [*made, chosen]
    start, verdict = last.start, last.verdict
    cure = proven(made, command.launch) if made and verdict.survived else None
    return Rehearsal(
        survived=verdict.survived,
        simulated=start.machine.card is not None,
        command=(cure and cure.command) or last.command.shown,
        summary=verdict.summary,
        ledger=start.failure.ledger if start.failure else start.snapshot.ledger if start.snapshot else Ledger(),
        loads=start.loads,
        reports=verdict.reports,
        attempts=attempts,
        fix=cure,
        gpu_name=start.machine.gpu.name,
        version=last.version,
        notes=[*_narrowed(first, last), *verdict.notes, *notes],
    )


def _say_attempt(say: Say, number: int, text: str) -> None:
    say(f"attempt {number}, {text}")


def _attempt(tried: Tried, fix: Fix | None) -> Attempt:
    failure, load = tried.start.failure, tried.start.failed_load
    cause, phase = (failure.cause, failure.phase) if failure else (None, load.phase if load else None)
    name = load.name if load else None
    return Attempt(tried.command.shown, tried.verdict.survived, cause, phase, name, fix, str(tried.start.log))


def _settings(command: Command) -> object:
    return command.launch.model, command.launch.flags, command.launch.env


def _changed_commands(
    command: Command, fixes: list[Fix], context: int | None, seen: list[object]
) -> Iterator[tuple[Fix, Command]]:
    """Yield each fix that can be tried, with its command. A rehearsal can't stop a neighbour or choose a checkpoint."""
    for fix in fixes:
        length = next((change.to for change in fix.changes if change.name == CONTEXT), context)
        too_short = context and not (isinstance(length, int) and length >= context)
        if fix.command and not too_short and not any(change.name.startswith("action:") for change in fix.changes):
            changed = command.changed(fix.changes)
            if changed and _settings(changed) not in seen:
                yield fix, changed


def _narrowed(first: Tried, last: Tried) -> list[str]:
    """Return a note if the last command admits less than the first, and so got milder loads."""
    old, new = first.start.limits, last.start.limits
    if not (old and new):
        return []
    limits = {
        "tokens in a request": (old.context, new.context),
        "tokens in a step": (old.step_tokens, new.step_tokens),
        "requests at a time": (old.sequences, new.sequences),
        "logprobs": (old.logprobs, new.logprobs),
        "images in a request": (old.images or 0, new.images or 0),
    }
    less = [f"{after:,} {what} instead of {before:,}" for what, (before, after) in limits.items() if after < before]
    return [f"The changed command admits {listing(less)}, and its loads were smaller by as much."] if less else []

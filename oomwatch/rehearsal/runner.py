"""A whole rehearsal: the user's command and then, if asked, its fixes until one survives."""

import functools
from pathlib import Path

from oomwatch.advice.levers import CONTEXT
from oomwatch.advice.rehearsed import proven
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Fix, Incident
from oomwatch.records.ledger import Ledger
from oomwatch.records.rehearsal import Attempt, Rehearsal
from oomwatch.records.units import counted, listing
from oomwatch.rehearsal.attempt import Stage, Tried, try_command
from oomwatch.rehearsal.command import Command
from oomwatch.rehearsal.replay import replay_note
from oomwatch.rehearsal.start import Say

# The user's own command, and three fixes.
MOST_ATTEMPTS = 4


def rehearse(
    command: Command, stage: Stage, folder: Path, say: Say, fix: bool, context: int | None, replayed: Incident | None
) -> Rehearsal:
    """No fix is tried that would refuse requests of `context` tokens."""

    def attempt(command: Command, number: int) -> Tried:
        numbered = functools.partial(_say_attempt, say, number) if fix else say
        return try_command(command, stage, folder / f"attempt-{number}", numbered)

    first = last = attempt(command, 1)
    attempts, seen, made, notes = [_attempt(first, None)], [_settings(command)], [], []
    if replayed:
        notes.append(replay_note(replayed, [report.incident for report in first.verdict.reports], first.start.loads))
    while fix and not last.verdict.survived:
        options = [(each, last.command.changed(each.changes)) for each in last.verdict.fixes if _usable(each, context)]
        options = [(each, changed) for each, changed in options if changed and _settings(changed) not in seen]
        if len(attempts) == MOST_ATTEMPTS or not options:
            why = f"after {counted(len(attempts), 'attempt')}" if options else "because no flag is left to try"
            notes.append(f"--fix gave up {why}.")
            break
        chosen, changed = options[0]
        assert changed
        seen.append(_settings(changed))
        try:
            last = attempt(changed, len(attempts) + 1)
        except UserError as error:
            # The verdict so far stands, and its next fix may do.
            notes.append(f"Attempt {len(attempts) + 1}: {error}.")
            attempts.append(Attempt(changed.shown, None, fix=chosen))
            continue
        made.append(chosen)
        attempts.append(_attempt(last, chosen))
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


def _usable(fix: Fix, context: int | None) -> bool:
    """A rehearsal can change a command, but can't stop a neighbour or choose a checkpoint."""
    shorter = any(
        change.name == CONTEXT and context and not (isinstance(change.to, int) and change.to >= context)
        for change in fix.changes
    )
    return bool(fix.command) and not shorter and not any(change.name.startswith("action:") for change in fix.changes)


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

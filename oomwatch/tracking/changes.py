"""What differs between two starts of a server."""

from typing import Literal

from oomwatch.engine.flags import effective, effective_float
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch


def changed_flags(before: Launch, after: Launch) -> list[Change]:
    """Only differences that were seen: a flag missing from a partly known command has not changed."""
    changes = [
        Change(name, old, new, "set")
        for name, old, new in (("version", before.version, after.version), ("--model", before.model, after.model))
        if old and new and old != new
    ]
    flags = sorted((before.flags.keys() | after.flags.keys()) - {"--model"})
    changes += [change for flag in flags if (change := _changed_flag(before, after, flag))]
    if before.env and after.env:
        for name in sorted(before.env.keys() | after.env.keys()):
            old, new = before.env.get(name), after.env.get(name)
            if old != new:
                changes.append(Change(f"env:{name}", old, new, "unset" if new is None else "set"))
    return changes


def _changed_flag(before: Launch, after: Launch, flag: str) -> Change | None:
    if before.flags.get(flag) == after.flags.get(flag) or not (_tells(before, flag) and _tells(after, flag)):
        return None
    old = before.flags.get(flag, effective(before, flag))
    new = after.flags.get(flag, effective(after, flag))
    old_number, new_number = effective_float(before, flag), effective_float(after, flag)
    direction: Literal["up", "down", "set", "unset"] = "set" if flag in after.flags else "unset"
    if old_number is not None and new_number is not None:
        if old_number == new_number:
            return None
        direction = "up" if new_number > old_number else "down"
    return None if old == new else Change(flag, old, new, direction)


def _tells(launch: Launch, flag: str) -> bool:
    return launch.flags_complete or flag in launch.flags or flag in launch.resolved

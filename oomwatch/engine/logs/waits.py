"""The lines of an engine that waits: for one of its processes, or because it was paused."""

import re

from oomwatch.engine.logs.phrases import required_words

# From distributed/device_communicators/shm_broadcast.py and v1/core/sched/scheduler.py.
_WAITED = re.compile(r"No available shared memory broadcast block found in (\d{1,6}) seconds")
_PAUSED = re.compile(r"setting pause state to (\w{1,20})")
WAIT_MARKS = required_words([_WAITED, _PAUSED])


def read_wait(text: str) -> int | None:
    """Return the seconds that it has waited since the last such line."""
    match = _WAITED.match(text)
    return int(match[1]) if match else None


def read_pause(text: str) -> bool | None:
    """Return whether the engine is paused from this line on."""
    match = _PAUSED.match(text)
    return match[1] != "UNPAUSED" if match else None

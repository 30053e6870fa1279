"""The descendants that a signal must also reach. A start-up script that dies of it would leave vLLM running."""

import contextlib
import os


def descendants_to_signal(pid: int, number: int) -> list[int]:
    """The children of a process that the signal ends outright, and so on down."""
    try:
        # A /proc of another PID namespace names other processes.
        if os.readlink("/proc/self") != str(os.getpid()) or _in_mask(_status(pid), number, "SigCgt", "SigIgn"):
            return []
        statuses = {int(name): _status(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    except OSError:
        return []
    children = [child for child, status in statuses.items() if status.get("PPid") == str(pid)]
    children = [child for child in children if not _in_mask(statuses[child], number, "SigIgn")]
    return children + [descendant for child in children for descendant in descendants_to_signal(child, number)]


def is_running(pid: int) -> bool:
    return not _status(pid).get("State", "Z").startswith("Z")


def _status(pid: int) -> dict[str, str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    return {}


def _in_mask(status: dict[str, str], number: int, *masks: str) -> bool:
    return any(int(status.get(mask, "0"), 16) >> (number - 1) & 1 for mask in masks)

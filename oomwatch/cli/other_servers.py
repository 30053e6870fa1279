"""Finds an incident among the records of all the servers that `run` has started on this machine."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oomwatch.records.errors import UserError
from oomwatch.store.folder import default_data_dir
from oomwatch.store.slots import known_slots
from oomwatch.store.store import Store
from oomwatch.supervisor.oomwatch import warn


@contextmanager
def store_for(id: str | None, data_dir: Path) -> Iterator[Store]:
    """The store with an incident whose id starts so. Failing that, it is `data_dir`'s, and the others are named."""
    slots = known_slots() if data_dir == default_data_dir() else {}
    others = [folder for folder in slots if folder != data_dir]
    found = next((folder for folder in (data_dir, *others) if id and others and _holds(folder, id)), None)
    try:
        with Store.open_read_only(found or data_dir) as store:
            yield store
    finally:
        for folder in [] if found else others:
            warn(f"another server, {slots[folder].label}, has its records in --data-dir {shlex.quote(str(folder))}")


def _holds(folder: Path, id: str) -> bool:
    with suppress(UserError), Store.open_read_only(folder) as store:
        return any(incident.id.startswith(id) for incident in store.each_incident())
    return False

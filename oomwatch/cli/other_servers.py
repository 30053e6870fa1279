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

LATEST = "latest"


@contextmanager
def store_for(id: str | None, data_dir: Path) -> Iterator[Store]:
    """The store with the latest incident, or one whose id starts so. Else `data_dir`'s, and the others are named."""
    slots = known_slots() if data_dir == default_data_dir() else {}
    others = [folder for folder in slots if folder != data_dir]
    searched = [data_dir, *others] if others else []
    times = {folder: time for folder in searched if id and (time := _time_in(folder, id)) is not None}
    found = max(times, key=times.__getitem__, default=None)
    try:
        with Store.open_read_only(found or data_dir) as store:
            yield store
    finally:
        for folder in [] if found else others:
            warn(f"another server, {slots[folder].label}, has its records in --data-dir {shlex.quote(str(folder))}")


def _time_in(folder: Path, id: str) -> float | None:
    """When that incident happened, or 0 if that is unknown. None where the folder has no such incident."""
    with suppress(UserError), Store.open_read_only(folder) as store:
        return next((each.time or 0 for each in store.each_incident() if id == LATEST or each.id.startswith(id)), None)
    return None

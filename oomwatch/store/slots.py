"""The data folders of several servers on one machine. Each holds a note of whose it is, and where its daemon listens.

The first server has the default folder. The others have `servers/2`, `servers/3` and so on inside it.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from oomwatch.records.codec import from_json, to_json
from oomwatch.store.folder import default_data_dir

NOTE = "slot.json"
MOST_SLOTS = 100


@dataclass(slots=True)
class Slot:
    # The same at every start of one server, and what people know that server by.
    server: str = ""
    label: str = ""
    # The port that oomwatch chose, and will choose again.
    port: int | None = None
    # Of the latest daemon. Machines and containers may share a home folder.
    host: str | None = None
    address: str | None = None
    pid: int | None = None
    # Another server may have the folder once it has been unused for so long: its records have expired by then.
    retention_seconds: float = 0

    @property
    def is_here(self) -> bool:
        return self.host in (None, socket.gethostname())

    @property
    def is_running_here(self) -> bool:
        return self.is_here and self.pid is not None and psutil.pid_exists(self.pid)


def slot_folders() -> list[Path]:
    default = default_data_dir()
    return [default, *(default / "servers" / str(number) for number in range(2, MOST_SLOTS + 1))]


def read_slot(folder: Path) -> Slot | None:
    with suppress(OSError, ValueError):
        return from_json(Slot, json.loads((folder / NOTE).read_bytes()))
    return None


def write_slot(folder: Path, slot: Slot) -> None:
    """For the holder of the folder's lock. A disk that refuses it is reported by the store."""
    draft = folder / f".{NOTE}.part"
    with suppress(OSError):
        draft.write_text(json.dumps(to_json(slot)))
        draft.replace(folder / NOTE)


def known_slots() -> dict[Path, Slot]:
    return {folder: slot for folder in slot_folders() if (slot := read_slot(folder))}


def kept_slots(now: float) -> dict[Path, Slot]:
    """Those whose records have not all expired."""
    return {folder: slot for folder, slot in known_slots().items() if now - _used(folder) < slot.retention_seconds}


def folders_for(server: str, now: float) -> Iterator[tuple[Path, str]]:
    """The folders that a server may take, best first, each with the server whose it will be afterwards."""
    (default, *numbered), kept = slot_folders(), kept_slots(now)
    yield from ((folder, server) for folder, slot in known_slots().items() if slot.server == server)
    # Servers that only follow each other share the default folder. Once two have run together, each keeps its own.
    if default not in kept or all(slot.server == kept[default].server for slot in kept.values()):
        yield default, server
    elif not any(slot.is_running_here for slot in kept.values()):
        # A new server that is alone only borrows it.
        yield default, kept[default].server
    yield from ((folder, server) for folder in numbered if folder not in kept)


def _used(folder: Path) -> float:
    """When a file in it was last written."""
    times = [0.0]
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                times.append(entry.stat().st_mtime if entry.is_file() else 0)
    return max(times)

"""What the HTTP side needs of the daemon."""

from typing import Protocol

from oomwatch.records.snapshot import Snapshot
from oomwatch.store.store import Store


class Backend(Protocol):
    @property
    def store(self) -> Store: ...

    def snapshot(self) -> Snapshot:
        """Called from any thread."""

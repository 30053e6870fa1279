"""What every source looks like to the daemon."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from oomwatch.records.observation import Observation
from oomwatch.records.vocabulary import SourceName

Clock = Callable[[], float]
Emit = Callable[[Observation], None]


@dataclass(eq=False)
class Unavailable(Exception):
    """A source can't read, for a reason that its user can act on. It is tried again after `retry_seconds`.

    With the state `up`, it has read, but less well than it should.
    """

    reason: str
    remedy: str | None = None
    state: Literal["up", "down", "waiting", "off"] = "down"
    retry_seconds: float = 1.0


class Source(Protocol):
    """Each runs on its own thread, so `poll` may block without harming the others."""

    name: SourceName
    # A `poll` that lasts longer shows the source as down until it returns.
    deadline_seconds: float

    def poll(self, emit: Emit) -> float:
        """Read once and return the seconds to wait before the next call, or raise Unavailable."""

"""What the local sources tell each other about the server. Each field has one writer and is replaced whole."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from oomwatch.sources.address import Address

# Engines outlive their server by a moment, and the driver lists a process for a while after its exit.
EXIT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Server:
    pid: int
    # In clock ticks since boot. With `pid`, it names the process for good.
    start: int
    # The same moment in Unix seconds.
    started: float
    # Where it listens, if its command line tells.
    address: Address | None = None
    env: dict[str, str] = field(default_factory=dict)
    # Its command as it was typed, with its secrets.
    typed: list[str] | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Departure:
    """The last server to exit."""

    # On `time.monotonic`, and in clock ticks since boot.
    time: float
    ticks: int
    # Its processes, as (pid, start).
    members: frozenset[tuple[int, int]]


@dataclass(slots=True)
class Target:
    # The command that `run` started.
    command: Sequence[str] = ()
    # The systemd unit that the server runs in.
    unit: str | None = None
    # From the process source.
    searched: bool = False
    server: Server | None = None
    departure: Departure | None = None
    # This node works for another's API server: the last server found was headless, or it is a worker of Ray's.
    has_no_port: bool = False
    # The engine is a process of its own, whose exit will be noticed and counted.
    engine_watched: bool = False
    engine_exits: int = 0
    # From the metrics source: vLLM answers, and the start of its process as it exports it.
    answering: bool = False
    answering_started: float | None = None

    def just_departed(self) -> bool:
        departure = self.departure
        return self.server is None and departure is not None and time.monotonic() - departure.time < EXIT_SECONDS

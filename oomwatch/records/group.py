"""One kind of failure across a fleet. An incident is named as `oomwatch report` takes it: by its id, or ID@POD."""

from dataclasses import dataclass

from oomwatch.records.incident import Fix
from oomwatch.records.origin import Origin
from oomwatch.records.vocabulary import Cause, Provenance


@dataclass(frozen=True, slots=True)
class GroupWorkload:
    """One workload's part in a group. Each has a fix of its own, because its flags and GPUs may differ."""

    namespace: str | None
    # For a server that belongs to no workload, its pod or its host.
    name: str | None
    count: int
    origins: list[Origin]
    # Its latest incident, and that one's first fix.
    latest: str
    fix: Fix | None


@dataclass(frozen=True, slots=True)
class Group:
    """The failures of one fingerprint. The title is the latest one's, and each list has the newest first."""

    fingerprint: str
    cause: Cause
    title: str
    model: str | None
    provenance: Provenance
    # Whether any was fatal.
    fatal: bool
    # A failure that several nodes of one replica report counts once.
    count: int
    first_time: float | None
    last_time: float | None
    # Those that the daemons had counted before the input begins, and the time of the first.
    earlier_count: int
    earlier_time: float | None
    incidents: list[str]
    workloads: list[GroupWorkload]
    # The other nodes of those replicas, and their own reports of these failures.
    follower_origins: list[Origin]
    follower_incidents: list[str]

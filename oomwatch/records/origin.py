"""Where a server runs."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True, slots=True)
class Origin:
    """A saved log doesn't say where it was written, so even `host` may be unknown."""

    host: str | None = None
    namespace: str | None = None
    pod: str | None = None
    node: str | None = None
    # What made the pod, such as a Deployment. Its name stays the same across rollouts.
    workload: str | None = None

    def contradicts(self, other: "Origin") -> bool:
        """Whether they name different places. A workload's name may be a guess, so it doesn't count."""
        pairs = [(getattr(self, part), getattr(other, part)) for part in ("host", "namespace", "pod", "node")]
        return any(own and theirs and own != theirs for own, theirs in pairs)

    def completed(self, other: "Origin") -> "Origin":
        """Return it with the other's values where it has none."""
        return Origin(*(own or theirs for own, theirs in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True, slots=True)
class Replica:
    """One server that spans several nodes, as one of those nodes sees it."""

    # Equal on every node of the replica.
    id: str | None = None
    # 0 on the leader.
    node_rank: int | None = None
    nodes: int | None = None
    # This node has no API server, so no metrics tell its phases.
    headless: bool = False


@dataclass(frozen=True, slots=True)
class Elsewhere:
    """Where a failure that began on another node can have begun. A list is empty where nothing narrows it down."""

    nodes: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    address: str | None = None

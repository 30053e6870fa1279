"""The incidents that the nodes of one replica report of one failure, put together."""

import re
from collections.abc import Iterable

from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.records.incident import Incident

# A node may notice only when a wait times out. The longest is NCCL's, 600 s; a minute is added for clocks and exits.
LONGEST_WAIT_SECONDS = 660
_LOOPBACK = re.compile(r"127\.|localhost\b|::1\b")


def group_by_failure(incidents: Iterable[Incident]) -> list[list[Incident]]:
    """Return every incident in one group, whose first tells the cause. Groups keep the order of the input.

    A node has at most one incident in a group, so each round of a crash loop is a group of its own.
    """
    given = list(incidents)
    group_of = {id(incident): [incident] for incident in given}
    by_replica: dict[str, list[Incident]] = {}
    for incident in given:
        if incident.fatal and incident.replica and incident.replica.id:
            by_replica.setdefault(incident.replica.id, []).append(incident)
    for members in by_replica.values():
        groups: list[list[Incident]] = []
        for incident in sorted(members, key=lambda each: _seconds(members[0], each) or 0):
            if not groups or not _belongs(incident, groups[-1]):
                groups.append([])
            groups[-1].append(incident)
            group_of[id(incident)] = groups[-1]
    distinct = {id(group): group for group in group_of.values()}.values()
    return [sorted(group, key=_tells_less) for group in distinct]


def _belongs(incident: Incident, group: list[Incident]) -> bool:
    seconds = _seconds(group[0], incident)
    soon = seconds is not None and abs(seconds) <= LONGEST_WAIT_SECONDS
    # A replica that served in between has failed anew.
    down_seconds = group[0].impact.down_seconds
    served_since = down_seconds is not None and down_seconds < (seconds or 0)
    return soon and not served_since and all(_are_peers(incident, each) for each in group)


def _are_peers(one: Incident, other: Incident) -> bool:
    """Whether they are of two nodes of one replica. A short name or a loopback address means another one elsewhere."""
    assert one.replica and other.replica
    places = [(one.origin.namespace, other.origin.namespace)]
    if _LOOPBACK.match(one.replica.id or ""):
        places.append((one.origin.host, other.origin.host))
    return all(None in pair or pair[0] == pair[1] for pair in places) and _node(one) != _node(other)


def _node(incident: Incident) -> object:
    rank = incident.replica.node_rank if incident.replica else None
    return (incident.origin.pod, incident.origin.host) if rank is None else rank


def _seconds(earlier: Incident, later: Incident) -> float | None:
    if earlier.time is not None and later.time is not None:
        return later.time - earlier.time
    return elapsed(clock_of(earlier.stamp), clock_of(later.stamp))


def _tells_less(incident: Incident) -> tuple[bool, bool]:
    """A node's own failure comes before an account of another's, and a lack of memory before what may follow it."""
    return incident.elsewhere is not None, incident.cause in ("killed", "not_memory")

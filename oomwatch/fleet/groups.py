"""A fleet's failures by fingerprint: what, how often, where, since when, and the fix."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from oomwatch.fleet.workload import workload_in_name
from oomwatch.records.group import Group, GroupWorkload
from oomwatch.records.incident import Incident

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
# The reports of one failure. The first tells the cause; any others are from the other nodes of its replica.
Story = list[Incident]
NameOf = Callable[[Incident], str]


def group_stories(stories: list[Story], name_of: NameOf) -> list[Group]:
    """Return fatal groups first, and then the most frequent. `stories` has the newest first."""
    alike = _by(lambda story: (story[0].fingerprint or story[0].id, story[0].provenance), stories)
    groups = [_group(each, name_of) for each in alike.values()]
    return sorted(groups, key=lambda group: (not group.fatal, -group.count))


def _group(stories: list[Story], name_of: NameOf) -> Group:
    incidents, followers = [story[0] for story in stories], [each for story in stories for each in story[1:]]
    latest, times = incidents[0], [each.time for each in incidents if each.time is not None]
    # A data folder on a volume outlives a pod or a container, and its count goes on under the next one's name.
    by_folder = _by(lambda each: each.repeat.first_time or _server(each), _oldest(_by(_server, incidents).values()))
    earlier = [each.repeat for each in _oldest(by_folder.values()) if each.repeat.count > 1]
    workloads = [_workload(*place, own, name_of) for place, own in _by(_workload_name, incidents).items()]
    return Group(
        fingerprint=latest.fingerprint,
        cause=latest.cause,
        title=latest.title,
        model=latest.launch.model,
        provenance=latest.provenance,
        fatal=any(each.fatal for each in incidents),
        count=len(incidents),
        first_time=min(times, default=None),
        last_time=max(times, default=None),
        earlier_count=sum(repeat.count - 1 for repeat in earlier),
        earlier_time=min((repeat.first_time for repeat in earlier if repeat.first_time is not None), default=None),
        incidents=list(map(name_of, incidents)),
        workloads=workloads,
        follower_origins=list(dict.fromkeys(each.origin for each in followers)),
        follower_incidents=list(map(name_of, followers)),
    )


def _oldest(lists: Iterable[list[Incident]]) -> list[Incident]:
    return [min(incidents, key=lambda each: each.repeat.count) for incidents in lists]


def _workload(namespace: str | None, name: str | None, incidents: list[Incident], name_of: NameOf) -> GroupWorkload:
    origins = [own[0].origin for own in _by(_server, incidents).values()]
    latest = incidents[0]
    return GroupWorkload(namespace, name, len(incidents), origins, name_of(latest), next(iter(latest.fixes), None))


def _server(incident: Incident) -> tuple[str | None, str | None]:
    return incident.origin.namespace, incident.origin.pod or incident.origin.host


def _workload_name(incident: Incident) -> tuple[str | None, str | None]:
    origin = incident.origin
    return origin.namespace, origin.workload or workload_in_name(origin.pod) or origin.pod or origin.host


def _by(key: Callable[[T], K], items: Iterable[T]) -> dict[K, list[T]]:
    found: dict[K, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found

"""The reports of many logs as one list, with each incident once, in its latest revision."""

from collections.abc import Iterable
from dataclasses import dataclass

from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem


@dataclass(slots=True)
class Revision:
    report: PostMortem
    # When its line was printed, where the log says.
    written: float | None = None
    file: str = ""


def merge(revisions: Iterable[Revision | None]) -> tuple[list[Revision], int]:
    """Return them in order of first appearance, and the number of those that are None because they were damaged.

    A revision keeps another's timeline and origin where it has none.
    """
    merged: list[Revision] = []
    places: dict[str, list[int]] = {}
    damaged = 0
    for revision in revisions:
        if revision is None:
            damaged += 1
            continue
        same_id = places.setdefault(revision.report.incident.id, [])
        at = next((at for at in same_id if _may_be_one(merged[at].report.incident, revision.report.incident)), None)
        if at is None:
            same_id.append(len(merged))
            merged.append(revision)
            continue
        older, newer = (revision, merged[at]) if _is_older(revision, merged[at]) else (merged[at], revision)
        newer.report.timeline = newer.report.timeline or older.report.timeline
        newer.report.incident.origin = newer.report.incident.origin.completed(older.report.incident.origin)
        merged[at] = newer
    return merged, damaged


def places_of(incident: Incident) -> list[str]:
    """Return the words that may follow its id, as in ID@POD, to tell it from other servers' incidents of that id."""
    origin = incident.origin
    full_name = origin.namespace and origin.pod and f"{origin.namespace}/{origin.pod}"
    return [place for place in (origin.pod, full_name, origin.host, origin.node, *_uuids(incident)) if place]


def name_of(incident: Incident, same_id: list[Incident]) -> str:
    """Return its id, with a place where the id alone is not enough."""
    places, others = places_of(incident), [places_of(other) for other in same_id if other is not incident]
    if not (others and places):
        return incident.id
    return f"{incident.id}@{min(places, key=lambda place: sum(place in theirs for theirs in others))}"


def _may_be_one(one: Incident, other: Incident) -> bool:
    """An id is made from a log line, and pods that start together print equal lines. Older reports have no origin."""
    own, theirs = _uuids(one), _uuids(other)
    on_other_gpus = own and theirs and set(own).isdisjoint(theirs)
    return not (on_other_gpus or one.origin.contradicts(other.origin))


def _uuids(incident: Incident) -> list[str]:
    return [gpu.uuid for gpu in incident.gpus if gpu.uuid]


def _is_older(read_later: Revision, read_first: Revision) -> bool:
    """Files come in any order, and Loki gives the newest line first. Where nothing tells, the last one read wins."""
    for later, first in zip(_progress(read_later), _progress(read_first), strict=True):
        if later is not None and first is not None and later != first:
            return later < first
    return False


def _progress(revision: Revision) -> tuple[float | None, ...]:
    """Figures that no later revision makes smaller."""
    incident, timeline = revision.report.incident, revision.report.timeline
    is_back = incident.impact.down_seconds is not None
    return revision.written, timeline.end if timeline else None, incident.end is not None, is_back

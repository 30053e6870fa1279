"""Storing the analysis's records, and announcing each incident once it is safe in the store."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from oomwatch.advice.replay import replay_command
from oomwatch.daemon.clock import shift_incident, shift_timeline
from oomwatch.records.batch import Batch
from oomwatch.records.incident import Gap, Incident
from oomwatch.records.origin import Origin
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.snapshot import IncidentCount
from oomwatch.records.timeline import Timeline, mark_of
from oomwatch.records.vocabulary import Cause, Provenance
from oomwatch.store.folder import unless_default
from oomwatch.store.store import Store

logger = logging.getLogger(__name__)

# A report's timeline reaches back this far before the incident.
LEAD_UP_SECONDS = 600
REPORT_SAMPLES = 600
MOST_REMEMBERED = 100
# A start later than this after a failure is new work, not the end of an outage.
LONGEST_OUTAGE_SECONDS = 86400
# The alerts read a rise of the count as a failure within this time, so an older one from the backlog is not counted.
COUNTED_SECONDS = 15 * 60
DROPPED_OUTPUT = Gap(
    "Some lines of vLLM's output, which came too fast and were dropped",
    "run `oomwatch explain` on the saved log, which has every line",
)

Announce = Callable[[PostMortem, bool], None]


class Recorder:
    def __init__(self, store: Store, announce: Announce, provenance: Provenance, origin: Callable[[], Origin]) -> None:
        self._store, self._announce, self._provenance, self._origin = store, announce, provenance, origin
        self._counts: Counter[tuple[Cause, bool]] = Counter()
        # By id, the clock's skew when this daemon first reported an incident. Its revisions keep it.
        self._skews: dict[str, int] = {}
        self._dropped_at = -math.inf
        self.last_incident = next(map(mark_of, store.incidents(1)), None)

    def counts(self) -> list[IncidentCount]:
        return [IncidentCount(cause, fatal, count) for (cause, fatal), count in list(self._counts.items())]

    def record(self, batch: Batch, now: float, skew: int) -> None:
        batch = shift_timeline(batch, skew)
        if not batch.reports:
            self._store.write(batch)
            return
        # The timeline goes first, since reports quote it. The memos go last, since they say "reported".
        self._store.write(replace(batch, reports=[], memos={}))
        for report in batch.reports:
            self._record_incident(report.incident, now + skew, skew)
        self._store.write(Batch(memos=batch.memos))

    def note_dropped_output(self, now: float) -> None:
        if now - self._dropped_at > LEAD_UP_SECONDS:
            logger.warning("output came too fast, so the analysis dropped some lines; your log still has all of them")
        self._dropped_at = now

    def end_time_down(self, began: float, served_at: float, model: str | None) -> None:
        """Revise the failures that an earlier daemon left as still down. This one `began` before the new server."""
        since = served_at - LONGEST_OUTAGE_SECONDS
        spans = self._store.timeline(since, began, REPORT_SAMPLES).phases
        since = max([since, *(span.start for span in spans if span.phase not in ("load", "down", "unknown"))])
        for incident in self._store.each_incident(before=began):
            if incident.time is not None and incident.time < since:
                break
            still_down = incident.fatal and incident.impact.down_seconds is None
            if still_down and incident.time is not None and incident.launch.model in (model, None):
                incident.impact.down_seconds = served_at - incident.time
                self._store.write(Batch(reports=[PostMortem(incident)]))
                self._announce(PostMortem(incident), False)

    def _record_incident(self, incident: Incident, now: float, skew: int) -> None:
        stored = self._store.report(incident.id, with_timeline=False)
        if stored and incident.fatal and incident.id not in self._skews:
            # Read again from the log. The earlier daemon saw more of it.
            return
        if incident.time is not None and incident.time - self._dropped_at < LEAD_UP_SECONDS:
            incident = replace(incident, not_observed=[*incident.not_observed, DROPPED_OUTPUT])
        incident = shift_incident(incident, self._skews.setdefault(incident.id, skew))
        if len(self._skews) > MOST_REMEMBERED:
            del self._skews[next(iter(self._skews))]
        if stored and stored.incident.fingerprint == incident.fingerprint:
            count, first_time = stored.incident.repeat.count, stored.incident.repeat.first_time
        else:
            earlier, first_time = self._store.repeats(incident.fingerprint)
            count, first_time = earlier + 1, first_time if earlier else incident.time
        repeat = replace(incident.repeat, count=count, first_time=first_time)
        incident = replace(incident, repeat=repeat, provenance=self._provenance, origin=self._origin())
        incident.replay = replay_command(incident, incident.id, unless_default(self._store.data_dir))
        report = PostMortem(incident, self._timeline(incident, now))
        self._store.write(Batch(reports=[report]))
        if not stored and (incident.time is None or now - incident.time < COUNTED_SECONDS):
            self._counts[incident.cause, incident.fatal] += 1
        if not stored or self.last_incident is None or self.last_incident.id == incident.id:
            self.last_incident = mark_of(incident)
        self._announce(report, not stored)

    def _timeline(self, incident: Incident, now: float) -> Timeline | None:
        if incident.time is None:
            return None
        end = min(now, (incident.end or now) + 10)
        timeline = self._store.timeline(incident.time - LEAD_UP_SECONDS, max(end, incident.time), REPORT_SAMPLES)
        if not timeline.samples:
            return None
        marks = [mark for mark in timeline.incidents if mark.id != incident.id] + [mark_of(incident)]
        start = min(incident.time, max(timeline.start, timeline.samples[0].time))
        return replace(timeline, start=start, incidents=marks, provenance=self._provenance)

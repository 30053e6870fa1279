"""Delivers incidents to a receiver, at least once each or as part of a group, across restarts."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from oomwatch.notify.schedule import Group, Schedule
from oomwatch.records.batch import Batch
from oomwatch.records.codec import from_json, to_json
from oomwatch.records.incident import Incident
from oomwatch.report.links import report_url
from oomwatch.store.store import Store

# At a start, this many of the newest incidents are checked for ones that the last daemon never took in.
CATCH_UP = 10
CATCH_UP_SECONDS = 86400


def verdict_of(incident: Incident) -> str:
    """Return what a message claims. A revision that changes it is announced again."""
    return f"{incident.cause}-{incident.phase}{'' if incident.fatal else '-survived'}"


@dataclass(frozen=True, slots=True)
class DeliveryError:
    # A webhook's URL is a secret, so this quotes neither it nor an error that might hold it.
    reason: str
    # The receiver answered that the request itself is wrong.
    refused: bool = False
    retry_after: float | None = None
    # What the user must change before any message can arrive.
    remedy: str | None = None


@dataclass(frozen=True, slots=True)
class Receiver:
    name: str
    # The store's key for the messages that wait.
    memo: str
    # It takes the incident, the link to its report, and how many incidents the message stands for.
    send: Callable[[Incident, str | None, int], DeliveryError | None]


@dataclass(slots=True)
class Saved:
    outbox: Schedule
    # Unix time minus the schedule's clock.
    offset: float


class Delivery:
    def __init__(
        self, receiver: Receiver, public_url: Callable[[], str | None], store: Store, note: Callable[[str], None]
    ) -> None:
        self._receiver, self._public_url, self._store, self._note = receiver, public_url, store, note
        self._outbox = self._restore()
        # The waiting groups' incidents, where this daemon has seen them.
        self._incidents: dict[str, Incident] = {}
        self._changed = threading.Condition()
        self._unsaved = False
        self._failing = False
        # The last one that was printed, until a message arrives.
        self._remedy: str | None = None
        self._deadline: float | None = None
        self._save()
        self._thread = threading.Thread(target=self._work, name=receiver.memo, daemon=True)
        self._thread.start()

    def add(self, incident: Incident, first: bool, revised: bool) -> None:
        with self._changed:
            if first:
                self._outbox.add(incident.id, incident.fingerprint, time.monotonic())
            elif revised:
                self._outbox.correct(incident.id, incident.fingerprint, time.monotonic())
            waiting = {group.id for group in self._outbox.groups.values() if group.unsent}
            self._incidents[incident.id] = incident
            self._incidents = {id_: kept for id_, kept in self._incidents.items() if id_ in waiting}
            self._unsaved = True
            self._changed.notify()

    def close(self, timeout: float) -> None:
        """Send what falls due within `timeout`, then stop."""
        with self._changed:
            self._deadline = time.monotonic() + timeout
            self._changed.notify()
        self._thread.join(max(timeout, 0))
        self._save()

    def _work(self) -> None:
        while True:
            with self._changed:
                group, due = self._outbox.next_due() or (None, None)
                now = time.monotonic()
                if self._deadline is not None and (due is None or max(due, now) > self._deadline):
                    return
                ready = due is not None and due <= now
                if not (ready or self._unsaved):
                    self._changed.wait(None if due is None else due - now)
                    continue
            if self._unsaved:
                self._save()
            if ready and group:
                self._attempt(group)

    def _attempt(self, group: Group) -> None:
        with self._changed:
            id_, count, incident = group.id, group.unsent, self._incidents.get(group.id)
        if incident is None and (report := self._store.report(id_, with_timeline=False)):
            incident = report.incident
        try:
            failure = self._post(incident, count)
        except Exception as error:  # a fault of ours must not end delivery, and its text might quote the URL
            failure = DeliveryError(f"internal {type(error).__name__}", refused=True)
        with self._changed:
            self._unsaved = True
            if failure is None:
                self._outbox.delivered(group, count, time.monotonic())
                self._follow_up(incident)
            again = failure and self._outbox.failed(group, time.monotonic(), failure.refused, failure.retry_after)
        if news := self._news(id_, failure, bool(again)):
            self._note(news)

    def _news(self, id_: str, failure: DeliveryError | None, again: bool) -> str | None:
        name, before, self._failing = self._receiver.name, self._failing, failure is not None
        if failure is None:
            self._remedy = None
            return f"{name} is delivering again" if before else None
        if failure.remedy:
            said, self._remedy = self._remedy == failure.remedy, failure.remedy
            return None if said else f"{name} failed ({failure.reason}). {failure.remedy}"
        if again:
            return None if before else f"{name} failed ({failure.reason}); will try again"
        return f"gave up sending incident {id_} to {name} ({failure.reason})"

    def _follow_up(self, sent: Incident | None) -> None:
        """A verdict may have changed while its message was on the way."""
        latest = sent and self._incidents.pop(sent.id, None)
        if sent and latest and verdict_of(latest) != verdict_of(sent):
            self.add(latest, first=False, revised=True)

    def _post(self, incident: Incident | None, count: int) -> DeliveryError | None:
        if incident is None:
            return DeliveryError("its incident is no longer stored", refused=True)
        link = report_url(url, incident.id) if (url := self._public_url()) else None
        return self._receiver.send(incident, link, count)

    def _save(self) -> None:
        with self._changed:
            text = json.dumps(to_json(Saved(self._outbox, time.time() - time.monotonic())))
            self._unsaved = False
        self._store.write(Batch(memos={self._receiver.memo: text}))

    def _restore(self) -> Schedule:
        recent = self._store.incidents(CATCH_UP)[::-1]
        with suppress(ValueError):
            saved = from_json(Saved, json.loads(self._store.memo(self._receiver.memo) or "null"))
            now = time.monotonic()
            saved.outbox.resume(saved.offset - (time.time() - now), now)
            for incident in recent:
                if incident.time is None or incident.time > time.time() - CATCH_UP_SECONDS:
                    saved.outbox.add(incident.id, incident.fingerprint, now)
            return saved.outbox
        # A receiver that is new to this store announces nothing from before its time.
        return Schedule(known=[incident.id for incident in recent])

"""Sends each incident to the report files, to the daemon's output and to the receivers."""

import copy
import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from oomwatch.notify.background_queue import MAX_JOBS, BackgroundQueue, same_file, write_whole
from oomwatch.notify.delivery import Delivery, Receiver, verdict_of
from oomwatch.records.codec import json_bytes
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.links import report_url
from oomwatch.report.record import incident_line, report_from_json
from oomwatch.report.render import render_report
from oomwatch.report.safe import printable
from oomwatch.report.terminal import brief, replay_text
from oomwatch.store.folder import report_file, write_report_file
from oomwatch.store.store import Store

FILE_FORMATS = {"html": "html", "markdown": "md", "json": "json"}
FILE_RETRY_SECONDS = 5.0
CLOSE_SECONDS = 5.0
# Once this many reports wait, the next is queued without its timeline, which is later read from the store.
TIMELINES_WAITING = 2


class Notifier:
    """Each destination has its own queue, so one that blocks or fails delays no other."""

    def __init__(
        self,
        store: Store,
        *,
        public_url: Callable[[], str | None] = lambda: None,
        receivers: Iterable[Receiver] = (),
        out: TextIO | None,
        err: TextIO,
    ) -> None:
        self._data_dir, self._store, self._public_url = store.data_dir, store, public_url
        self._out, self._err = out, err
        self._summaries = BackgroundQueue("summaries", on_error=lambda error: None)
        self._files = BackgroundQueue("report-files", self._note_fault)
        # On one terminal or pipe, a summary must not land in the middle of a long line.
        shares_a_file = out and same_file(out, err)
        self._lines = self._summaries if shares_a_file else BackgroundQueue("incident-lines", self._note_fault)
        self._verdicts: dict[str, str] = {}
        self._unwritten: dict[str, None] = {}
        self._retry: threading.Timer | None = None
        self._deliveries = [Delivery(receiver, public_url, store, self.note) for receiver in receivers]
        store.on_news = self.note
        store.tell_trouble()
        self._files.put("catch up", self._catch_up)

    def publish(self, report: PostMortem, first: bool) -> None:
        """Queue the report without blocking. A later revision is announced again only if it changes the verdict."""
        incident = copy.deepcopy(report.incident)
        verdict = verdict_of(incident)
        revised = not first and self._verdicts.get(incident.id, verdict) != verdict
        self._verdicts[incident.id] = verdict
        if len(self._verdicts) > MAX_JOBS:
            del self._verdicts[next(iter(self._verdicts))]
        if first or revised:
            self._summaries.put(("summary", incident.id), partial(self._write_summary, incident, revised))
        for outlet, write in ((self._lines, self._write_line), (self._files, self._write_files)):
            timeline = report.timeline if outlet.backlog < TIMELINES_WAITING else None
            outlet.put(incident.id, partial(write, PostMortem(incident, timeline)))
        for delivery in self._deliveries:
            delivery.add(incident, first, revised)

    def note(self, text: str) -> None:
        """Print one line on standard error, without waiting for it."""
        self._summaries.put(("note", text), partial(write_whole, self._err, f"oomwatch: {printable(text)}\n"))

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Finish what can be finished in time. Undelivered messages are left in the store for the next start."""
        deadline = time.monotonic() + timeout
        if retry := self._retry:
            retry.cancel()
            self._files.put(None, self._write_unwritten)
        for outlet in (self._files, self._lines):
            outlet.flush(deadline - time.monotonic())
        for delivery in self._deliveries:
            delivery.close(deadline - time.monotonic())
        self._summaries.flush(deadline - time.monotonic())
        if retry := self._retry:
            retry.cancel()

    def _write_summary(self, incident: Incident, revised: bool) -> None:
        place = report_file(self._data_dir, incident.id, "html")
        link = report_url(url, incident.id) if (url := self._public_url()) else str(place)
        heading = f"oomwatch: incident {printable(incident.id)}{', revised' if revised else ''}"
        parts = [f"{heading}\n{brief(incident).rstrip()}", replay_text(incident), f"Report: {printable(link)}"]
        write_whole(self._err, "\n" + "\n\n".join(filter(None, parts)) + "\n")

    def _write_line(self, report: PostMortem) -> None:
        if self._out:
            write_whole(self._out, incident_line(self._with_timeline(report)) + "\n")

    def _write_files(self, report: PostMortem) -> None:
        id_, report = report.incident.id, self._with_timeline(report)
        try:
            for format_, extension in FILE_FORMATS.items():
                write_report_file(self._data_dir, id_, extension, _file_content(report, format_))
        except OSError as error:
            self._try_files_later(id_, error)
        else:
            self._unwritten.pop(id_, None)
        self._store.trim_report_files()

    def _catch_up(self) -> None:
        """The last daemon may have been killed between storing an incident, or a revision, and writing its files."""
        found = [(each.id, self._has_files(each)) for each in islice(self._store.each_incident(), MAX_JOBS)]
        # In a full folder, the oldest files were removed on purpose.
        while self._store.report_files_are_full() and any(written for _, written in found) and not found[-1][1]:
            found.pop()
        self._unwritten = {id_: None for id_, written in reversed(found) if not written}
        self._write_unwritten()

    def _has_files(self, incident: Incident) -> bool:
        """The JSON file is written last, so it tells which revision the others hold."""
        paths = [report_file(self._data_dir, incident.id, extension) for extension in FILE_FORMATS.values()]
        with suppress(OSError, ValueError, TypeError):
            saved = json.loads(report_file(self._data_dir, incident.id, "json").read_bytes()) | {"timeline": None}
            return all(map(Path.exists, paths)) and report_from_json(saved).incident == incident
        return False

    def _try_files_later(self, id_: str, error: OSError) -> None:
        if not self._unwritten:
            self.note(f"cannot write report files in {self._data_dir}: {error.strerror}; will keep trying")
        self._unwritten[id_] = None
        if len(self._unwritten) > MAX_JOBS:
            del self._unwritten[next(iter(self._unwritten))]
        if self._retry is None:
            self._retry = threading.Timer(FILE_RETRY_SECONDS, self._files.put, (None, self._write_unwritten))
            self._retry.daemon = True
            self._retry.start()

    def _write_unwritten(self) -> None:
        self._retry = None
        for id_ in list(self._unwritten):
            if report := self._store.report(id_):
                self._write_files(report)
            else:
                del self._unwritten[id_]
            if self._retry:
                return

    def _with_timeline(self, report: PostMortem) -> PostMortem:
        stored = None if report.timeline else self._store.report(report.incident.id)
        return PostMortem(report.incident, stored.timeline) if stored else report

    def _note_fault(self, error: Exception) -> None:
        self.note(f"a report could not be rendered ({error!r}); the incident is in the store")


def _file_content(report: PostMortem, format_: str) -> bytes:
    return json_bytes(report) if format_ == "json" else render_report(report, format_).encode(errors="replace")

"""Finds the incident that a command names: in a store, in a saved report, or in a log."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from oomwatch.advice.replay import can_replay
from oomwatch.cli.other_servers import LATEST, store_for
from oomwatch.fleet.log_search import MAX_DOCUMENT_CHARACTERS
from oomwatch.fleet.merging import name_of, places_of
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import read_reports
from oomwatch.store.store import Store


class SavedReports:
    """The reports in files, behind the store's interface."""

    def __init__(self, reports: list[PostMortem]) -> None:
        # A log runs oldest first, and the API's list newest first. Where times are known, they decide.
        self._reports = reports[::-1]
        if all(report.incident.time is not None for report in reports):
            self._reports.sort(key=lambda report: -(report.incident.time or 0))
        self._by_id: dict[str, list[PostMortem]] = {}
        for report in self._reports:
            self._by_id.setdefault(report.incident.id, []).append(report)

    def each_incident(self) -> Iterator[Incident]:
        return (report.incident for report in self._reports)

    def report(self, id: str, place: str = "") -> PostMortem | None:
        """Where several servers share the id and no place is given, the latest."""
        return next((each for each in self._by_id.get(id, []) if not place or place in places_of(each.incident)), None)

    def name(self, incident: Incident) -> str:
        return name_of(incident, [report.incident for report in self._by_id[incident.id]])


def stored_incident(origin: str, data_dir: Path) -> Incident | None:
    """Return None unless `origin` is an id. A file of that name wins."""
    if os.path.exists(origin) or not re.fullmatch(f"{LATEST}|[0-9a-f]+", origin):
        return None
    with store_for(origin, data_dir) as store:
        return find_report(store, str(store.data_dir), origin).incident


def read_incident(origin: str, data_dir: Path) -> Incident:
    """`origin` is an id, FILE or FILE#ID. A file alone stands for its last incident that can be replayed."""
    if incident := stored_incident(origin, data_dir):
        return incident
    path, _, id = origin.rpartition("#") if "#" in origin and not os.path.exists(origin) else (origin, "", "")
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise UserError(f"--replay needs an id or a regular file, and {input_name(path)} is neither")
    # In the log of `run`, the daemon's reports and `explain` give an episode different ids.
    start = id.partition("@")[0]
    matching = [
        each for each in read_reports(input_lines(path)) if start == LATEST or each.incident.id.startswith(start)
    ]
    saved = SavedReports(matching or _explained(path))
    last = None if id else next(filter(can_replay, saved.each_incident()), None)
    return last or find_report(saved, path, id or LATEST).incident


def input_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _explained(path: str) -> list[PostMortem]:
    # `report` imports this module too, and starts sooner without the analysis.
    from oomwatch.cli.log_input import read_runs
    from oomwatch.sources.model_files import local_shape
    from oomwatch.tracking.replica_logs import explain_nodes

    return explain_nodes(read_runs([path])[0], local_shape).reports


def find_report(archive: Store | SavedReports, place: str, name: str) -> PostMortem:
    """`name` is an id, the start of one, or `latest`. In saved reports, `@POD` may follow."""
    id, _, pod = name.partition("@") if isinstance(archive, SavedReports) else (name, "", "")
    read = partial(archive.report, place=pod) if isinstance(archive, SavedReports) else archive.report
    if report := read(id):
        return report
    incidents = (incident for incident in archive.each_incident() if not pod or pod in places_of(incident))
    if id == LATEST:
        matches = [incident.id for incident in islice(incidents, 1)]
    else:
        matches = list(dict.fromkeys(incident.id for incident in incidents if incident.id.startswith(id)))
    if len(matches) > 1:
        raise UserError(f"{len(matches)} incidents' ids start with {id!r}, among them {matches[0]} and {matches[1]}")
    if matches and (report := read(matches[0])):
        return report
    raise UserError(f"no incidents in {place}" if name == LATEST else f"no incident {name[:80]!r} in {place}")


def input_lines(path: str) -> Iterator[str]:
    """Yield the lines of a plain or gzipped file, in UTF-8 or in the UTF-16 that PowerShell writes."""
    name = input_name(path)
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            head = file.peek(2)[:2]
            encoding = "utf-16" if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
            text = io.TextIOWrapper(gzip.GzipFile(fileobj=file) if head == b"\x1f\x8b" else file, encoding, "replace")
            while line := text.readline(MAX_DOCUMENT_CHARACTERS):
                if len(line) == MAX_DOCUMENT_CHARACTERS:
                    raise UserError(f"{name} has a line of over {MAX_DOCUMENT_CHARACTERS >> 20} MiB, so it is no log")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None

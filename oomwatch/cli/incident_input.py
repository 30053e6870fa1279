"""Finds the incident that a command names: in a store, in a saved report, or in a log."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from oomwatch.advice.replay import can_replay
from oomwatch.cli.other_servers import store_for
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import MAX_DOCUMENT_CHARACTERS, read_reports
from oomwatch.store.store import Store

LATEST = "latest"


class SavedReports:
    """The reports in a file, behind the store's interface."""

    def __init__(self, reports: list[PostMortem]) -> None:
        # A log runs oldest first, and the API's list newest first. Where times are known, they decide.
        ordered = reports[::-1]
        if all(report.incident.time is not None for report in reports):
            ordered.sort(key=lambda report: -(report.incident.time or 0))
        self._reports = {report.incident.id: report for report in ordered}

    def each_incident(self) -> Iterator[Incident]:
        return (report.incident for report in self._reports.values())

    def report(self, id: str) -> PostMortem | None:
        return self._reports.get(id)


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
    matching = [report for report in saved_reports(path) if id == LATEST or report.incident.id.startswith(id)]
    saved = SavedReports(matching or _explained(path))
    last = None if id else next(filter(can_replay, saved.each_incident()), None)
    return last or find_report(saved, path, id or LATEST).incident


def saved_reports(path: str) -> list[PostMortem]:
    return read_reports(_lines(path, input_name(path)))


def input_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _explained(path: str) -> list[PostMortem]:
    # `report` imports this module too, and starts sooner without the analysis.
    from oomwatch.cli.log_input import read_runs
    from oomwatch.sources.model_files import local_shape
    from oomwatch.tracking.explanation import explain_runs

    return explain_runs(read_runs([path])[0], local_shape).reports


def find_report(archive: Store | SavedReports, place: str, id: str) -> PostMortem:
    """`id` may also be the start of one, or `latest`."""
    if report := archive.report(id):
        return report
    if id == LATEST:
        matches = [incident.id for incident in islice(archive.each_incident(), 1)]
    else:
        matches = [incident.id for incident in archive.each_incident() if incident.id.startswith(id)]
    if len(matches) > 1:
        raise UserError(f"{len(matches)} incidents' ids start with {id!r}, among them {matches[0]} and {matches[1]}")
    if matches and (report := archive.report(matches[0])):
        return report
    raise UserError(f"no incidents in {place}" if id == LATEST else f"no incident {id[:80]!r} in {place}")


def _lines(path: str, name: str) -> Iterator[str]:
    """Yield the lines of a plain or gzipped file, in UTF-8 or in the UTF-16 that PowerShell writes."""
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

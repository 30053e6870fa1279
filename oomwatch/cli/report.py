"""`oomwatch report`: list and render incidents, with the daemon running or gone."""

import codecs
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import click
from click.core import ParameterSource

from oomwatch.advice.replay import add_replays, replay_command
from oomwatch.cli.options import data_dir_option, format_option, option
from oomwatch.cli.output import wants_color, write_result
from oomwatch.records.codec import to_json
from oomwatch.records.errors import UserError
from oomwatch.records.incident import UNSAVED_INPUT, Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import MAX_DOCUMENT_CHARACTERS, read_reports
from oomwatch.report.render import FORMATS, render_report
from oomwatch.report.terminal import listing_text
from oomwatch.store.folder import unless_default
from oomwatch.store.store import Store

LATEST = "latest"
_LISTED = 50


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


@click.command("report", short_help="List recorded incidents, or render one.")
@click.argument("id", required=False)
@data_dir_option()
@option(
    "--from", "from_", metavar="FILE", help="Read oomwatch's own output or a saved JSON report; - is standard input."
)
@format_option(*FORMATS)
@click.pass_context
def command(context: click.Context, id: str | None, data_dir: Path, from_: str | None, format_: str) -> None:
    """List recorded incidents, or render the post-mortem of ID. The daemon may be running or gone.

    ID is an incident's id, the start of one, or `latest`. Without it, text and JSON list the incidents, and
    Markdown and HTML render the latest.
    """
    if context.get_parameter_source("data_dir") is ParameterSource.COMMANDLINE:
        if context.get_parameter_source("from_") is ParameterSource.COMMANDLINE:
            raise UserError("give --data-dir or --from, not both")
        from_ = None
    if from_ is None:
        with Store.open_read_only(data_dir) as store:
            write_result(_result(store, str(data_dir), id, format_))
        return
    name = "standard input" if from_ == "-" else from_
    reports = read_reports(_lines(from_, name))
    if not reports:
        raise UserError(f"no oomwatch incident in {name}; for a vLLM log, use `oomwatch explain`")
    if id is None and format_ == "text" and len(reports) == 1:
        id = LATEST
    saved = SavedReports(reports)
    add_replays(list(saved.each_incident())[::-1], from_ if os.path.isfile(from_) else UNSAVED_INPUT)
    write_result(_result(saved, name, id, format_))


def _result(archive: Store | SavedReports, place: str, id: str | None, format_: str) -> str:
    if id is not None or format_ in ("markdown", "html"):
        report = find_report(archive, place, id or LATEST)
        if isinstance(archive, Store):
            # The folder may have moved since the daemon wrote the command.
            incident = report.incident
            incident.replay = replay_command(incident, incident.id, unless_default(archive.data_dir))
        return render_report(report, format_, wants_color())
    if format_ == "json":
        return json.dumps({"incidents": [to_json(incident) for incident in archive.each_incident()]}, indent=2) + "\n"
    incidents = list(islice(archive.each_incident(), _LISTED + 1))
    if not incidents:
        return "No incidents.\n"
    more = f" These are the latest {_LISTED}; --format json lists them all." if len(incidents) > _LISTED else ""
    return f"{listing_text(incidents[:_LISTED], wants_color())}\n\nAdd an ID, or `latest`, to read one.{more}\n"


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

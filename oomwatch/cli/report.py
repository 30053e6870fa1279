"""`oomwatch report`: list and render incidents, with the daemon running or gone."""

import json
import os
from itertools import islice
from pathlib import Path

import click
from click.core import ParameterSource

from oomwatch.advice.replay import add_replays, replay_command
from oomwatch.cli.incident_input import LATEST, SavedReports, find_report, input_name, saved_reports
from oomwatch.cli.options import data_dir_option, format_option, option
from oomwatch.cli.other_servers import store_for
from oomwatch.cli.output import wants_color, write_result
from oomwatch.records.codec import to_json
from oomwatch.records.errors import UserError
from oomwatch.records.incident import UNSAVED_INPUT
from oomwatch.report.render import FORMATS, render_report
from oomwatch.report.terminal import listing_text
from oomwatch.store.folder import unless_default
from oomwatch.store.store import Store

_LISTED = 50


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
        with store_for(id, data_dir) as store:
            write_result(_result(store, str(store.data_dir), id, format_))
        return
    name = input_name(from_)
    reports = saved_reports(from_)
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

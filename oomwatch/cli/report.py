"""`oomwatch report`: list and render incidents, with the daemon running or gone."""

import json
import os
import re
from collections.abc import Callable
from itertools import islice
from operator import attrgetter
from pathlib import Path

import click
from click.core import ParameterSource

from oomwatch.advice.replay import add_replays, replay_command
from oomwatch.cli.incident_input import SavedReports, find_report, input_lines, input_name
from oomwatch.cli.options import data_dir_option, format_option, option
from oomwatch.cli.other_servers import LATEST, store_for
from oomwatch.cli.output import wants_color, write_result
from oomwatch.fleet.groups import group_stories
from oomwatch.fleet.merging import Revision, merge
from oomwatch.records.codec import to_json
from oomwatch.records.errors import UserError
from oomwatch.records.incident import UNSAVED_INPUT, Incident
from oomwatch.records.postmortem import Explanation
from oomwatch.records.units import counted
from oomwatch.report.group_view import group_notes, groups_text
from oomwatch.report.record import read_revisions
from oomwatch.report.render import FORMATS, render_explanation, render_report
from oomwatch.report.terminal import listing_text
from oomwatch.store.folder import unless_default
from oomwatch.store.store import Store
from oomwatch.tracking.replica_groups import group_by_failure

_LISTED = 50


class _OneFile(click.types.StringParamType):
    """The variable names one file, which may hold spaces."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


@click.command("report", short_help="List recorded incidents, or render one.")
@click.argument("words", nargs=-1, metavar="[ID]")
@data_dir_option()
@option(
    "--from",
    "from_",
    multiple=True,
    type=_OneFile(),
    metavar="FILE..",
    help="Read oomwatch's own output or saved JSON reports, of one server or many; - is standard input.",
)
@format_option(*FORMATS)
@click.pass_context
def command(
    context: click.Context, words: tuple[str, ...], data_dir: Path, from_: tuple[str, ...], format_: str
) -> None:
    """List recorded incidents, or render the post-mortem of ID. The daemon may be running or gone.

    ID is an incident's id, the start of one, or `latest`. Without it, text and JSON list the incidents, and
    Markdown and HTML render the latest. With --from, incidents are also grouped by the kind of failure.

    \b
    kubectl logs -l oomwatch=sidecar -c oomwatch --prefix --tail=-1 | oomwatch report --from -
    """
    if context.get_parameter_source("data_dir") is ParameterSource.COMMANDLINE:
        if context.get_parameter_source("from_") is ParameterSource.COMMANDLINE:
            raise UserError("give --data-dir or --from, not both")
        from_ = ()
    # A shell turns `--from *.log` into one option and some arguments.
    files = [word for word in words if from_ and _is_file(word)]
    ids = [word for word in words if word not in files]
    if len(ids) > 1:
        which = f"; neither {ids[0][:80]!r} nor {ids[1][:80]!r} is a file" if from_ else ""
        raise UserError(f"give at most one ID{which}")
    id = ids[0] if ids else None
    if from_:
        write_result(_saved_result(list(dict.fromkeys([*from_, *files])), id, format_))
        return
    if id is None and format_ in ("markdown", "html"):
        id = LATEST
    with store_for(id, data_dir) as store:
        write_result(_stored_result(store, id, format_))


def _is_file(word: str) -> bool:
    return word == "-" or (os.path.exists(word) and not re.fullmatch(f"{LATEST}|[0-9a-f]+", word))


def _stored_result(store: Store, id: str | None, format_: str) -> str:
    if id is not None:
        report = find_report(store, str(store.data_dir), id)
        # The folder may have moved since the daemon wrote the command.
        report.incident.replay = replay_command(report.incident, report.incident.id, unless_default(store.data_dir))
        return render_report(report, format_, wants_color())
    if format_ == "json":
        return json.dumps({"incidents": [to_json(incident) for incident in store.each_incident()]}, indent=2) + "\n"
    incidents = list(islice(store.each_incident(), _LISTED + 1))
    return f"{_listing(incidents, attrgetter('id'))}\n" if incidents else "No incidents.\n"


def _saved_result(files: list[str], id: str | None, format_: str) -> str:
    place = input_name(files[0]) if len(files) == 1 else f"the {len(files)} inputs"
    revisions = _read(files, place)
    saved = SavedReports([revision.report for revision in revisions])
    _add_replays(saved, revisions, files)
    if id is not None or (len(revisions) == 1 and format_ != "json"):
        return render_report(find_report(saved, place, id or LATEST), format_, wants_color())
    incidents = list(saved.each_incident())
    groups = group_stories(group_by_failure(incidents), saved.name)
    if format_ == "json":
        return json.dumps({"incidents": to_json(incidents), "groups": to_json(groups)}, indent=2) + "\n"
    if format_ == "text":
        return f"{_listing(incidents, saved.name)}\n\n{groups_text(groups, wants_color())}\n"
    return render_explanation(Explanation([find_report(saved, place, LATEST)], notes=group_notes(groups)), format_)


def _read(files: list[str], place: str) -> list[Revision]:
    revisions, count = merge(revision for file in files for revision in read_revisions(input_lines(file), file))
    damaged = counted(count, "damaged report")
    if not revisions:
        hint = f"it holds only {damaged}" if count else "for a vLLM log, use `oomwatch explain`"
        raise UserError(f"no oomwatch incident in {place}; {hint}")
    if count:
        click.echo(f"oomwatch: skipped {damaged}; a log store may cut long lines", err=True)
    return revisions


def _add_replays(saved: SavedReports, revisions: list[Revision], files: list[str]) -> None:
    """One file's name alone stands for its last incident. A pipe can't be read again."""
    paths = {file: file if os.path.isfile(file) else UNSAVED_INPUT for file in files}
    add_replays(list(saved.each_incident())[::-1], paths[files[0]])
    for revision in revisions:
        incident = revision.report.incident
        if len(files) > 1 or saved.name(incident) != incident.id:
            incident.replay = replay_command(incident, f"{paths[revision.file]}#{saved.name(incident)}")


def _listing(incidents: list[Incident], name_of: Callable[[Incident], str]) -> str:
    more = f" These are the latest {_LISTED}; --format json lists them all." if len(incidents) > _LISTED else ""
    return f"{listing_text(incidents[:_LISTED], wants_color(), name_of)}\n\nAdd an ID, or `latest`, to read one.{more}"

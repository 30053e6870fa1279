"""`oomwatch explain`: a post-mortem from saved logs."""

import os
import sys
import time

import click

from oomwatch.advice.replay import add_replays
from oomwatch.cli.log_input import read_runs
from oomwatch.cli.options import format_option
from oomwatch.cli.output import wants_color, write_result
from oomwatch.records.errors import UserError
from oomwatch.records.incident import UNSAVED_INPUT, Incident
from oomwatch.records.units import format_bytes
from oomwatch.report.render import render_explanation
from oomwatch.report.safe import printable
from oomwatch.sources.model_files import local_shape
from oomwatch.tracking.replica_logs import explain_nodes

_SHOWN_FROM_BYTES = 8 * 2**20
_REDRAW_SECONDS = 0.2


class ProgressLine:
    """One line on standard error that is drawn over, and wiped at the end."""

    def __init__(self) -> None:
        self._drawn_at = 0.0

    def __call__(self, name: str, done: int, size: int | None) -> None:
        now = time.monotonic()
        if done < _SHOWN_FROM_BYTES or now - self._drawn_at < _REDRAW_SECONDS or not sys.stderr.isatty():
            return
        self._drawn_at = now
        share = f" of {format_bytes(size)} ({min(1, done / size):.0%})" if size else ""
        click.echo(f"\r\x1b[KReading {printable(name)[-40:]}: {format_bytes(done)}{share}", err=True, nl=False)

    def wipe(self) -> None:
        if self._drawn_at:
            click.echo("\r\x1b[K", err=True, nl=False)


@click.command("explain")
@click.argument("files", nargs=-1, metavar="FILE|-..")
@format_option("text", "markdown", "html", "json")
def command(files: tuple[str, ...], format_: str) -> None:
    """Say from a vLLM log why memory ran out and what to change.

    Takes up to 64 logs, plain or compressed. You can add the launch command, the kernel's OOM-kill lines, and the
    output of nvidia-smi or kubectl describe pod. For a healthy log, it shows where the memory went.

    \b
    kubectl logs --previous POD | oomwatch explain -
    """
    if not files and sys.stdin.isatty():
        raise UserError("explain needs a log: a file's name, or - for standard input")
    progress = ProgressLine()
    try:
        runs, notes = read_runs(list(files or ["-"]), progress)
    finally:
        progress.wipe()
    explanation = explain_nodes(runs, local_shape)
    explanation.notes[:0] = notes
    _add_replays([report.incident for report in explanation.reports], files)
    write_result(render_explanation(explanation, format_, wants_color()))


def _add_replays(incidents: list[Incident], files: tuple[str, ...]) -> None:
    """Each incident is replayed from the file that holds its error. A pipe can't be read again."""
    by_file: dict[str, list[Incident]] = {}
    for incident in incidents:
        file = next((each.source for each in incident.evidence if each.source in files), "")
        by_file.setdefault(file if os.path.isfile(file) else UNSAVED_INPUT, []).append(incident)
    for file, own in by_file.items():
        add_replays(own, file)

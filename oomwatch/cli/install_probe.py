"""`oomwatch install-probe`."""

from pathlib import Path

import click

from oomwatch.probe.oomwatch_probe import SOCKET_VARIABLE
from oomwatch.sources.probe.setup import copy_plugin


@click.command("install-probe", short_help="Copy the probe into a folder, for a vLLM that is started elsewhere.")
@click.argument("folder", type=Path, metavar="DIR")
def command(folder: Path) -> None:
    """Copy the probe into DIR, for a vLLM that is started elsewhere. `oomwatch run --probe` doesn't need this.

    Put DIR on vLLM's PYTHONPATH. Give vLLM and `oomwatch watch` the same path in OOMWATCH_PROBE_SOCKET.
    """
    copy_plugin(folder)
    click.echo(f"Copied. Put {click.format_filename(folder)} on vLLM's PYTHONPATH, and set {SOCKET_VARIABLE}.")

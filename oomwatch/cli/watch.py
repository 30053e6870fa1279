"""`oomwatch watch`."""

import os
from typing import Any

import click

from oomwatch.cli.daemon_options import daemon_options, settings_from
from oomwatch.cli.options import option, read_token
from oomwatch.records.errors import UserError


@click.command("watch", short_help="Watch a vLLM server that is started elsewhere.")
@daemon_options
@option("--kubernetes-container", metavar="NAME", help="Read this container's log and state from the pod API.")
@option("--kubernetes-events", is_flag=True, help="Write each verdict as an Event on the pod.")
def command(**options: Any) -> None:
    """Watch a vLLM server that is started elsewhere. Either may start first.

    Give it vLLM's log: only the log shows a failed allocation.
    """
    settings = settings_from(**options)
    settings.token = read_token(settings.token, options["token_file"])
    if settings.log and os.path.isdir(settings.log):
        raise UserError(f"--log needs a file, and {settings.log} is a directory")
    if (settings.pod or settings.namespace) and not (settings.kubernetes_container or settings.log):
        raise UserError("--pod and --namespace need --kubernetes-container or --log")
    if settings.kubernetes_events and not settings.kubernetes_container:
        raise UserError("--kubernetes-events needs --kubernetes-container")

    from oomwatch.daemon.service import watch

    watch(settings)

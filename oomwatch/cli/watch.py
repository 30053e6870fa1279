"""`oomwatch watch`."""

import re
from typing import Any

import click

from oomwatch.cli.daemon_options import daemon_options, settings_from
from oomwatch.cli.options import is_default, option, read_token
from oomwatch.records.errors import UserError
from oomwatch.sources.log_choice import check_log


def _unit(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text and not re.fullmatch(r"[\w:.@\\-]{1,247}", text, re.ASCII):
        raise click.BadParameter(f"expected the name of one systemd service, such as vllm, not {text[:60]!r}")
    return f"{text.removesuffix('.service')}.service" if text else None


@click.command("watch", short_help="Watch a vLLM server that is started elsewhere.")
@daemon_options
@option("--unit", metavar="NAME", callback=_unit, help="Read this systemd service's journal, and watch its process.")
@option("--kubernetes-container", metavar="NAME", help="Read this container's log and state from the pod API.")
@option("--kubernetes-events", is_flag=True, help="Write each verdict as an Event on the pod.")
def command(**options: Any) -> None:
    """Watch a vLLM server that is started elsewhere. Either may start first.

    Give it vLLM's log: only the log shows a failed allocation.
    """
    settings = settings_from(**options)
    settings.token = read_token(settings.token, options["token_file"])
    if settings.log:
        check_log(settings.log)
    if settings.unit and settings.kubernetes_container:
        raise UserError("give --unit or --kubernetes-container, not both")
    settings.chooses_port = bool(settings.unit) and is_default("listen")
    if (settings.pod or settings.namespace) and not (settings.kubernetes_container or settings.log):
        raise UserError("--pod and --namespace need --kubernetes-container or --log")
    if settings.kubernetes_events and not settings.kubernetes_container:
        raise UserError("--kubernetes-events needs --kubernetes-container")

    from oomwatch.daemon.service import watch

    watch(settings)

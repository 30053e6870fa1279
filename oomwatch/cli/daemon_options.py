"""The options of `watch` and `run`. They are checked here, before anything starts."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from oomwatch.cli.options import DEFAULT_LISTEN, F, data_dir_option, option, read_token
from oomwatch.cli.place_options import check_placeholders, example_url, place_options, reachable_listen
from oomwatch.daemon.settings import Settings
from oomwatch.records.errors import UserError


def _url(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """The value isn't quoted back: it may hold a secret."""
    if not text:
        return None
    from urllib3.util import parse_url

    with suppress(ValueError):
        url = parse_url(text)
        if url.scheme in ("http", "https") and url.host and url.port != 0 and text.isprintable() and " " not in text:
            return text
    raise click.BadParameter("expected a URL such as http://HOST:PORT")


def _public_url(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    return _url(context, parameter, text and example_url(text)) and text


def _address(_context: click.Context, _option: click.Parameter, text: str) -> str:
    match = re.fullmatch(r"(?:\S*:)?([0-9]{1,5})", text)
    if not match or int(match[1]) > 65535 or "/" in text:
        raise click.BadParameter(f"expected HOST:PORT, such as {DEFAULT_LISTEN}, not {text!r}")
    # A port alone is no request to open the daemon to the network.
    return text if ":" in text else f"127.0.0.1:{text}"


def _gpus(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    ids = [part.strip() for text in texts for part in text.split(",")]
    for gpu in ids:
        if not re.fullmatch(r"[0-9]{1,4}|(GPU|MIG)-\S+", gpu):
            raise click.BadParameter(f"expected an index or a UUID as `nvidia-smi -L` lists them, not {gpu!r}")
    return ids


def _socket(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """vLLM may change its working directory."""
    return os.path.abspath(text) if text else None


def listen_option(function: F) -> F:
    help_text = "Address of the page, the API and /metrics."
    settings = {"default": DEFAULT_LISTEN, "show_default": True, "metavar": "HOST:PORT", "callback": _address}
    return option("--listen", help=help_text, **settings)(function)


def daemon_options(function: F) -> F:
    options: list[Any] = [
        option("--vllm-url", metavar="URL", callback=_url, help="vLLM's address. Default: from its --host and --port."),
        option("--log", metavar="FILE", help="vLLM's log: a file, a pipe, or - for standard input."),
        option("--pid", type=click.IntRange(1, 2**22), metavar="PID", help="vLLM's process. Default: detected."),
        option("--gpu", "gpus", multiple=True, metavar="ID", callback=_gpus, help="Index or UUID. Default: vLLM's."),
        option("--probe-socket", metavar="PATH", callback=_socket, help="Where to listen for the probe."),
        listen_option,
        data_dir_option(),
        option("--public-url", metavar="URL", callback=_public_url, help="oomwatch's address in links."),
        place_options,
        option("--token", metavar="TEXT", help="Bearer token for everything but /healthz."),
        option("--token-file", metavar="FILE", help="A file that holds the token."),
        option("--webhook-url", metavar="URL", callback=_url, help="Where each incident is posted."),
        option("--webhook-format", type=click.Choice(["json", "slack"]), default="json", show_default=True),
        option("--retention-days", type=click.FloatRange(0, 3650, min_open=True), default=7, show_default=True),
        option("--retention-mib", type=click.IntRange(16, 2**20), default=256, show_default=True),
    ]
    for decorate in reversed(options):
        function = decorate(function)
    return function


def settings_from(data_dir: Path, token: str | None, token_file: str | None, **others: Any) -> Settings:
    """Check the options, but no file: trouble with a file stops `watch`, and must not stop `run`."""
    if token is not None and token_file:
        raise UserError("give --token or --token-file, not both")
    if math.isnan(others["retention_days"]):
        raise UserError("--retention-days must be a number")
    settings = Settings(data_dir=str(data_dir), token=read_token(token, None), **others)
    settings.listen = reachable_listen(settings.listen, settings.pod_ip)
    check_placeholders(settings)
    return settings

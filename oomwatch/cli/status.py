"""`oomwatch status`: a running daemon, in the terminal."""

import json
import os

import click
from urllib3.util import parse_url

from oomwatch.cli.options import DEFAULT_LISTEN, format_option, option, read_token
from oomwatch.cli.output import wants_color, write_result
from oomwatch.net.client import Client, NoAnswer, read_body
from oomwatch.records.codec import from_json
from oomwatch.records.errors import UserError
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.units import MIB
from oomwatch.report.status import status_text
from oomwatch.store.folder import default_data_dir
from oomwatch.store.slots import known_slots
from oomwatch.supervisor.oomwatch import warn

TIMEOUT_SECONDS = 10.0
MAX_ANSWER_BYTES = 4 * MIB
_ROUTE = "/api/v1/status"


@click.command("status", short_help="Show what a running daemon sees.")
@click.argument("url", required=False)
@option("--token", metavar="TOKEN", help="The daemon's token.")
@option("--token-file", metavar="FILE", help="A file that holds the token.")
@format_option("text", "json")
def command(url: str | None, token: str | None, token_file: str | None, format_: str) -> None:
    """Show the phase, headroom, warnings and sources of the daemon at URL.

    URL defaults to the address in OOMWATCH_LISTEN, or else to 127.0.0.1:9877. The daemons of other servers that
    `run` has started here are then listed too.
    """
    listen = os.environ.get("OOMWATCH_LISTEN")
    labels = {_base_url(url or _reachable(listen or "")): ""} if url or listen else _local_daemons()
    base, body = _first_answer(list(labels), read_token((token or "").strip() or None, token_file))
    try:
        value = json.loads(body)
        snapshot = from_json(Snapshot, value)
        if "sources" not in value:
            raise ValueError("no sources")
    except (ValueError, RecursionError):
        raise UserError(f"{base} answers, but not with oomwatch's status; is it another program's port?") from None
    text = json.dumps(value, indent=2) if format_ == "json" else status_text(snapshot, base, wants_color())
    write_result(text + "\n")
    for other in list(labels)[list(labels).index(base) + 1 :]:
        warn(f"for another server, {labels[other]}, run: oomwatch status {other}")


def _local_daemons() -> dict[str, str]:
    """The address of the default folder's daemon, then those of the others that run, each with its server."""
    running = {
        folder: (f"http://{_reachable(slot.address)}", slot.label)
        for folder, slot in known_slots().items()
        if slot.address and slot.is_running_here
    }
    return dict([running.pop(default_data_dir(), (f"http://{DEFAULT_LISTEN}", "")), *running.values()])


def _reachable(listen: str) -> str:
    host, _, port = listen.rpartition(":")
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host) + f":{port}"


def _base_url(url: str) -> str:
    try:
        parts = parse_url(url if "://" in url else f"http://{url}")
    except ValueError:
        parts = None
    if parts and parts.auth:
        raise UserError("give the token with --token, not in the URL")
    if not parts or parts.scheme not in ("http", "https") or not parts.host:
        raise UserError(f"URL must look like http://{DEFAULT_LISTEN}")
    return f"{parts.scheme}://{parts.netloc}{(parts.path or '').rstrip('/').removesuffix(_ROUTE)}"


def _first_answer(bases: list[str], token: str | None) -> tuple[str, bytes]:
    """Redirects aren't followed: they could carry the token elsewhere."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    for base in bases:
        try:
            with Client(base).open(_ROUTE, TIMEOUT_SECONDS, headers) as answer:
                _refuse_status(base, answer.status, token is not None)
                return base, read_body(answer, MAX_ANSWER_BYTES)
        except NoAnswer as error:
            if error.kind != "refused":
                raise UserError(f"{base} {error}") from None
    raise UserError(f"nothing answers at {bases[0]}; start `oomwatch watch`, or name the daemon's URL")


def _refuse_status(base: str, status: int, has_token: bool) -> None:
    if status in (401, 403):
        raise UserError(f"{base} refused the token" if has_token else f"{base} needs a token; give it with --token")
    if status == 429 or status >= 500:
        raise UserError(f"{base} answered HTTP {status}: it is busy, or a proxy can't reach oomwatch")
    if 300 <= status < 400:
        raise UserError(f"{base} answered with a redirect (HTTP {status}); name oomwatch's own URL")
    if status != 200:
        raise UserError(f"{base} answered HTTP {status}, so it isn't oomwatch; is it vLLM's port, or the wrong path?")

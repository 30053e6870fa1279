"""The bytes of a file of manifests, or of standard input."""

import sys

import click

from oomwatch.manifests.documents import MAX_BYTES
from oomwatch.records.errors import UserError


def read_manifest_file(path: str) -> tuple[str, bytes]:
    """Return its name in messages, and at most one byte more than the limit, so that a larger one is refused."""
    name = "standard input" if path == "-" else click.format_filename(path)
    if path == "-" and sys.stdin.isatty():
        raise UserError("give a file of manifests, or pipe them in")
    try:
        with click.open_file(path, "rb") as file:
            return name, file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None

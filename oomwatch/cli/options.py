"""Options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from oomwatch.records.errors import UserError
from oomwatch.store.folder import default_data_dir

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_LISTEN = "127.0.0.1:9877"
LONGEST_TOKEN = 1024
_MAX_CONTEXT, _MAX_CONCURRENCY = 2**30, 2**20


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """A click option that is also read from its OOMWATCH_* variable."""
    variable = "OOMWATCH_" + flag.lstrip("-").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


def is_default(name: str) -> bool:
    """Whether neither the command line nor a variable has set this option of the running command."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.DEFAULT


def data_dir_option() -> Callable[[F], F]:
    return option(
        "--data-dir",
        type=Path,
        default=default_data_dir,
        show_default="~/.local/state/oomwatch",
        metavar="DIR",
        help="Folder of the store and the reports.",
    )


def read_token(token: str | None, token_file: str | None) -> str | None:
    """Return the token that was given, or else the one in the file."""
    if token is None and token_file:
        try:
            with open(token_file, encoding="utf-8-sig", errors="replace") as file:
                token = file.read(2 * LONGEST_TOKEN).strip()
        except OSError as error:
            raise UserError(f"cannot read --token-file {token_file}: {error.strerror}") from None
    # An empty token would silently open what was meant to be closed.
    if token is not None and not re.fullmatch(rf"[!-~]{{1,{LONGEST_TOKEN}}}", token):
        raise UserError(f"the token must be 1 to {LONGEST_TOKEN} ASCII characters without spaces")
    return token


def context_option(help_text: str) -> Callable[[F], F]:
    def tokens(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
        from oomwatch.engine.flags import parse_int

        count = parse_int(text and text.replace(",", ""))
        if text is not None and not 0 < (count or 0) <= _MAX_CONTEXT:
            raise UserError(f"--context needs a number of tokens, such as 8192 or 32K, not {text[:40]!r}")
        return count

    return option("--context", metavar="TOKENS", callback=tokens, help=help_text)


def concurrency_option(help_text: str) -> Callable[[F], F]:
    return option("--concurrency", metavar="N", type=click.IntRange(1, _MAX_CONCURRENCY), help=help_text)


def format_option(*formats: str) -> Callable[[F], F]:
    return option("--format", "format_", type=click.Choice(formats), default=formats[0], help="Output format.")

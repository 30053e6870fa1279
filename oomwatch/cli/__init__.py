"""The command line. Each command is imported only when it runs, which keeps the daemon small."""

import importlib
import os
import sys
from collections import Counter
from typing import NoReturn

import click

from oomwatch import __version__
from oomwatch.cli.output import discard_output
from oomwatch.records.errors import UserError
from oomwatch.supervisor.oomwatch import warn

COMMANDS = ("run", "watch", "explain", "plan", "rehearse", "report", "status", "demo", "inject", "install-probe")


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"oomwatch.cli.{cmd_name.replace('-', '_')}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Also warn of an option that is given twice, where click would silently take the last value."""
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            trial = click.Context(command, ctx, resilient_parsing=True, **command.context_settings)
            for option, count in Counter(command.make_parser(trial).parse_args(list(rest))[2]).items():
                if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                    warn(f"warning: {option.opts[0]} takes one value but was given {count} times; the last is used")
        return name, command, rest


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="oomwatch")
def oomwatch() -> None:
    """Where a vLLM server's memory went, in which phase, and what to change."""


def main() -> NoReturn:
    """Run a command. What it returns is the exit status; bad input is one line and status 2."""
    _open_closed_streams()
    try:
        status = oomwatch.main(sys.argv[1:] or ["--help"], prog_name="oomwatch", standalone_mode=False)
        sys.stdout.flush()
    except (click.ClickException, UserError) as error:
        warn(str(error) if isinstance(error, UserError) else error.format_message())
        status = 2
    except click.Abort:
        status = 130
    except BrokenPipeError:
        # The reader left, as `head` does.
        discard_output()
        status = 141
    sys.exit(status or 0)


def _open_closed_streams() -> None:
    """Point closed standard streams at /dev/null. Otherwise the next file opened would take their place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))

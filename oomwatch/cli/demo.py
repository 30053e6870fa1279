"""`oomwatch demo`."""

import click

from oomwatch.cli.daemon_options import listen_option
from oomwatch.cli.options import option


@click.command("demo", short_help="Replay a failure, without a GPU or a network.")
@option(
    "--story",
    type=click.Choice(["recording", "prefill", "leftover", "context"]),
    default="recording",
    show_default=True,
    help="Each is a recording of a real vLLM on a simulated 24 GiB GPU.",
)
@listen_option
def command(story: str, listen: str) -> None:
    """Replay a failure through the daemon, print its diagnosis and keep serving the page until Ctrl-C."""
    from oomwatch.demo.replay import play

    play(story, listen)

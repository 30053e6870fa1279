"""`python -m oomwatch.gpusim`: run a command on simulated GPUs."""

import functools
import math
import signal
import subprocess
import sys
from dataclasses import replace

import click

from oomwatch.engine.cards import CARDS
from oomwatch.gpusim.installation import find_installation
from oomwatch.gpusim.simulation import MAX_GPUS, simulate
from oomwatch.records.errors import UserError

UNSIMULATED = 3


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("--card", type=click.Choice(list(CARDS), case_sensitive=False), default="RTX-3090", show_default=True)
@click.option("--count", type=click.IntRange(1, MAX_GPUS), default=1, show_default=True, help="How many GPUs.")
@click.option(
    "--gib", type=click.FloatRange(1, 1024), metavar="SIZE", help="Another size for the card, as CUDA reports it."
)
@click.option("--python", help="The Python that has vLLM. Default: that of the `vllm` on PATH.")
@click.argument("argv", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(card: str, count: int, gib: float | None, python: str | None, argv: tuple[str, ...]) -> None:
    """Run a command on simulated GPUs, with vLLM's programs first on its PATH.

    \b
        python -m oomwatch.gpusim -- oomwatch run -- vllm serve MODEL --load-format dummy

    The exit status is the command's, or 3 if it needed something that isn't simulated.
    """
    if gib and math.isnan(gib):
        raise click.BadParameter("nan is not a size", param_hint="--gib")
    chosen = replace(CARDS[card], gib=gib or CARDS[card].gib)
    try:
        with simulate(find_installation(python), chosen, count) as simulation:
            overheads = "guessed" if chosen.overheads.guessed else "fitted to real logs"
            _say(f"simulating {count} x {chosen.product} with {chosen.gib} GiB; its overheads are {overheads}")
            status, faults = _run(argv, simulation.environment), simulation.faults()
    except UserError as error:
        _say(str(error))
        sys.exit(2)
    if faults:
        _say(f"this run proves nothing: {'; '.join(faults)}")
    sys.exit(UNSIMULATED if faults else status)


def _run(argv: tuple[str, ...], environment: dict[str, str]) -> int:
    # Signals wait for the handlers below. Ctrl-C stays blocked: the terminal sends it to the command too.
    passed_on = {signal.SIGTERM, signal.SIGHUP}
    held = passed_on | {signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, held)
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK)
    try:
        child = subprocess.Popen(argv, env=environment, preexec_fn=lambda: unblock(held))
    except OSError as error:
        raise UserError(f"cannot run {argv[0]}: {error.strerror}") from None
    for number in passed_on:
        signal.signal(number, lambda received, _: child.send_signal(received))
    unblock(passed_on)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _say(message: str) -> None:
    click.echo(f"gpusim: {message}", err=True)


if __name__ == "__main__":
    command(prog_name="python -m oomwatch.gpusim")

"""`oomwatch rehearse`: start the user's own vLLM, and send it the worst loads that its flags admit."""

import contextlib
import functools
import os
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import click

from oomwatch.cli.incident_input import read_incident
from oomwatch.cli.options import concurrency_option, context_option, data_dir_option, format_option, option
from oomwatch.cli.output import wants_color, write_result
from oomwatch.engine.cards import cards_sold_as, gpu_from_text
from oomwatch.engine.flags import parse_float
from oomwatch.records.errors import UserError
from oomwatch.records.machine import GpuState
from oomwatch.records.units import format_bytes, format_duration, listing
from oomwatch.rehearsal import loads, replay
from oomwatch.rehearsal.command import EXAMPLE, read_command
from oomwatch.rehearsal.runner import rehearse
from oomwatch.rehearsal.start import LoadsFor, Say, Stage
from oomwatch.report.rehearsal import render_rehearsal
from oomwatch.report.render import FORMATS
from oomwatch.report.safe import printable

_REDRAW_SECONDS = 0.5


@click.command(
    "rehearse",
    short_help="Start a vLLM command, and try the worst loads that it admits.",
    context_settings={"allow_interspersed_args": False},
)
@option("--gpu-memory", metavar="SIZE|CARD", help="Simulate GPUs of this size (24GiB) or name (H100).")
@option("--fix", is_flag=True, help="After a failure, restart with its first fix until the server survives.")
@option("--replay", "origin", metavar="ID|FILE", help="Send the requests of an incident's fatal step instead.")
@context_option("The longest request that clients will send.")
@concurrency_option("The most that they will send at once.")
@option("--skip", multiple=True, metavar="LOAD", help=f"Leave a load out: {', '.join(loads.NAMES)}.")
@option("--share-gpu", is_flag=True, help="Go on although other processes use the GPU.")
@option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86400),
    default=1800,
    show_default=True,
    help="The longest wait for each start.",
)
@option("--log-dir", type=Path, metavar="DIR", help="Where a folder for vLLM's output is made. Default: TMPDIR.")
@data_dir_option()
@format_option(*FORMATS)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- vllm serve MODEL ...")
def command(
    gpu_memory: str | None,
    fix: bool,
    origin: str | None,
    context: int | None,
    concurrency: int | None,
    skip: tuple[str, ...],
    share_gpu: bool,
    timeout: int,
    log_dir: Path | None,
    data_dir: Path,
    format_: str,
    words: tuple[str, ...],
) -> int:
    """Start a vLLM command on loopback, send it the worst loads that its flags admit, and say whether it survives.

    \b
        oomwatch rehearse --gpu-memory H100 -- vllm serve Qwen/Qwen2.5-7B-Instruct

    With --gpu-memory the GPUs are simulated, and no weights are downloaded. Without it, this machine's GPUs are
    used. --data-dir is only read, for --replay ID. Exits 0 if the server survives, 1 if it doesn't or if that is too
    close to call, and 2 if there is no verdict.
    """
    gpu = None if gpu_memory is None else gpu_from_text(gpu_memory)
    typed, skipped = read_command(_command_words(list(words))), _load_names(skip)
    # oomwatch must find the model's config where vLLM does.
    os.environ.update({name: value for name, value in typed.environment.items() if name.startswith("HF_")})
    loads_for: LoadsFor = functools.partial(loads.worst_loads, context=context, concurrency=concurrency, skip=skipped)
    incident = None if origin is None else read_incident(origin, data_dir)
    if incident:
        if concurrency or context or skipped:
            raise UserError("--replay sends the incident's own requests: leave out --context, --concurrency and --skip")
        replay.check_replayable(incident)
        loads_for = functools.partial(replay.replay_loads, incident)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with _log_folder(log_dir) as folder, _progress() as say:
        rehearsal = rehearse(typed, Stage(loads_for, gpu, share_gpu, timeout), folder, say, fix, context, incident)
    rehearsal.notes += [*_narrowing(context, concurrency), *_nominal_size(gpu)]
    write_result(render_rehearsal(rehearsal, format_, wants_color()))
    return 0 if rehearsal.survived else 1


def _command_words(words: list[str]) -> list[str]:
    if not words:
        raise UserError(f"give the command to rehearse, as in: {EXAMPLE}")
    with contextlib.suppress(ValueError):
        words = shlex.split(words[0]) if len(words) == 1 else words
    own = {name for parameter in command.params for name in parameter.opts if name.startswith("--")}
    for word, following in pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        # vLLM takes --gpu-memory as short for --gpu-memory-utilization.
        if name in own and not (name == "--gpu-memory" and 0 < (parse_float(value if equals else following) or 0) <= 1):
            raise UserError(f"{name} is an option of oomwatch rehearse: put it before the --")
    return words


def _load_names(texts: tuple[str, ...]) -> set[str]:
    names = {name.strip().replace("_", "-") for text in texts for name in text.split(",")}
    if unknown := sorted(names.difference(loads.NAMES)):
        raise UserError(f"--skip takes one of {', '.join(loads.NAMES)}, not {unknown[0][:40]!r}")
    return names


def _narrowing(context: int | None, concurrency: int | None) -> list[str]:
    """The result's command doesn't show these options, and they may have come from variables."""
    given = [f"{name} {value}" for name, value in (("--context", context), ("--concurrency", concurrency)) if value]
    return [f"The loads were narrowed to {listing(given)}, so the result holds only within that."] if given else []


def _nominal_size(gpu: GpuState | None) -> list[str]:
    sizes = [f"{card.name} {format_bytes(card.total_bytes or 0)}" for card in (cards_sold_as(gpu) if gpu else [])]
    advice = "Name your card with --gpu-memory, because CUDA sees less on those sold with that size"
    return [f"The GPU's size was taken as given. {advice}: {', '.join(sizes)}."] if sizes else []


@contextlib.contextmanager
def _log_folder(parent: Path | None) -> Iterator[Path]:
    """Only its owner can read it, since vLLM prints its arguments. It stays, unless nothing was started."""
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="oomwatch-rehearsal-", dir=parent)).absolute()
    except OSError as error:
        raise UserError(f"cannot make a folder for vLLM's output: {error}. Name another with --log-dir") from None
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def _progress() -> Iterator[Say]:
    """Yield a function that sets the line which a terminal shows, after the time so far."""
    began, texts, done = time.monotonic(), [""], threading.Event()

    def draw() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_REDRAW_SECONDS):
                line = f"[{format_duration(time.monotonic() - began)}] {printable(texts[0])}"
                click.echo(f"\r\x1b[K{line[: (os.get_terminal_size(2).columns or 80) - 1]}", err=True, nl=False)
            click.echo("\r\x1b[K", err=True, nl=False)

    drawer = threading.Thread(target=draw if sys.stderr.isatty() else None, daemon=True)
    drawer.start()
    try:
        yield functools.partial(texts.__setitem__, 0)
    finally:
        done.set()
        drawer.join()

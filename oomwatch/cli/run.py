"""`oomwatch run`."""

import json
import os
import signal
import sys
from dataclasses import asdict
from typing import Any

import click

from oomwatch.cli.daemon_options import daemon_options, settings_from
from oomwatch.cli.options import is_default, option, read_token
from oomwatch.records.errors import UserError
from oomwatch.sources.log_choice import check_log, is_standard_input
from oomwatch.sources.probe.setup import private_address, with_probe
from oomwatch.supervisor import oomwatch as entry
from oomwatch.supervisor.supervisor import SIGNALS

KUBERNETES_TERMINATION_LOG = "/dev/termination-log"


@click.command("run", short_help="Start vLLM and watch it.", context_settings={"allow_interspersed_args": False})
@option("--probe", is_flag=True, help="Load the probe into vLLM's workers, to see each step and its requests.")
@daemon_options
@option(
    "--termination-log",
    metavar="FILE",
    default=lambda: KUBERNETES_TERMINATION_LOG if os.path.isfile(KUBERNETES_TERMINATION_LOG) else None,
    help=f"Where a fatal verdict is also written. Default: {KUBERNETES_TERMINATION_LOG}, if it exists.",
)
@click.argument("argv", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(argv: tuple[str, ...], probe: bool, **options: Any) -> None:
    """Start vLLM, or any command that starts it, and watch it.

    \b
        oomwatch run --probe -- vllm serve Qwen/Qwen2.5-7B-Instruct

    Output and signals pass through. The exit status is the command's. If the engine died and the command still exits
    with 0, it is 1.
    """
    if not (argv and argv[0]):
        raise UserError("name the command to run, as in: oomwatch run -- vllm serve MODEL")
    settings = settings_from(**options)
    try:
        settings.token = read_token(settings.token, options["token_file"])
    except UserError as error:
        entry.warn(f"{error}; watching goes on without the page, the API and /metrics")
        settings.listen = ""
    try:
        if settings.log and is_standard_input(settings.log):
            raise UserError("--log names standard input, which is the command's")
        if settings.log:
            check_log(settings.log)
    except UserError as error:
        entry.warn(f"{error}; the command's output is read instead")
        settings.log = None
    settings.chooses_port, settings.chooses_folder = is_default("listen"), is_default("data_dir")
    # Python refuses to pass on a variable with no name.
    env = {name: value for name, value in os.environ.items() if name}
    if probe:
        settings.probe_socket = settings.probe_socket or private_address()
        env = with_probe(env, settings.probe_socket)
    handover = {"settings": asdict(settings), "path": [path for path in sys.path if path]}
    env[entry.HANDOVER_VARIABLE] = json.dumps(handover)
    # Blocked signals wait until the supervisor is ready. As PID 1, we would otherwise lose them.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    os.execve(sys.executable, [sys.executable, "-S", entry.__file__, *argv], env)

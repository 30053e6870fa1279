"""Starting a child with its output passed on."""

import contextlib
import errno
import functools
import os
import signal
from collections.abc import Callable, Mapping, Sequence

from oomwatch.supervisor.output import Outlet, Pump


def spawn(
    argv: Sequence[str],
    env: Mapping[str, str],
    outlets: tuple[Outlet, Outlet],
    *,
    on_lines: Callable[[bytes], None] | None = None,
    stdin: int | None = None,
) -> tuple[int, list[Pump]]:
    """With `on_lines` it is vLLM: its bytes pass as they come. Else it is the watcher, whose lines stay whole."""
    with contextlib.ExitStack() as stack:
        # The pumps come first, so that no child is started whose output nothing reads.
        pumps, writers = [], {}
        for outlet in dict.fromkeys(outlets):
            reader, writers[outlet] = outlet.open_channel()
            stack.callback(os.close, writers[outlet])
            whole_lines = on_lines or functools.partial(outlet.write, own_line=True)
            pumps.append(Pump(reader, whole_lines, outlet if on_lines else None))
        actions = [(os.POSIX_SPAWN_DUP2, writers[outlet], fd) for fd, outlet in enumerate(outlets, start=1)]
        start = functools.partial(
            os.posix_spawnp,
            file_actions=actions + ([] if stdin is None else [(os.POSIX_SPAWN_DUP2, stdin, 0)]),
            # A signal to the whole group is for vLLM. The watcher keeps ours blocked, and leaves when told to.
            setsigmask=[] if on_lines else signal.pthread_sigmask(signal.SIG_BLOCK, []),
            # Python ignores these, and a child would inherit that.
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
        )
        try:
            return start(argv[0], list(argv), env), pumps
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line: `env` and `nohup` give it to the shell, too.
            return start("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *argv], env), pumps

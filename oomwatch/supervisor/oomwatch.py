"""What `oomwatch run` turns into once its options are checked: a bare interpreter, a third smaller.

The arguments are the command. The file's name is what `ps` shows, and what the process source knows it by.
"""

import contextlib
import errno
import json
import os
import signal
import sys

HANDOVER_VARIABLE = "_OOMWATCH_RUN"


def main() -> int:
    handover = json.loads(os.environ.pop(HANDOVER_VARIABLE))
    sys.path[:] = handover["path"]
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("oomwatch")
    try:
        from oomwatch.supervisor.supervisor import Supervisor

        supervisor = Supervisor(sys.argv[1:], handover["settings"])
    except Exception as error:
        return _run_unwatched(sys.argv[1:], error)
    return supervisor.run()


def _run_unwatched(command: list[str], error: Exception) -> int:
    """Become the command, which needs no further thread, pipe or process. Return only if it can't be run at all."""
    if not (isinstance(error, OSError) and error.filename == command[0] and error.errno != errno.EAGAIN):
        warn(f"cannot start watching ({error}); the command runs unwatched")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        os.execvp(command[0], command)
    except OSError as refusal:
        warn(f"cannot run {command[0]!r}: {refusal.strerror}")
    return 2


def warn(text: str) -> None:
    """One line on standard error. A stream that can't be written is no reason to stop."""
    with contextlib.suppress(OSError):
        print("oomwatch:", "".join(each if each.isprintable() else " " for each in text), file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())

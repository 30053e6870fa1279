"""Runs a command, and ends all its descendants when it ends or when standard input closes.

The rehearsal holds the other end of standard input, so this works even when the rehearsal is killed.
"""

import contextlib
import ctypes
import os
import select
import subprocess
import sys

import psutil

# From linux/prctl.h: orphaned descendants become children of this process, so none is lost from sight.
_PR_SET_CHILD_SUBREAPER = 36
# An orderly shutdown removes vLLM's files in /dev/shm, and lets the daemon finish its records.
STOP_SECONDS = 30
_POLL_SECONDS = 0.1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(STOP_SECONDS)
    # A process has given its GPU memory back by the time it can be reaped.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()

"""Learns of a process's exit at once. Its status is known only where the kernel tells it to a non-parent."""

import contextlib
import fcntl
import os
import select
import struct

import psutil

from oomwatch.sources.process import procfs
from oomwatch.sources.process.procfs import Process

# PIDFD_GET_INFO with PIDFD_INFO_EXIT (Linux 6.15): a mask, 52 bytes of identities, and the wait status.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


class ExitWatch:
    """Where pidfds are missing (before Linux 5.3, some sandboxes), `wait` only sleeps."""

    def __init__(self) -> None:
        self._descriptors: dict[tuple[int, int], int] = {}
        self._poller = select.poll()

    def add(self, process: Process) -> None:
        # The PIDs of a /proc that is mounted elsewhere are not ours to open.
        if process.key not in self._descriptors and psutil.PROCFS_PATH == "/proc":
            with contextlib.suppress(OSError, AttributeError):
                self._descriptors[process.key] = descriptor = os.pidfd_open(process.pid)
                self._poller.register(descriptor, select.POLLIN)

    def remove(self, process: Process) -> None:
        descriptor = self._descriptors.pop(process.key, None)
        if descriptor is not None:
            with contextlib.suppress(KeyError):
                self._poller.unregister(descriptor)
            os.close(descriptor)

    def wait(self, seconds: float) -> None:
        # An exited process stays readable for ever, so each wakes us only once.
        for descriptor, _ in self._poller.poll(seconds * 1000):
            self._poller.unregister(descriptor)

    def status(self, process: Process) -> int | None:
        """The exit status or minus the signal, of a process that has exited."""
        zombie = procfs.current(process.key)
        # A status of 0 may be a withheld one. It is true only if we may inspect the process, and it is still there.
        if zombie and (zombie.wait_status or (procfs.may_inspect(zombie.pid) and procfs.current(zombie.key))):
            return os.waitstatus_to_exitcode(zombie.wait_status)
        with contextlib.suppress(OSError, KeyError):
            mask, wait_status = _INFO.unpack(
                fcntl.ioctl(self._descriptors[process.key], _GET_INFO, _INFO.pack(_INFO_EXIT, 0))
            )
            if mask & _INFO_EXIT:
                return os.waitstatus_to_exitcode(wait_status)
        return None

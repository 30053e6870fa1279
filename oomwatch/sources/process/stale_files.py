"""Finds the files that a killed vLLM left in /dev/shm. A file is stale only where it is proved that nothing uses it."""

import fcntl
import functools
import os
import signal
import stat
import time
from dataclasses import dataclass, field
from itertools import islice

from oomwatch.engine.host_files import is_vllm_file
from oomwatch.records.machine import StaleFile
from oomwatch.records.units import MIB, counted, format_bytes
from oomwatch.sources.process import procfs
from oomwatch.sources.process.discovery import in_pod
from oomwatch.sources.process.table import ProcessTable

SHM = "/dev/shm"
# A region has up to 32 files.
MOST_FILES, MOST_NAMES = 64, 10_000
# vLLM closes a new segment for a moment before it maps it.
SETTLED_SECONDS = 10
# A file's times and a process's start are read from different clocks.
CLOCK_ERROR_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Finding:
    files: list[StaleFile] = field(default_factory=list)
    size_bytes: int | None = None
    # What couldn't be told.
    doubt: str | None = None


def find_stale_files(folder: str, table: ProcessTable) -> Finding:
    """`folder` is the path by which we reach vLLM's /dev/shm."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in islice(entries, MOST_NAMES) if is_vllm_file(entry.name)]
    except OSError as error:
        return Finding(doubt=f"vLLM's {SHM} can't be listed: {error.strerror}")
    oldest_user_age = functools.cache(lambda device: _oldest_user_age(device, table))
    stale, doubtful = [], []
    for name in names:
        try:
            status = os.lstat(f"{folder}/{name}")
        except OSError:
            continue
        # The files are sparse, so their length says nothing.
        file = StaleFile(f"{SHM}/{name}", status.st_blocks * 512)
        untouched_seconds = time.time() - max(status.st_atime, status.st_mtime)
        if not stat.S_ISREG(status.st_mode) or file.size_bytes < MIB or untouched_seconds < SETTLED_SECONDS:
            continue
        in_use = _is_in_use(f"{folder}/{name}")
        # To map a file touches it, so no process that started since has done so.
        if in_use is None and oldest_user_age(status.st_dev) + CLOCK_ERROR_SECONDS > untouched_seconds:
            doubtful.append(file)
        elif not in_use:
            stale.append(file)
    stale.sort(key=lambda file: (-file.size_bytes, file.path))
    size = sum(file.size_bytes for file in stale)
    if not doubtful:
        return Finding(stale[:MOST_FILES], size)
    held = f"{counted(len(doubtful), 'file')} of vLLM in {SHM} ({format_bytes(sum(f.size_bytes for f in doubtful))})"
    return Finding(stale[:MOST_FILES], size or None, f"a running server may or may not use {held}")


def _is_in_use(path: str) -> bool | None:
    """Whether any process, in any container, has it open or mapped for writing. Only its owner or root may ask.

    The kernel refuses a read lease on such a file. One that it grants ends at once, with the descriptor.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        # Should someone open the file just now, the usual signal would end oomwatch. This one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    finally:
        os.close(descriptor)
    return False


def _oldest_user_age(device: int, table: ProcessTable) -> float:
    """The age of the oldest process that may have mapped a file on this device. Infinite if some are out of sight."""
    table.refresh()
    # The pod's own /dev/shm is mounted with a size. The node's, by default, is not.
    pods_own = in_pod() and not procfs.shares_host_ipc() and ",size=" in procfs.mount_options("self", device)
    # With `hidepid`, other users' processes are hidden, and so is the first.
    if 1 not in table.entries or not (pods_own or procfs.sees_host_pids()):
        return float("inf")
    users = (each for each in table.living() if each.is_vllm or any(procfs.resident_by_kind(each.pid)[2:]))
    return max((each.age for each in users if procfs.mount_options(each.pid, device)), default=0)

"""What /proc says of processes. What can't be read is None or empty.

psutil is used where it can be. It doesn't tell of namespaces, other networks, a thread's process or an exit status.
"""

import contextlib
import glob
import os
import re
import time
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import psutil

from oomwatch.records.units import KIB

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_KERNEL_THREAD = 0x00200000
# The kernel gives the host's namespaces these numbers on every machine.
_HOST_PID_NAMESPACE, _HOST_IPC_NAMESPACE = "pid:[4026531836]", "ipc:[4026531839]"
_LISTENING = "0A"
_RESIDENT = re.compile(r"\nRssAnon:\s+(\d+) kB\nRssFile:\s+(\d+) kB\nRssShmem:\s+(\d+) kB")
_BLOCKED: dict[str, Literal["stopped", "uninterruptible"]] = {"T": "stopped", "t": "stopped", "D": "uninterruptible"}


@dataclass
class Process:
    pid: int
    parent: int
    # In clock ticks since boot. psutil's start time moves when the clock is set, which would look like an exit.
    start: int
    # The kernel's name for it, cut to 15 characters.
    name: str
    resident_bytes: int
    threads: int
    exited: bool
    # As from `wait`. It reads 0 for another user's process.
    wait_status: int
    in_kernel: bool
    cpu_seconds: float
    blocked: Literal["stopped", "uninterruptible"] | None

    @property
    def key(self) -> tuple[int, int]:
        """The PID and the start. Unlike a PID alone, they are never used again."""
        return self.pid, self.start

    @property
    def age(self) -> float:
        return max(0, ticks_since_boot() - self.start) / TICKS_PER_SECOND


def path(pid: int | str, name: str) -> str:
    return f"{psutil.PROCFS_PATH}/{pid}/{name}"


def read_file(name: str, folder: int | None = None) -> str:
    """Its first 4 MiB. It never waits, as it would for a pipe that another container has put there."""
    with contextlib.suppress(OSError):
        descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
        try:
            return b"".join(islice(iter(lambda: os.read(descriptor, 4096), b""), 1024)).decode(errors="replace")
        finally:
            os.close(descriptor)
    return ""


def process(pid: int) -> Process | None:
    head, _, tail = read_file(path(pid, "stat")).rpartition(")")
    fields = tail.split()
    if len(fields) < 22:
        return None
    return Process(
        pid,
        parent=int(fields[1]),
        start=int(fields[19]),
        name=head.partition("(")[2],
        resident_bytes=int(fields[21]) * PAGE_BYTES,
        threads=int(fields[17]),
        exited=fields[0] in "ZXx",
        wait_status=int(fields[49]) if len(fields) > 49 else 0,
        in_kernel=bool(int(fields[6]) & _KERNEL_THREAD),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / TICKS_PER_SECOND,
        blocked=_BLOCKED.get(fields[0]),
    )


def current(key: tuple[int, int]) -> Process | None:
    """The process with this key as it is now, even as a zombie."""
    now = process(key[0])
    return now if now and now.key == key else None


def argv(pid: int) -> list[str]:
    with contextlib.suppress(psutil.Error, OSError):
        # A process title is padded with empty words.
        text = _printable("\0".join(psutil.Process(pid).cmdline())).rstrip("\0")
        return text.split("\0") if text else []
    return []


def environment(pid: int) -> dict[str, str]:
    with contextlib.suppress(psutil.Error, OSError):
        return {_printable(name): _printable(value) for name, value in psutil.Process(pid).environ().items()}
    return {}


def may_inspect(pid: int) -> bool:
    try:
        psutil.Process(pid).cwd()
    except (psutil.Error, OSError) as error:
        return not isinstance(error, psutil.AccessDenied)
    return True


def thread_group(pid: int) -> int:
    """The process that a thread belongs to."""
    value = read_file(path(pid, "status")).partition("\nTgid:")[2].split()[:1]
    return int(value[0]) if value else pid


def resident_by_kind(pid: int) -> tuple[int, ...]:
    """Its anonymous, file and shared bytes. Unlike `smaps`, anyone may read them, and that takes no memory lock."""
    match = _RESIDENT.search(read_file(path(pid, "status")))
    return tuple(int(size) * KIB for size in match.groups()) if match else ()


def open_files(pid: int) -> set[str]:
    """The names of all that it has open. psutil leaves out devices and sockets."""
    return {_link(name) for name in glob.glob(path(pid, "fd/*"))}


def listeners(pid: int, port: int) -> set[str]:
    """The sockets that listen on a port in this process's network, named as in `open_files`."""
    rows = map(str.split, (read_file(path(pid, "net/tcp")) + read_file(path(pid, "net/tcp6"))).splitlines())
    return {f"socket:[{row[9]}]" for row in rows if row[3:4] == [_LISTENING] and row[1].endswith(f":{port:04X}")}


def shares_our_network(pid: int) -> bool:
    # Each network namespace has its own files under net/, and unlike ns/net, anyone may look at them.
    with contextlib.suppress(OSError):
        return os.stat(path(pid, "net/dev")).st_ino == os.stat(path("self", "net/dev")).st_ino
    return True


def shares_our_mount(pid: int, mount_point: str) -> bool:
    theirs = _mounted_at(pid, mount_point)
    return theirs is not None and theirs == _mounted_at("self", mount_point)


def sees_host_pids() -> bool:
    return _link(path("self", "ns/pid")) == _HOST_PID_NAMESPACE


def shares_host_ipc() -> bool:
    return _link(path("self", "ns/ipc")) == _HOST_IPC_NAMESPACE


def mount_options(pid: int | str, device: int) -> str:
    """The options of this device's file system, as in 'rw,size=65536k'. Empty if the process hasn't mounted it."""
    number = f"{os.major(device)}:{os.minor(device)}"
    rows = map(str.split, read_file(path(pid, "mountinfo")).splitlines())
    return next((row[-1] for row in rows if row[2:3] == [number]), "")


def ticks_since_boot() -> int:
    # Not /proc/uptime, which some container runtimes replace with the container's own.
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND)


def _mounted_at(pid: int | str, mount_point: str) -> list[str] | None:
    """The device and the folder on it."""
    rows = [row for row in map(str.split, read_file(path(pid, "mountinfo")).splitlines()) if row[4:5] == [mount_point]]
    return rows[-1][2:4] if rows else None


def _link(name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(name)
    return ""


def _printable(text: str) -> str:
    """psutil keeps bytes that aren't UTF-8 as surrogates, which can't be stored or printed."""
    return os.fsencode(text).decode(errors="replace")

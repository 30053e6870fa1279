"""A made /proc folder with simulated processes."""

import os
import shutil
import time

from oomwatch.records.units import MIB
from oomwatch.sources.process.procfs import PAGE_BYTES, TICKS_PER_SECOND

BOOT_TIME = 1_700_000_000
_OTHER_MEMORY = ("MemFree", "Buffers", "Cached", "Shmem", "Active", "Inactive")
SPAWNED = ["python3", "-c", "from multiprocessing.spawn import spawn_main; spawn_main(1)", "--multiprocessing-fork"]


def serve(*flags):
    return ["/opt/env/bin/python3.12", "/opt/env/bin/vllm", "serve", "example/model", *map(str, flags)]


class FakeProc:
    """Its reader is in the network called "ours". PID 1 is an init unless it is added again."""

    def __init__(self, folder, host_pids=True):
        self.root = folder / "proc"
        self._networks, self._fields = folder / "networks", {}
        (self.root / "self/ns").mkdir(parents=True)
        (self.root / "self/ns/pid").symlink_to("pid:[4026531836]" if host_pids else "pid:[4026532999]")
        (self.root / "self/net").symlink_to(self._network("ours"))
        self.write("self", "mountinfo", self._mounts(1))
        (self.root / "stat").write_text(f"cpu 1 2 3\nbtime {BOOT_TIME}\n")
        self.set_memory()
        self.add(1, ["/sbin/init"], parent=0, age=86400)

    def set_memory(self, **gib):
        sizes = {"MemTotal": 64, "MemAvailable": 8} | dict.fromkeys(_OTHER_MEMORY, 1) | gib
        (self.root / "meminfo").write_text("".join(f"{name}: {size * 2**20} kB\n" for name, size in sizes.items()))

    def add(self, pid, argv, parent=1, age=0.0, resident=100 * MIB, threads=20, env=None, network="ours", mounts=1):
        shutil.rmtree(self.root / str(pid), ignore_errors=True)
        start = round((time.clock_gettime(time.CLOCK_BOOTTIME) - age) * TICKS_PER_SECOND)
        self._fields[pid] = {"state": "S", "parent": parent, "start": start, "resident": resident, "threads": threads}
        self.write(pid, "environ", "".join(f"{name}={value}\0" for name, value in (env or {}).items()))
        self.write(pid, "status", f"Name:\tx\nTgid:\t{pid}\n")
        self.write(pid, "mountinfo", self._mounts(mounts))
        (self.root / f"{pid}/fd").mkdir()
        (self.root / f"{pid}/net").symlink_to(self._network(network))
        self.retitle(pid, argv)
        return pid

    def add_vllm(self, pid, *flags, workers=0, parent=1, **settings):
        """A server; its engine is `pid + 1`, and its workers follow."""
        self.add(pid, serve(*flags), parent, **settings)
        self.add(pid + 1, ["VLLM::EngineCore"], pid, **settings)
        for rank in range(workers):
            self.add(pid + 2 + rank, [f"VLLM::Worker_TP{rank}"], pid + 1, **settings)
        return pid

    def hold(self, pid, anonymous=0, file=0, shared=0):
        sizes = {"RssAnon": anonymous, "RssFile": file, "RssShmem": shared}
        lines = "".join(f"{name}:\t{size // 1024:8} kB\n" for name, size in sizes.items())
        self.write(pid, "status", f"Name:\tx\nTgid:\t{pid}\n{lines}")
        self._update(pid, resident=anonymous + file + shared)

    def retitle(self, pid, argv):
        self.write(pid, "cmdline", "".join(f"{word}\0" for word in argv))
        self._update(pid, name=os.path.basename(argv[0])[:15])

    def end(self, *pids, zombie_status=None):
        """Their children go to PID 1. With a wait status, they stay as zombies."""
        for pid in pids:
            if zombie_status is None:
                shutil.rmtree(self.root / str(pid))
                del self._fields[pid]
            else:
                self.write(pid, "cmdline", "")
                self._update(pid, state="Z", status=int(zombie_status))
            for child in [child for child, fields in self._fields.items() if fields["parent"] == pid]:
                self._update(child, parent=1)

    def listen(self, pid, port):
        with open(self.root / f"{pid}/net/tcp", "a") as table:
            table.write(f" 0: 00000000:{port:04X} 00000000:0000 0A 0:0 0:0 0 0 0 {pid}{port} 1\n")
        self.open_file(pid, f"socket:[{pid}{port}]")

    def open_file(self, pid, target):
        folder = self.root / f"{pid}/fd"
        (folder / str(len(os.listdir(folder)))).symlink_to(target)

    def started(self, pid):
        """As its `process_start_time_seconds` would read."""
        return BOOT_TIME + self._fields[pid]["start"] / TICKS_PER_SECOND

    def write(self, pid, name, text):
        path = self.root / str(pid) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def _update(self, pid, **changes):
        known = self._fields[pid] = {**self._fields[pid], **changes}
        row = [0] * 50
        row[0], row[1], row[17], row[19] = known["state"], known["parent"], known["threads"], known["start"]
        row[21], row[49] = known["resident"] // PAGE_BYTES, known.get("status", 0)
        self.write(pid, "stat", f"{pid} ({known['name']}) {' '.join(map(str, row))}\n")

    def _network(self, name):
        folder = self._networks / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "dev").touch()
        return folder

    @staticmethod
    def _mounts(number):
        return f"1 0 0:{number}0 / /dev rw - tmpfs tmpfs rw\n2 1 0:{number}1 / /dev/shm rw - tmpfs shm rw\n"

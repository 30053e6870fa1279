"""Host memory by process, on a made /proc and on real processes."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from oomwatch.records.machine import HostProcess
from oomwatch.records.units import GIB, MIB
from oomwatch.sources.process.resident import MOST_PROCESSES
from tests.sources.process.test_host import cgroup_v2
from tests.support.daemon import eventually

# It holds 32 MiB of its own, and forks two children. All three touch one shared segment of 64 MiB.
HOLDER = """
import mmap, os, sys
segment = mmap.mmap(-1, 64 << 20)
if os.fork() and os.fork():
    own = b"x" * (32 << 20)
segment.write(bytes(64 << 20))
print(flush=True)
sys.stdin.read()
"""


def test_each_process_is_split_by_kind_and_file_pages_count_in_no_total(proc, watch):
    proc.add_vllm(100)
    proc.hold(100, anonymous=GIB, file=300 * MIB)
    proc.hold(101, anonymous=2 * GIB, file=30 * GIB, shared=8 * MIB)
    watcher = watch(pid=100)
    host = watcher.poll().host
    engine = HostProcess(101, "VLLM::EngineCore", 2 * GIB, 30 * GIB, 8 * MIB)
    assert host.processes == [engine, HostProcess(100, "vllm serve", GIB, 300 * MIB, 0)]
    assert host.tree_bytes == 3 * GIB + 8 * MIB
    proc.hold(100, anonymous=3 * GIB)
    assert [each.anonymous_bytes for each in watcher.poll().host.processes] == [3 * GIB, 2 * GIB]


@pytest.mark.parametrize(
    ("each", "shm", "machine", "expected"),
    [
        pytest.param(4, 4, 40, 4, id="one segment in all"),
        pytest.param(4, 32, 40, 32, id="a segment for each"),
        pytest.param(4, 0, 40, 32, id="pinned memory outside /dev/shm"),
        pytest.param(5, 4, 40, 12, id="one segment and pinned memory"),
        pytest.param(4, None, 4, 4, id="one segment, /dev/shm unseen"),
        pytest.param(4, None, 40, 32, id="a segment for each, /dev/shm unseen"),
    ],
)
def test_a_segment_counts_once(proc, watch, monkeypatch, each, shm, machine, expected):
    proc.add_vllm(100, workers=8, resident=0)
    proc.set_memory(Shmem=machine)
    for pid in range(102, 110):
        proc.hold(pid, anonymous=GIB, shared=each * GIB)
    if shm is not None:
        monkeypatch.setattr(psutil, "disk_usage", lambda _: SimpleNamespace(used=shm * GIB, total=64 * GIB))
    host = watch(pid=100).poll().host
    assert (host.shared_bytes, host.tree_bytes) == (expected * GIB, (8 + expected) * GIB)


def test_forked_processes_hold_no_more_than_their_cgroup(proc, watch, tmp_path):
    proc.add_vllm(100)
    proc.write(100, "cgroup", "0::/vllm\n")
    cgroup_v2(tmp_path / "cgroup/vllm")
    for pid in (100, 101):
        proc.hold(pid, anonymous=2 * GIB)
    assert watch(pid=100).poll().host.tree_bytes == 3 * GIB


def test_the_list_is_bounded_and_the_total_is_not(proc, watch):
    proc.add_vllm(100, resident=0)
    for pid in range(200, 240):
        proc.hold(proc.add(pid, ["cicc"], parent=101), anonymous=GIB)
    host = watch(pid=100).poll().host
    assert len(host.processes) == MOST_PROCESSES and host.tree_bytes == 40 * GIB


def test_a_kernel_that_gives_only_the_sum(proc, watch):
    proc.add_vllm(100)
    host = watch(pid=100).poll().host
    assert (host.tree_bytes, host.processes) == (200 * MIB, []) and "by kind" in host.unknown["shared_bytes"]


def test_real_processes(watch):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        for _ in range(3):
            holder.stdout.readline()
        watcher = watch(pid=holder.pid, root="/proc")
        eventually(lambda: len(watcher.poll().host.processes) == 3, "the children")
        processes = watcher.poll().host.processes
    assert processes[0].pid == holder.pid
    assert [each.shared_bytes for each in processes] == [pytest.approx(64 * MIB, abs=2 * MIB)] * 3
    assert [each.anonymous_bytes > 32 * MIB for each in processes] == [True, False, False]

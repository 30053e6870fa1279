"""Every cgroup here is a made folder."""

import shutil
import signal

import pytest

from oomwatch.records.units import GIB
from oomwatch.sources.process import cgroup, procfs


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def cgroup_v2(folder, pids="100", used=10 * GIB, limit=16 * GIB, kills=0):
    files = {"cgroup.procs": pids, "memory.current": used, "memory.max": limit}
    files["memory.stat"] = f"anon 1\nactive_file {2 * GIB}\ninactive_file {4 * GIB}\nslab_reclaimable {GIB}"
    files["memory.events"] = f"oom 9\noom_kill {kills}\noom_group_kill 5"
    write_files(folder, files)


def figures(survey):
    return survey.host.cgroup_used_bytes, survey.host.cgroup_limit_bytes, survey.host.cgroup_oom_kills


@pytest.fixture
def watcher(proc, watch):
    proc.add_vllm(100, age=600)
    return watch(pid=100)


def test_v2_gives_the_working_set_and_the_tightest_limit_above(proc, watcher, tmp_path):
    proc.write(100, "cgroup", "0::/work.slice/vllm.service\n")
    cgroup_v2(tmp_path / "cgroup/work.slice/vllm.service", limit="max", kills=2)
    survey = watcher.poll()
    assert figures(survey) == (6 * GIB, None, 2) and survey.host.unknown["cgroup_limit_bytes"] == "no limit is set"
    cgroup_v2(tmp_path / "cgroup/work.slice", pids="", used=12 * GIB, limit=13 * GIB, kills=7)
    assert figures(watcher.poll()) == (8 * GIB, 13 * GIB, 2)
    assert watcher.poll().host.cgroup_unreclaimable_bytes == 5 * GIB


@pytest.mark.parametrize(("limit", "expected"), [(16 * GIB, 16 * GIB), (2**63 - 4096, None)])
def test_v1_in_a_container_whose_mount_starts_at_its_own_group(proc, watcher, tmp_path, limit, expected):
    proc.write(100, "cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n")
    files = {"cgroup.procs": "99\n100", "memory.usage_in_bytes": 10 * GIB}
    files["memory.stat"] = f"inactive_file 1\nhierarchical_memory_limit {limit}\ntotal_inactive_file {4 * GIB}"
    files["memory.stat"] += f"\nactive_file 1\ntotal_active_file {GIB}"
    files["memory.oom_control"] = "oom_kill_disable 0\nunder_oom 0\noom_kill 1"
    write_files(tmp_path / "cgroup/memory", files)
    assert figures(watcher.poll()) == (6 * GIB, expected, 1)
    assert watcher.poll().host.cgroup_unreclaimable_bytes == 5 * GIB


@pytest.mark.parametrize("path", ["/../vllm-container.scope", "/"])
def test_a_sidecars_own_cgroup_is_never_taken_for_vllms(proc, watch, watcher, tmp_path, path):
    proc.write(100, "cgroup", f"0::{path}\n")
    cgroup_v2(tmp_path / "cgroup", pids="7\n1000", limit=GIB)
    survey = watcher.poll()
    assert figures(survey) == (None, None, None) and "SYS_PTRACE" in survey.host.unknown["cgroup_used_bytes"]
    cgroup_v2(proc.root / f"100/root{cgroup.MOUNT}")
    assert figures(watch(pid=100).poll()) == (6 * GIB, 16 * GIB, 0)


@pytest.mark.parametrize(
    ("kills", "status", "expected"), [(4, signal.SIGKILL, True), (3, signal.SIGKILL, False), (4, 1 << 8, False)]
)
def test_an_oom_kill_needs_a_new_count_and_a_fitting_status(proc, watcher, tmp_path, kills, status, expected):
    proc.write(100, "cgroup", "0::/vllm\n")
    cgroup_v2(tmp_path / "cgroup/vllm", kills=3)
    watcher.poll()
    cgroup_v2(tmp_path / "cgroup/vllm", kills=kills)
    watcher.poll()
    proc.end(101, zombie_status=status)
    watcher.poll()
    assert [each.oom_killed for each in watcher.exits] == [expected]


def test_a_cgroup_reached_through_the_process_is_read_after_it_is_gone(proc, watcher, tmp_path):
    proc.write(100, "cgroup", "0::/../vllm\n")
    cgroup_v2(tmp_path / f"container{cgroup.MOUNT}")
    (proc.root / "100/root").symlink_to(tmp_path / "container")
    watcher.poll()
    cgroup_v2(tmp_path / f"container{cgroup.MOUNT}", kills=1)
    proc.end(101, 100)
    assert figures(watcher.poll())[2] == 1 and all(each.oom_killed for each in watcher.exits)
    shutil.rmtree(tmp_path / "container")
    assert figures(watcher.poll()) == (None, None, None)


def test_shared_memory_is_vllms_own(proc, watcher, tmp_path):
    (proc.root / "100/root/dev/shm").mkdir(parents=True)
    host = watcher.poll().host
    assert host.shm_total_bytes == shutil.disk_usage(tmp_path).total
    assert (host.available_bytes, host.total_bytes) == (8 * GIB, 64 * GIB)


@pytest.mark.parametrize("shared", [True, False])
def test_another_users_process(proc, watch, monkeypatch, shared):
    monkeypatch.setattr(procfs, "may_inspect", lambda *_: False)
    proc.add_vllm(100, mounts=1 if shared else 2)
    watcher = watch()
    host = watcher.poll().host
    assert host.tree_bytes and host.shm_total_bytes == (shutil.disk_usage("/dev/shm").total if shared else None)
    assert ("shm_total_bytes" in host.unknown) != shared
    proc.end(101, zombie_status=0)
    watcher.poll()
    assert [each.status for each in watcher.exits] == [None]

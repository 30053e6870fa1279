"""Real files in a made /dev/shm, beside made processes."""

import mmap
import os
import time

import pytest

from oomwatch.records.machine import StaleFile
from oomwatch.records.units import GIB, MIB
from oomwatch.sources.process import host, stale_files

REGION = "vllm_offload_2510ed76-7d9e-4474-a959-ed83bc66582c.mmap"


@pytest.fixture
def shm(proc, monkeypatch):
    """Of the server 100, which started a minute ago."""
    monkeypatch.setattr(host, "STALE_SEARCH_SECONDS", 0)
    proc.add_vllm(100, age=60)
    folder = proc.root / "100/root/dev/shm"
    folder.mkdir(parents=True)
    return folder


def leave(folder, name, mib=2, age=600):
    with open(folder / name, "wb") as file:
        file.write(os.urandom(mib * MIB))
        file.truncate(GIB)
    os.utime(folder / name, (time.time() - age,) * 2)
    return StaleFile(f"/dev/shm/{name}", (folder / name).stat().st_blocks * 512)


def test_only_vllms_own_files_count_and_by_what_they_hold(shm, watch):
    names = [REGION, f"{REGION}.17", "vllm_ec_1_dp0.mmap", "vllm_mm_x-Y_z", "VLLM_OBJECT_STORAGE_SHM_BUFFER_0f"]
    left = [leave(shm, name, mib=6 - number) for number, name in enumerate(names)]
    for name in ("psm_08320372", "nccl-AbCdEf", "vllm_offload_$(reboot).mmap", f"{REGION}.bak"):
        leave(shm, name)
    leave(shm, "vllm_offload_never_filled.mmap", mib=0)
    leave(shm, "vllm_offload_just_made.mmap", age=0)
    (shm / "vllm_offload_link.mmap").symlink_to(shm / REGION)
    os.mkfifo(shm / "vllm_offload_pipe.mmap")
    before, found = sorted(shm.iterdir()), watch(pid=100).poll().host
    assert found.stale_files == left and found.stale_bytes == pytest.approx(20 * MIB, rel=0.05)
    assert sorted(shm.iterdir()) == before


def test_a_file_that_an_unseen_process_maps_is_not_stale(shm, watch):
    left, watcher = leave(shm, REGION), watch(pid=100)
    with open(shm / REGION, "r+b") as file:
        mapping = mmap.mmap(file.fileno(), MIB)
    with mapping:
        os.utime(shm / REGION, (time.time() - 600,) * 2)
        assert (watcher.poll().host.stale_files, watcher.poll().host.stale_bytes) == ([], 0)
    assert watcher.poll().host.stale_files == [left]


def test_the_list_is_bounded_and_the_total_is_not(shm, watch, monkeypatch):
    monkeypatch.setattr(stale_files, "MOST_FILES", 2)
    left = [leave(shm, f"{REGION}.{number}") for number in range(3)]
    found = watch(pid=100).poll().host
    assert len(found.stale_files) == 2 and found.stale_bytes == sum(file.size_bytes for file in left)


@pytest.mark.parametrize(
    ("setting", "stale"),
    [
        ({}, True),
        ({"age": 30}, False),
        ({"older": "server"}, False),
        ({"older": "trainer"}, False),
        ({"older": "server", "its_shm": False}, True),
        ({"ipc": "4026531839"}, False),
        ({"options": "rw"}, False),
        ({"pod": False}, False),
        ({"pod": False, "pids": "4026531836"}, True),
    ],
    ids=str,
)
def test_another_users_file_is_stale_only_if_it_is_older_than_all_that_may_use_it(
    proc, shm, watch, monkeypatch, setting, stale
):
    monkeypatch.setattr(stale_files, "_is_in_use", lambda _: None)
    if setting.get("pod", True):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "made-up")
    (proc.root / "self/ns/pid").unlink()
    for name, key in (("pid", "pids"), ("ipc", "ipc")):
        (proc.root / f"self/ns/{name}").symlink_to(f"{name}:[{setting.get(key, 1)}]")
    if setting.get("older") == "server":
        proc.add_vllm(200, "--port", 8001, age=900)
    elif setting.get("older"):
        proc.hold(proc.add(200, ["trainer"], age=900), shared=GIB)
    device, options = shm.stat().st_dev, setting.get("options", "rw,size=8388608k")
    for pid in ["self", 100, *[200] * ("older" in setting and setting.get("its_shm", True))]:
        proc.write(pid, "mountinfo", f"2 1 {os.major(device)}:{os.minor(device)} / /dev/shm rw - tmpfs shm {options}\n")
    left = leave(shm, REGION, age=setting.get("age", 600))
    found = watch(pid=100).poll().host
    assert (found.stale_files, found.stale_bytes) == (([left], left.size_bytes) if stale else ([], None))
    assert stale or "may or may not use 1 file" in found.unknown["stale_bytes"]


@pytest.mark.parametrize("ours", [True, False])
def test_after_the_exit_only_a_shared_mount_is_searched(proc, watch, tmp_path, monkeypatch, ours):
    monkeypatch.setattr(host, "STALE_SEARCH_SECONDS", 0)
    monkeypatch.setattr(host, "SHM", str(tmp_path))
    proc.add_vllm(100)
    for pid, device in (("self", 1), (100, 1 if ours else 2)):
        proc.write(pid, "mountinfo", f"2 1 0:{device} / {tmp_path} rw - tmpfs shm rw\n")
    watcher = watch(pid=100)
    watcher.poll()
    left = leave(tmp_path, REGION)
    proc.end(101, 100)
    assert watcher.poll().host.stale_files == [left] * ours

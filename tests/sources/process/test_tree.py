import os
import signal
import subprocess
import sys

import psutil

from oomwatch.records.units import MIB
from tests.support.daemon import eventually
from tests.support.proc import BOOT_TIME, SPAWNED, serve


def test_roles_and_memory(proc, watch):
    proc.add_vllm(100, workers=2, age=60)
    proc.add(110, ["python3", "-c", "from multiprocessing.resource_tracker import main;main(9)"], parent=100, age=50)
    proc.add(111, SPAWNED, parent=100, age=50)
    proc.add(112, ["VLLM::Worker_TP0"], parent=102, age=50)
    proc.add(113, ["python3", "-m", "oomwatch", "watch"], parent=100)
    watcher = watch(pid=100)
    survey = watcher.poll()
    assert survey.host.tree_bytes == 7 * 100 * MIB and 59 < survey.age_seconds < 200
    helpers = {110: "helper", 111: "helper", 112: "helper"}
    assert watcher.roles() == {100: "server", 101: "engine", 102: "worker", 103: "worker", **helpers}
    proc.end(110, 111, 112)
    watcher.poll()
    assert watcher.exits == []


def test_a_process_that_is_stopped_and_its_cpu_time(watch):
    program = "import os, signal, time\nwhile time.process_time() < 0.1: pass\nos.kill(os.getpid(), signal.SIGSTOP)"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            os.waitpid(process.pid, os.WUNTRACED)
            (state,) = watch(pid=process.pid, root="/proc").poll().states
        finally:
            process.kill()
    assert (state.pid, state.blocked) == (process.pid, "stopped") and 0.05 < state.cpu_seconds < 5


def test_releases_without_titles(proc, watch):
    proc.add(100, serve(), age=60)
    proc.add(101, SPAWNED, parent=100, age=50)
    proc.add(102, SPAWNED, parent=101, age=40)
    proc.add(103, serve(), parent=100, age=40, threads=1)
    proc.add(104, ["python3", "-m", "vllm.model_executor.models.registry"], parent=100, age=40)
    assert watch().roles() == {100: "server", 101: "engine", 102: "worker", 103: "helper", 104: "helper"}


def test_a_child_gets_its_role_with_its_title(proc, watch):
    proc.add_vllm(100, age=60)
    proc.add(102, ["VLLM::EngineCore"], parent=101, age=50)
    watcher = watch(pid=100)
    assert watcher.roles()[102] == "helper"
    proc.retitle(102, ["VLLM::Worker_TP0"])
    assert watcher.roles()[102] == "worker"


def test_a_zombie_has_exited_and_tells_how(proc, watch):
    proc.add_vllm(100, workers=1)
    watcher = watch(pid=100)
    watcher.poll()
    proc.end(102, zombie_status=signal.SIGKILL)
    assert watcher.roles() == watcher.roles() == {100: "server", 101: "engine"}
    proc.end(101, 100, zombie_status=signal.SIGTERM)
    assert watcher.poll().pid is None
    told = [(each.member.role, each.status, each.requested) for each in watcher.exits]
    assert told == [("worker", -9, False), ("engine", -15, False), ("server", -15, True)]


def test_a_reused_pid_is_not_the_server(proc, watch):
    proc.add(100, serve(), age=60)
    watcher = watch(pid=100)
    watcher.poll()
    proc.add(100, ["bash"])
    assert watcher.poll().pid is None and watcher.poll().pid is None
    assert [(each.member.pid, each.status) for each in watcher.exits] == [(100, None)]


def test_a_settled_tree_does_not_list_all_processes_at_every_poll(proc, watch, monkeypatch):
    proc.add_vllm(100)
    watcher = watch(pid=100)
    for _ in range(25):
        watcher.poll()
    listings, pids = [], psutil.pids
    monkeypatch.setattr(psutil, "pids", lambda: listings.append(1) or pids())
    for _ in range(10):
        watcher.poll()
    assert len(listings) == 2


def test_odd_names_are_read(proc, watch):
    proc.add(100, ["a) R 7 (b\n"])
    assert watch(pid=100).poll().pid == 100


def test_bytes_that_are_not_utf_8_and_a_titles_padding_are_not_passed_on(proc, watch):
    proc.add_vllm(100)
    (proc.root / "100/cmdline").write_bytes(b"vllm\0serve\0caf\xe9\0\0--port=1\0")
    (proc.root / "100/environ").write_bytes(b"CUDA_VISIBLE_DEVICES=\xff\0")
    proc.write(101, "cmdline", "VLLM::EngineCore" + "\0" * 50)
    watcher = watch(pid=100)
    survey = watcher.poll()
    assert survey.argv == ["vllm", "serve", "caf\ufffd", "", "--port=1"] and survey.env == {
        "CUDA_VISIBLE_DEVICES": "\ufffd"
    }
    assert watcher.roles() == {100: "server", 101: "engine"}


def test_setting_the_clock_is_no_exit(proc, watch):
    proc.add_vllm(100)
    watcher = watch(pid=100)
    watcher.poll()
    (proc.root / "stat").write_text(f"btime {BOOT_TIME + 3600}\n")
    assert watcher.poll().pid == 100 and watcher.exits == []


def has_pidfds():
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (OSError, AttributeError):
        return False
    return True


def test_real_processes(watch, tmp_path):
    script = tmp_path / "vllm"
    script.write_text(
        "import subprocess, sys\n"
        "engine = subprocess.Popen(['VLLM::EngineCore'], executable='/bin/sh')\n"
        "sys.exit(3 if engine.wait() else 0)\n"
    )
    with subprocess.Popen([sys.executable, script, "serve", "m", "--port", "1"], stdin=subprocess.PIPE) as server:
        watcher = watch(pid=server.pid, url="127.0.0.1:1", root="/proc")
        engine = eventually(lambda: [pid for pid, role in watcher.roles().items() if role == "engine"])[0]
        assert watcher.poll().host.tree_bytes > MIB
        os.kill(engine, signal.SIGKILL)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        watcher.source.wait(3600 if has_pidfds() else 0)
        assert watcher.poll().pid is None
    first, second = watcher.exits
    assert (first.member.name, first.status in (-9, None)) == ("VLLM::EngineCore", True)
    assert (second.member.role, second.status) == ("server", 3)

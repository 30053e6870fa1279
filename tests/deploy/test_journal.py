"""The real journalctl, on a journal that the test writes, feeds a real daemon. vLLM and systemd's lines are simulated."""

import re
import shlex
import shutil
import struct
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from oomwatch.records.units import GIB
from oomwatch.supervisor.signal_targets import is_running
from tests.support import vllm_log
from tests.support.daemon import Daemon, clean_env, eventually
from tests.support.deploy_tools import ROOT, TOOLS

pytestmark = pytest.mark.deploy

PACKAGES = TOOLS / "debian-journal"
BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")
OOM_KILL = (
    "A process of this unit has been killed by the OOM killer.",
    "Main process exited, code=killed, status=9/KILL",
    "Failed with result 'oom-kill'.",
)


def start(pid, clock):
    coloured = (
        vllm_log.start_up(pid, clock).replace("(Engine", "\x1b[1;36m(Engine").replace(") INFO", ")\x1b[0;0m INFO")
    )
    return (
        coloured + "\rLoading safetensors: 0%|  | 0/1\rLoading safetensors: 100%|##| 1/1\n" + vllm_log.ready(pid, clock)
    )


class Journal:
    def __init__(self, folder):
        self.folder = folder / "journal"
        self.folder.mkdir()
        self.journalctl = [shutil.which("journalctl"), f"--directory={self.folder}"]

    def write(self, unit, text, age=0):
        self._add(text.split("\n")[:-1], age, _SYSTEMD_UNIT=f"{unit}.service", SYSLOG_IDENTIFIER="vllm", _PID=7)

    def tell(self, unit, messages):
        lines = [f"{unit}.service: {message}" for message in messages]
        self._add(lines, 0, UNIT=f"{unit}.service", SYSLOG_IDENTIFIER="systemd", _PID=1)

    def _add(self, lines, age, **fields):
        """In the journal's export format."""
        entries = b""
        for line in lines:
            times = {"__REALTIME_TIMESTAMP": time.time() - age, "__MONOTONIC_TIMESTAMP": time.monotonic()}
            named = (
                {name: int(at * 1e6) for name, at in times.items()} | {"_BOOT_ID": BOOT, "_HOSTNAME": "box"} | fields
            )
            entries += "".join(f"{name}={value}\n" for name, value in named.items()).encode()
            entries += b"MESSAGE\n" + struct.pack("<Q", len(line.encode())) + line.encode() + b"\n\n"
        [writer], [library] = PACKAGES.glob("**/lib/systemd/systemd-journal-remote"), PACKAGES.glob("usr/lib/*-linux-*")
        command = [writer, f"--output={self.folder}/test.journal", "-"]
        subprocess.run(command, input=entries, env={"LD_LIBRARY_PATH": library}, check=True, capture_output=True)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.mark.parametrize("layout", ["short", "cat", "short-iso", "json"])
def test_journalctl_feeds_watch(rig, journal, layout):
    journal.write("chat", start(1, "09:00:00") + vllm_log.prefill_oom(1, "09:05:00"), age=7200)
    journal.write("chat", start(2, "10:00:00"), age=3600)
    command = [*journal.journalctl, "-f", "-n", "all", "-o", layout, "-u", "chat"]
    follower = rig.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    rig.callback(follower.kill)
    daemon = rig.watch("--log", "-", log=False, stdin=follower.stdout)
    [old] = daemon.wait_incidents()
    assert old["cause"] == "prefill_activations"
    assert old["time"] < time.time() - 7200 if layout in ("short-iso", "json") else old["time"] is None

    began = time.time()
    journal.tell("chat", OOM_KILL)
    new = daemon.wait_incidents(2)[-1]
    assert (new["cause"], new["ledger"]["weights_bytes"]) == ("host_memory", 14.25 * GIB)
    assert new["time"] > began - 1


def test_the_templates_command_gives_each_unit_its_own_log_folder_and_port(rig, journal):
    template = (ROOT / "deploy/systemd/oomwatch@.service").read_text().replace("%S", str(rig.folder))
    wrapper = rig.folder / "journalctl"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(journal.journalctl)} "$@"\n')
    wrapper.chmod(0o755)

    def instance(name):
        def setting(key):
            return shlex.split(re.search(rf"(?m)^{key}=(.*)", template.replace("%i", name))[1])

        env = clean_env() | dict(each.split("=", 1) for each in setting("Environment"))
        env |= {"PATH": f"{rig.folder}:{env['PATH']}", "OOMWATCH_VLLM_URL": rig.endpoint.url}
        return rig.enter_context(Daemon(rig.folder, setting("ExecStart")[1:], env))

    journal.write("chat", start(1, "10:00:00"), age=60)
    chat, embed = instance("chat"), instance("embed")
    assert chat.wait_ready().url != embed.wait_ready().url
    eventually(lambda: "no line of embed.service" in str(embed.source("log")["reason"]), "the empty journal")
    journal.write("embed", start(2, "10:00:00"))
    eventually(lambda: embed.status()["ledger"]["weights_bytes"], "the start")
    journal.tell("chat", OOM_KILL)
    [incident] = chat.wait_incidents()
    assert (incident["cause"], incident["origin"]["workload"], embed.incidents()) == ("host_memory", "chat", [])

    followers = psutil.Process(chat.process.pid).children()
    assert (chat.stop(), embed.stop()) == (0, 0)
    eventually(lambda: not any(map(is_running, (each.pid for each in followers))), "journalctl to end")
    journal.write("chat", start(3, "11:00:00") + vllm_log.prefill_oom(3, "11:05:00"))
    assert instance("embed").wait_ready().url == embed.url
    again = instance("chat").wait_ready()
    assert [each["cause"] for each in again.wait_incidents(2)] == ["host_memory", "prefill_activations"]
    assert again.url == chat.url

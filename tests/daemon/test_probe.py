"""The probe in a stand-in worker's own process, with a real daemon."""

import json
import os
import subprocess
import sys
import time
import venv

import psutil
import pytest

from oomwatch.sources.probe.setup import PLUGIN_FOLDER, with_probe
from tests.support import stand_in_worker
from tests.support.daemon import OOMWATCH, Daemon, clean_env, eventually
from tests.support.metrics_endpoint import MetricsEndpoint


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its Python has no oomwatch."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return [folder / "bin/python", stand_in_worker.__file__]


@pytest.fixture
def run(tmp_path):
    with MetricsEndpoint() as endpoint:
        standard = ["run", "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data", "--vllm-url", endpoint.url]
        yield lambda *words, **env: Daemon(tmp_path, [*standard, *words], {**clean_env(), **env}, stdin=subprocess.PIPE)


def is_seen(daemon, process, id):
    began = time.time()
    daemon.wait_source("probe", "up")
    process.stdin.write(json.dumps([id, 4000]).encode() + b"\n")
    process.stdin.flush()
    steps = eventually(
        lambda: [step for step in daemon.timeline(began - 2)["steps"] if step["requests"][0]["id"] == id]
    )
    return steps[0]["working_bytes"] == 4000 * stand_in_worker.FORWARD


def test_run_needs_no_set_up_and_its_restarted_watcher_hears_the_probe_too(run, job):
    with run("--probe", "--", *job) as daemon:
        assert is_seen(daemon.wait_ready(), daemon.process, "first")
        next(each for each in psutil.Process(daemon.process.pid).children() if job[1] not in each.cmdline()).kill()
        assert is_seen(daemon.wait_ready(starts=2), daemon.process, "second")


def test_without_the_option_the_source_is_off_and_says_how_to_get_it(run, job):
    with run("--", *job) as daemon:
        assert "--probe" in daemon.wait_ready().wait_source("probe", "off")["remedy"]


def test_the_variable_switches_it_on_and_a_list_of_plugins_is_named(run):
    with run("--", "cat", OOMWATCH_PROBE="1", VLLM_PLUGINS="other") as daemon:
        assert "VLLM_PLUGINS" in daemon.wait_ready().wait_source("probe", "down")["reason"]


@pytest.mark.parametrize(("before", "after"), [({}, ""), ({"PYTHONPATH": ""}, ""), ({"PYTHONPATH": "a:b"}, ":a:b")])
def test_the_path_gains_the_plugin_and_nothing_else(before, after):
    assert with_probe(before, "@name")["PYTHONPATH"] == f"{PLUGIN_FOLDER}{after}"
    assert all(name.startswith(("oomwatch_probe", "__")) for name in os.listdir(PLUGIN_FOLDER))


def test_a_copied_probe_reaches_a_daemon_that_starts_later_and_is_killed(rig, job, tmp_path):
    folder, socket = tmp_path / "shared/plugin", tmp_path / "shared/probe.sock"
    for _ in range(2):
        subprocess.run([*OOMWATCH, "install-probe", folder], check=True, umask=0o077)
    assert {path.stat().st_mode & 0o777 for path in [folder, *folder.rglob("*")]} == {0o644, 0o755}
    variable = {"OOMWATCH_PROBE_SOCKET": str(socket)}
    with subprocess.Popen(job, env={"PYTHONPATH": str(folder), **variable}, stdin=subprocess.PIPE) as worker:
        daemon = rig.watch("--pid", worker.pid, env=variable)
        assert is_seen(daemon, worker, "first")
        daemon.kill()
        assert is_seen(rig.watch("--pid", worker.pid, "--probe-socket", socket), worker, "second")
    assert worker.returncode == 0


def test_a_folder_that_cant_be_made_is_one_line():
    done = subprocess.run([*OOMWATCH, "install-probe", f"{sys.executable}/x"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, f"oomwatch: cannot copy the probe to {sys.executable}/x: Not a directory\n")  # fmt: skip

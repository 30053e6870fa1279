"""The image, built by buildah and run as the sidecar of a simulated pod.

No registry is used. The base is made from Debian's packages, and takes the name that the Dockerfile asks for.
"""

import functools
import os
import re
import shutil
import subprocess

import psutil
import pytest
import yaml

from oomwatch.records.units import GIB
from tests.support.daemon import PATIENCE_SECONDS, Daemon, eventually
from tests.support.deploy_tools import ROOT
from tests.support.deployed_log import LOADING, PROMPT_LOGPROBS_OOM, SERVING
from tests.support.kubernetes import CONTAINER, POD, FakeCluster

pytestmark = [pytest.mark.image, pytest.mark.timeout(900)]

[BASE] = set(re.findall(r"(?m)^FROM (\S+)", (ROOT / "deploy/Dockerfile").read_text()))
# The release of Debian whose Python is the base's.
SUITE = {"python:3.13-slim": "trixie"}[BASE]
PACKAGES = "base-files,base-passwd,coreutils,dash,python-is-python3,python3-pip,python3-venv"
AUTHORITIES = "etc/ssl/certs/ca-certificates.crt"
# It needs no container runtime. The container shares this machine's network and processes, as a pod's containers do.
ISOLATION = "--isolation=chroot"

output = functools.partial(subprocess.check_output, text=True, cwd=ROOT)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Its command, on a store of its own that holds the image."""
    folder = tmp_path_factory.mktemp("image")
    command = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]
    try:
        output([*command, "from", "--name=base", "scratch"])
        root = output([*command, "mount", "base"]).strip()
        output(["mmdebstrap", "--quiet", "--variant=extract", f"--include={PACKAGES}", SUITE, root])
        shutil.copy(f"/{AUTHORITIES}", f"{root}/{AUTHORITIES}")
        if index := os.environ.get("PIP_INDEX_URL"):
            output([*command, "config", f"--env=PIP_INDEX_URL={index}", "base"])
        output([*command, "commit", "--quiet", "--rm", "base", BASE])
        output([*command, "build", ISOLATION, "--quiet", "--pull-never", "-f", "deploy/Dockerfile", "-t", "oomwatch"])
        output([*command, "from", "--pull-never", "--name=sidecar", "oomwatch"])
        yield command
    finally:
        shutil.rmtree(folder)


def sidecar_command():
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar/sidecar.yaml").read_text())["spec"]["template"]["spec"]
    return next(each["command"] for each in pod["initContainers"] if each["name"] == "oomwatch")


def stop_container(sidecar):
    """As the kubelet does. A signal to buildah would kill the shell, and leave oomwatch running."""
    if sidecar.process.poll() is None:
        processes = psutil.Process(sidecar.process.pid).children(recursive=True)
        next(each for each in processes if each.cmdline()[1:] == sidecar_command()[1:]).terminate()
        sidecar.process.wait(PATIENCE_SECONDS)
        assert not any(each.is_running() for each in processes)


def test_it_has_the_bases_python_and_is_not_root(buildah):
    code = "import os, sys; print('python:%d.%d-slim' % sys.version_info[:2], os.getuid(), os.getgid())"
    assert output([*buildah, "run", ISOLATION, "sidecar", "python", "-c", code]).split() == [BASE, "65532", "65532"]


def test_as_a_sidecar_it_watches_a_server_through_a_failure_and_stops_when_told(buildah, rig):
    cluster = rig.enter_context(FakeCluster(rig.folder))
    cluster.start(ago=60)
    cluster.write(LOADING + SERVING)
    rig.gpus.use(20 * GIB)
    rig.endpoint.start()
    shutil.copy(rig.gpus.library, rig.folder)
    output(["chmod", "-R", "a+rX", rig.folder])
    env = {
        **cluster.env,
        "OOMWATCH_SERVICE_ACCOUNT_DIR": f"/rig/{cluster.account.name}",
        "OOMWATCH_POD": POD,
        "OOMWATCH_KUBERNETES_CONTAINER": CONTAINER,
        "OOMWATCH_LISTEN": "127.0.0.1:0",
        "OOMWATCH_VLLM_URL": rig.endpoint.url,
        "OOMWATCH_PID": rig.server.pid,
        "LD_LIBRARY_PATH": "/rig",
        "GPUSIM_NVML_STATE": f"/rig/{rig.gpus.state_file.name}",
    }
    run = [*buildah, "run", ISOLATION, f"--volume={rig.folder}:/rig:ro", *(f"--env={k}={v}" for k, v in env.items())]
    run += ["sidecar"]
    # The sidecar prints everything on standard output, and `Daemon` looks for the address on standard error.
    merged = ["sh", "-c", 'exec "$@" >&2', "sh", *run]
    sidecar = rig.enter_context(Daemon(rig.folder, sidecar_command(), command=merged))
    rig.callback(stop_container, sidecar)
    sidecar.wait_ready()
    for source in ("nvml", "vllm_metrics", "process", "log", "kubernetes"):
        sidecar.wait_source(source, "up")
    sidecar.wait_phase("idle")
    assert "idle" in output([*run, "oomwatch", "status", sidecar.url])

    cluster.write(PROMPT_LOGPROBS_OOM)
    rig.end_server(1)
    cluster.end(1)
    [incident] = sidecar.wait_incidents()
    assert incident["cause"] == "logprobs"
    counted = re.compile(r'(?m)^oomwatch_incidents_total\{.*cause="logprobs".*\} 1')
    eventually(lambda: counted.search(sidecar.text("/metrics")), "the incident to be counted")
    assert "<svg" in output([*run, "oomwatch", "report", "latest", "--format", "html"])

    stop_container(sidecar)
    assert sidecar.process.returncode == 0

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from oomwatch.cli.watch import command as watch
from tests.support.daemon import OOMWATCH
from tests.support.deploy_tools import ROOT, attempt, run
from tests.support.played_probe import check_probe_connects, shared_folder

pytestmark = pytest.mark.deploy

COMPOSE = ROOT / "deploy/compose"


def compose_services(*additions):
    files = [f"--file={COMPOSE / name}" for name in ("compose.yaml", *additions)]
    return json.loads(run("docker-compose", *files, "config", "--format=json"))["services"]


def mounts(service):
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def verify_unit(folder, name, text):
    """The programs have to exist, so those that a user installs are replaced."""
    (folder / name).write_text(re.sub(r"(?m)^ExecStart=/\S+", f"ExecStart={shutil.which('true')}", text))
    return attempt("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", folder / name)


def test_compose_is_valid_and_wired_up():
    services = compose_services()
    vllm, oomwatch = services["vllm"], services["oomwatch"]
    log = oomwatch["environment"]["OOMWATCH_LOG"]
    assert vllm["entrypoint"][2] == log
    assert oomwatch["uts"] == "host" and "hostname" not in oomwatch
    assert mounts(vllm)[os.path.dirname(log)] == mounts(oomwatch)[os.path.dirname(log)]
    assert (Path(oomwatch["build"]["context"]) / oomwatch["build"]["dockerfile"]).is_file()
    for service in services.values():
        assert "depends_on" not in service
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])
        assert all(Path(volume["source"]).is_file() for volume in service["volumes"] if volume["type"] == "bind")


def test_composes_probe_reaches_the_daemon(rig):
    services = compose_services("probe.yaml")
    vllm, oomwatch = services["vllm"], services["oomwatch"]
    assert vllm["environment"].keys() > compose_services()["vllm"]["environment"].keys()
    with shared_folder() as volumes:

        def socket_of(service):
            folder, name = os.path.split(service["environment"]["OOMWATCH_PROBE_SOCKET"])
            (volumes / mounts(service)[folder]).mkdir(exist_ok=True)
            return {"OOMWATCH_PROBE_SOCKET": str(volumes / mounts(service)[folder] / name)}

        plugin = shutil.copytree(mounts(vllm)[vllm["environment"]["PYTHONPATH"]], volumes / "plugin")
        check_probe_connects(rig, socket_of(oomwatch), {**socket_of(vllm), "PYTHONPATH": plugin})


def test_composes_prometheus_and_grafana_find_their_files(tmp_path):
    services = compose_services()
    for target, source in mounts(services["prometheus"]).items():
        if target.startswith("/etc/prometheus/"):
            shutil.copy(source, tmp_path / os.path.basename(target))
    assert "SUCCESS: 1 rule files found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")
    [provider] = yaml.safe_load((COMPOSE / "grafana/dashboards.yaml").read_text())["providers"]
    provided = [
        target for target in mounts(services["grafana"]) if os.path.dirname(target) == provider["options"]["path"]
    ]
    assert sorted(map(os.path.basename, provided)) == sorted(path.name for path in ROOT.glob("dashboards/*.json"))


@pytest.mark.parametrize("name", ["oomwatch.service", "oomwatch@.service", "vllm.service"])
def test_the_unit_is_valid_and_a_typo_would_show(tmp_path, name):
    text = (ROOT / "deploy/systemd" / name).read_text()
    result = verify_unit(tmp_path, name, text)
    assert (result.returncode, result.stderr) == (0, "")
    assert not re.search(r"(?m)^(Requires|BindsTo|PartOf|Requisite)=", text)
    assert verify_unit(tmp_path, name, text.replace("Restart=", "Restrat=")).returncode != 0


def test_the_probes_drop_in_is_valid_and_reaches_the_daemon_after_the_manuals_command(tmp_path, rig):
    drop_in = (ROOT / "deploy/systemd/probe.conf").read_text()
    for name in ("oomwatch.service", "vllm.service"):
        result = verify_unit(tmp_path, name, (ROOT / "deploy/systemd" / name).read_text() + drop_in)
        assert (result.returncode, result.stderr) == (0, "")
    [folder] = re.findall(r"oomwatch install-probe (/\S+)", (ROOT / "docs/deploy.md").read_text())
    with shared_folder() as root:
        subprocess.run([*OOMWATCH, "install-probe", f"{root}{folder}"], check=True)
        env = {name: f"{root}{path}" for name, path in re.findall(r"(\w+)=(/\S+)", drop_in)}
        Path(env["OOMWATCH_PROBE_SOCKET"]).parent.mkdir(parents=True)
        check_probe_connects(rig, env, env)


def test_every_variable_in_the_deployment_files_is_an_option_of_watch():
    texts = [path.read_text() for path in (ROOT / "deploy").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    used = set(re.findall(r"OOMWATCH_\w+", "".join(texts)))
    assert "OOMWATCH_KUBERNETES_CONTAINER" in used
    assert used <= {option.envvar for option in watch.params}


def test_the_image_copies_only_what_exists_and_is_let_into_the_build():
    lines = (ROOT / "deploy/Dockerfile").read_text().splitlines()
    copied = {name for line in lines if re.match(r"COPY (?!--from)", line) for name in shlex.split(line)[1:-1]}
    assert copied == set(re.findall(r"(?m)^!(.+)", (ROOT / "deploy/Dockerfile.dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
    assert "USER 65532:65532" in lines
    [imports] = re.findall(r'python -c "(.+)"', "\n".join(lines))
    subprocess.run([sys.executable, "-c", imports], check=True)

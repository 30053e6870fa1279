import subprocess
import sys

import pytest
import yaml

from tests.support.command_line import runner
from tests.support.daemon import clean_env
from tests.support.manifests import deployment, pod_specs

TEXT = yaml.safe_dump(deployment())


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return runner(monkeypatch, capsys)


def test_it_reads_a_pipe_takes_its_options_from_variables_and_keeps_the_two_streams_apart():
    env = clean_env() | {"OOMWATCH_IMAGE": "registry:5000/oomwatch:1", "OOMWATCH_PROBE": "1"}
    command = [sys.executable, "-m", "oomwatch", "inject"]
    result = subprocess.run(command, input=TEXT, env=env, capture_output=True, text=True, check=True)
    [spec] = pod_specs(yaml.safe_load_all(result.stdout))
    assert [each["image"] for each in spec["initContainers"]] == ["registry:5000/oomwatch:1"] * 2
    assert result.stderr.startswith("oomwatch: added the sidecar and the probe to Deployment llm")
    assert "--image" not in result.stderr


def test_it_warns_of_the_default_image(run, tmp_path):
    (tmp_path / "in.yaml").write_text(TEXT)
    assert "Name yours with --image" in run("inject", "in.yaml").err


def test_an_empty_chart_is_no_error(run, tmp_path):
    (tmp_path / "in.yaml").write_text("---\n# Source: a.yaml\n")
    result = run("inject", "in.yaml")
    assert (result.status, result.out) == (0, "---\n# Source: a.yaml\n")
    assert result.err == "oomwatch: warning: found no pod that runs vLLM\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bad.yaml"], f"bad.yaml, line {TEXT.count(chr(10)) + 3}, is not YAML"),
        (["missing.yaml"], "cannot read missing.yaml: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["/dev/zero"], "larger than 32 MiB"),
        (["bad.yaml", "--image", "https://registry/oomwatch"], "expected an image"),
    ],
)
def test_bad_input_gets_one_line_and_no_manifests(run, tmp_path, arguments, message):
    (tmp_path / "bad.yaml").write_text(f"{TEXT}---\nkind: Service\n  spec: 1\n")
    assert message in run("inject", *arguments).refusal()

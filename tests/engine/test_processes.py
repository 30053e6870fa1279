import shlex

import pytest

from oomwatch.engine.processes import as_typed, display_name, is_oomwatch, server_arguments, titled_role


@pytest.mark.parametrize(
    "program",
    [
        "vllm serve",
        "/env/bin/python3.12 /env/bin/vllm serve",
        "python3 -u -X faulthandler -W ignore /usr/local/bin/vllm serve",
        "python -m vllm.entrypoints.openai.api_server",
        "python -um vllm.entrypoints.api_server",
        "python -mvllm.entrypoints.cli.main serve",
        "python /src/vllm/vllm/entrypoints/openai/api_server.py",
    ],
)
def test_servers(program):
    assert server_arguments([*shlex.split(program), "--port", "1"]) == ["--port", "1"]


@pytest.mark.parametrize(
    "command",
    [
        "",
        "python",
        "python -m",
        "oomwatch run -- vllm serve m",
        "python /env/bin/oomwatch run -- vllm serve m",
        "python -m oomwatch plan -- python -m vllm.entrypoints.openai.api_server",
        "vim vllm/entrypoints/openai/api_server.py",
        "vllm/entrypoints/openai/api_server.py",
        "grep 'vllm serve'",
        "python /env/bin/vllm bench serve",
        "python /env/bin/vllm chat",
        "python /env/bin/vllm serve --help=all",
        "python -m vllm.entrypoints.openai.run_batch",
        "python -m pytest vllm/entrypoints/openai/api_server.py",
        "python -c vllm serve",
        "sh -c 'vllm serve m'",
        "timeout 60 vllm serve m",
        "docker run vllm/vllm-openai vllm serve m",
    ],
)
def test_look_alikes(command):
    assert server_arguments(shlex.split(command)) is None


@pytest.mark.parametrize(
    ("title", "role"),
    [
        ("VLLM::EngineCore", "engine"),
        ("VLLM::EngineCore_DP1   ", "engine"),
        ("VLLM::DPEngineCore_0", "engine"),
        ("VLLM::EngineCore_TP1", "worker"),
        ("team-a::Worker_DP0_PP1_TP2", "worker"),
        ("ray::RayWorkerWrapper.execute_method", "worker"),
        ("VLLM::APIServer_1", "helper"),
        ("VLLM::DPCoordinator", "helper"),
        ("ray::DPMoEEngineCoreActor.run", "engine"),
        ("ray::Worker", None),
        ("ray::IDLE", None),
        ("grep", None),
    ],
)
def test_titles(title, role):
    assert titled_role([title]) == role


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        (["python3", "/env/bin/vllm", "serve", "--api-key", "secret"], "vllm serve"),
        (["/usr/bin/python3", "-m", "ipykernel_launcher", "-f", "secret"], "python3 ipykernel_launcher"),
        (["python", "-c", "secret"], "python"),
        (["/opt/chrome --type=gpu --key=secret"], "chrome"),
        ([], "short"),
    ],
)
def test_names_hold_no_arguments(argv, name):
    assert display_name(argv, "short") == name


def test_oomwatch_knows_its_own():
    assert is_oomwatch(["python", "-m", "oomwatch.daemon.supervised"]) and is_oomwatch(["python", "/bin/oomwatch"])
    assert not is_oomwatch(["python", "/bin/vllm", "serve", "oomwatch"])


@pytest.mark.parametrize(
    ("given", "path", "typed"),
    [
        ("", "/usr/bin:/v/bin/", "vllm serve m"),
        ("", None, "vllm serve m"),
        ("", "/usr/bin", "/v/bin/vllm serve m"),
        ("./start.sh", "/v/bin", "vllm serve m"),
        ("uv run vllm serve m", "/v/bin", "uv run vllm serve m"),
        ("vllm serve other", "/v/bin", "vllm serve m"),
    ],
)
def test_a_command_starts_as_it_was_typed(given, path, typed):
    assert as_typed(["/v/bin/python3", "/v/bin/vllm", "serve", "m"], given.split(), path) == typed.split()

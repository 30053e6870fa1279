import shlex

import pytest

from oomwatch.engine.private_start import FRONT_DOOR, REAL_HARDWARE
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Change
from oomwatch.rehearsal.command import read_command


def read(text):
    return read_command(shlex.split(text))


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("/opt/venv/bin/vllm serve m --port 1 -tp 2", "/opt/venv/bin/vllm serve m -tp 2"),
        ("vllm serve --api_key a b --uds=/s --model m", "vllm serve --model m"),
        ("vllm serve m --load_format=safetensors --enable-ssl-refresh --hos ::", "vllm serve m"),
        ("vllm serve m --served-model-name a b --ssl-certfile c", "vllm serve m --served-model-name a b"),
        ("vllm serve m --chat-template '' stray", "vllm serve m --chat-template '' stray"),
        ("A=1 env B='x y' uv run vllm serve m --host h", "uv run vllm serve m"),
        ("python3 -u -m vllm.entrypoints.openai.api_server --port 1 --model m", "python3 -u -m vllm.entrypoints.openai.api_server --model m"),
        ("python -m vllm.entrypoints.cli.main serve m", "python -m vllm.entrypoints.cli.main serve m"),
    ],
)  # fmt: skip
def test_only_the_flags_of_the_address_and_the_checkpoint_are_left_out(tmp_path, typed, run):
    assert read(typed).without(FRONT_DOOR | REAL_HARDWARE, tmp_path / "copy.yaml") == shlex.split(run)


def test_leading_variables_go_into_the_environment_and_oomwatchs_own_do_not(monkeypatch):
    monkeypatch.setenv("GONE", "1")
    monkeypatch.setenv("OOMWATCH_WEBHOOK_URL", "x")
    command = read("A='x y' OOMWATCH_LOG=y env -u GONE CUDA_VISIBLE_DEVICES=1 vllm serve m")
    assert (command.environment["A"], command.launch.env["CUDA_VISIBLE_DEVICES"]) == ("x y", "1")
    assert not {"GONE", "OOMWATCH_WEBHOOK_URL", "OOMWATCH_LOG"} & command.environment.keys()


def test_a_change_keeps_the_spelling_and_the_secrets():
    changes = [Change("--max-num-seqs", 8, 4, "down"), Change("env:PYTORCH_ALLOC_CONF", None, "a:b", "set")]
    changed = read("vllm serve m --hf-token 'a b' --max_num_seqs=8").changed(changes)
    assert changed.words == ["PYTORCH_ALLOC_CONF=a:b", "vllm", "serve", "m", "--hf-token", "a b", "--max_num_seqs=4"]
    assert changed.shown == "PYTORCH_ALLOC_CONF=a:b vllm serve m --hf-token REDACTED --max_num_seqs=4"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("docker run vllm/vllm-openai m", "not through 'docker'"),
        ("docker run image vllm serve m", "not through 'docker'"),
        ("sudo vllm serve m", "not through 'sudo'"),
        ("nohup sudo vllm serve m", "not through 'sudo'"),
        ("nohup sh -c 'vllm serve m'", "not through 'sh'"),
        ("ssh host vllm serve m", "not through 'ssh'"),
        ("sh -c 'vllm serve m'", "not through 'sh'"),
        ("python serve.py", "found no command"),
        ("vllm bench serve", "found no command"),
        ("--max-model-len 8", "found no command"),
        ("vllm serve m --help", "found no command"),
        ("python -m vllm.entrypoints.openai.run_batch --model m", "found no command"),
        ("python -m vllm.entrypoints.grpc_server --model m", "no HTTP"),
        ("vllm serve m --api-server-count 0", "no HTTP"),
        ("A=1", "found no command"),
        ("vllm serve", "names no model"),
        ("vllm serve m --config none.yaml", "no config file"),
        ("vllm serve m --gpu-memory-utilization 7", "--gpu-memory-utilization"),
        ("vllm serve m --headless", "--headless"),
        ("vllm serve m --nnodes 2", "--nnodes"),
        ("vllm serve m -dp 4 -dpl 2", "--data-parallel-size-local"),
        ("vllm serve m -dp 4 --data-parallel-rank 0", "--data-parallel-rank"),
        ("vllm serve m --distributed-executor-backend ray", "ray"),
    ],
)
def test_what_is_not_one_server_of_its_own_is_refused(typed, words):
    with pytest.raises(UserError, match=words):
        read(typed)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--config=a.yaml", "ignores"), ("--config a.yaml --config a.yaml", "only from one"), ("--config a.txt", ".yml")],
)
def test_a_config_that_vllm_would_not_read_is_not_rehearsed_as_if_it_did(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    for name in ("a.yaml", "a.txt"):
        (tmp_path / name).write_text("max-num-seqs: 8\n")
    with pytest.raises(UserError, match=words):
        read(f"vllm serve m {flags}")

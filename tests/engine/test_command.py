import json
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwatch.engine.command import corrected_command, parse_command
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch

LOWER = Change("--gpu-memory-utilization", 0.95, 0.9, "down")
EAGER = Change("--enforce-eager", False, True, "set")
SEGMENTS = Change("env:PYTORCH_ALLOC_CONF", None, "expandable_segments:True", "set")
ASSIGNMENT = "PYTORCH_ALLOC_CONF=expandable_segments:True"


def parse(text):
    return parse_command(shlex.split(text))


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b -tp 2",
        "/opt/venv/bin/python3 /opt/venv/bin/vllm serve --tensor_parallel_size=2 a/b",
        "vllm serve a/b --tensor-parallel 2",
        "vllm serve a/b -tp 4 -tp 2",
        "python -u -m vllm.entrypoints.openai.api_server --model a/b -tp 2",
        "python -m vllm.entrypoints.cli.main serve a/b -tp 2",
        "A=1 nohup uv run --with vllm vllm serve a/b -tp 2",
        "oomwatch run --listen :1 -- vllm serve a/b -tp 2",
        "sudo docker run --rm -it --gpus all -v /m:/m --name vllm vllm/vllm-openai:latest --model a/b -tp 2",
        "docker run -p 8000:8000 --ipc=host vllm/vllm-openai a/b -tp 2",
        "podman run my/image vllm serve a/b -tp 2",
        "docker run --entrypoint vllm my/image serve a/b -tp 2",
        "docker run --entrypoint bash my/image -c 'vllm serve a/b -tp 2'",
        "bash -lc 'cd /app && exec vllm serve a/b \\\n  -tp 2 > out.log 2>&1 | tee x'",
        "--model a/b -tp 2",
        "a/b -tp 2",
        "serve a/b -tp 2",
    ],
)
def test_finds_the_command_in_its_wrappers(text):
    launch = parse(text)
    assert (launch.model, launch.flags, launch.flags_complete) == ("a/b", {"--tensor-parallel-size": "2"}, True)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "python app.py --model a/b --max-model-len 5",
        "./serve.sh --max-model-len 5",
        "/opt/app/server --model a/b --max-model-len 5",
        "/opt/app/server --port 80",
        "vllm bench serve --model a/b",
        "pip install vllm",
        "sh -c 'sleep 5'",
        "docker run redis --port 1",
        "docker run vllm/vllm-openai bash",
        "VLLM::EngineCore",
    ],
)
def test_other_commands_are_none(text):
    assert parse(text) is None


def test_values_of_every_kind():
    launch = parse(
        "vllm serve --enforce-eager m --no-enable-prefix-caching --max-model-len -1 --served-model-name a b -O3"
        " -cc.cudagraph_mode=NONE -cc.pass_config.fuse true --enable-chunked-prefill False"
    )
    assert launch.model == "m"
    assert json.loads(launch.flags.pop("--compilation-config")) == {
        "cudagraph_mode": "NONE",
        "pass_config": {"fuse": True},
    }
    assert launch.flags == {
        "--enforce-eager": "true",
        "--enable-prefix-caching": "false",
        "--max-model-len": "-1",
        "--served-model-name": "a b",
        "--optimization-level": "3",
        "--enable-chunked-prefill": "false",
    }


def test_reads_the_images_version_and_the_containers_variables():
    launch = parse("VLLM_USE_V1=1 docker run -e CUDA_VISIBLE_DEVICES=1 -e OTHER=1 vllm/vllm-openai:v0.9.2 --model m")
    assert (launch.version, launch.env) == ("0.9.2", {"CUDA_VISIBLE_DEVICES": "1"})


@pytest.mark.parametrize(
    "text", ["vllm serve m --config a.yaml", "sh -c 'vllm serve m $MORE'", "sh -c 'vllm serve \"$@\"'"]
)
def test_flags_may_hide_in_a_file_or_a_variable(text):
    assert parse(text).flags_complete is False


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        (
            "vllm serve m --gpu_memory_utilization=0.95 -tp 2",
            [LOWER],
            "vllm serve m --gpu_memory_utilization=0.9 -tp 2",
        ),
        ("vllm serve m -tp 1 --port 1", [Change("--tensor-parallel-size", 1, 2, "up")], "vllm serve m -tp 2 --port 1"),
        (
            "vllm serve m --gpu-memory-util 1 -q fp8 --gpu-memory-util 0.95",
            [LOWER],
            "vllm serve m -q fp8 --gpu-memory-util 0.9",
        ),
        ("vllm serve m", [LOWER, EAGER], "vllm serve m --gpu-memory-utilization 0.9 --enforce-eager"),
        ("vllm serve m --no-enforce-eager -tp 2", [EAGER], "vllm serve m --enforce-eager -tp 2"),
        ("vllm serve m --enforce-eager -tp 2", [Change("--enforce-eager", True, False, "unset")], "vllm serve m -tp 2"),
        ("vllm serve m --swap-space 8 -tp 2", [Change("--swap-space", 8, None, "unset")], "vllm serve m -tp 2"),
        (
            "vllm serve m",
            [Change("--enable-prefix-caching", True, False, "unset")],
            "vllm serve m --no-enable-prefix-caching",
        ),
        (
            "vllm serve --config a.yaml",
            [LOWER, Change("--enforce-eager", True, None, "unset")],
            "vllm serve --config a.yaml --gpu-memory-utilization 0.9 --no-enforce-eager",
        ),
        (
            """vllm serve m --hf-overrides '{"a": 1}' --limit-mm-per-prompt.image 9""",
            [Change("--limit-mm-per-prompt", None, '{"image": 1}', "set")],
            """vllm serve m --hf-overrides '{"a": 1}' --limit-mm-per-prompt '{"image": 1}'""",
        ),
        ("A='x y' vllm serve m", [SEGMENTS], f"{ASSIGNMENT} A='x y' vllm serve m"),
        ("env PYTORCH_ALLOC_CONF=a vllm serve m", [SEGMENTS], f"env {ASSIGNMENT} vllm serve m"),
        ("sudo vllm serve m", [SEGMENTS], f"sudo {ASSIGNMENT} vllm serve m"),
        ("A=1 vllm serve m", [Change("env:A", "1", None, "unset")], "vllm serve m"),
        ("vllm serve m", [Change("env:A", "1", None, "unset")], "env -u A vllm serve m"),
        (
            "docker run --gpus all vllm/vllm-openai --model m",
            [SEGMENTS, EAGER],
            f"docker run -e {ASSIGNMENT} --gpus all vllm/vllm-openai --model m --enforce-eager",
        ),
        (
            "docker run -e A=1 vllm/vllm-openai m",
            [Change("env:A", "1", None, "unset")],
            "docker run vllm/vllm-openai m",
        ),
        (
            "docker run --env=PYTORCH_ALLOC_CONF=a vllm/vllm-openai m",
            [SEGMENTS],
            f"docker run --env={ASSIGNMENT} vllm/vllm-openai m",
        ),
        (
            """sh -c 'export PYTORCH_ALLOC_CONF=a; vllm serve "$M" 2>&1 | tee log'""",
            [SEGMENTS, EAGER],
            f"""sh -c 'export {ASSIGNMENT}; vllm serve "$M" --enforce-eager 2>&1 | tee log'""",
        ),
        ("--port 1 --model m -tp 2", [EAGER], "vllm serve m --port 1 -tp 2 --enforce-eager"),
        ("vllm serve m", [Change("action:free_gpu"), EAGER], "vllm serve m --enforce-eager"),
        ("vllm serve m", [Change("action:free_gpu")], None),
        ("vllm serve m", [Change("--max-num-seqs", None, None, "down")], None),
    ],
)
def test_corrects_only_what_changes(before, changes, after):
    assert corrected_command(parse(before), changes) == after


def test_rebuilds_the_command_from_a_log():
    flags = {"--enable-prefix-caching": "false", "--enforce-eager": "false", "--served-model-name": "a b", "-x;": "1"}
    launch = Launch(version="0.19.0", model="my model", flags=flags)
    expected = "vllm serve 'my model' --no-enable-prefix-caching --served-model-name a b --gpu-memory-utilization 0.9"
    assert corrected_command(launch, [LOWER]) == expected
    assert corrected_command(Launch(), [LOWER]) is None


def test_a_real_shell_gets_the_users_text_as_text(tmp_path):
    odd = 'it\'s $(touch ran) `touch ran`; "x"\n*'
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$NAME" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    launch = parse_command(["sh", "-c", shlex.join(["./vllm", "serve", odd, "--chat-template", "x"])])
    command = corrected_command(
        launch, [Change("--chat-template", "x", odd, "set"), Change("env:NAME", None, odd, "set")]
    )
    output = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert output.split("\0") == [odd, "serve", odd, "--chat-template", odd, ""]
    assert not (tmp_path / "ran").exists()


WORDS = (
    st.sampled_from(["sh", "-c", "docker", "run", "-e", "--", "--model", "-O", "--no-", "A=", "'", "\\"]) | st.text()
)


@given(st.lists(WORDS, max_size=6), st.lists(WORDS, max_size=6))
def test_any_words_keep_their_place(before, after):
    launch = parse_command([*before, "vllm", "serve", "m", *after])
    if launch and "sh" not in before and "-c" not in before and before[:1] != ["--model"]:
        assert shlex.split(corrected_command(launch, [EAGER]))[-len(after) - 1 :] == [*after, "--enforce-eager"]

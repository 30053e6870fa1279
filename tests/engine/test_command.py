import json
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwatch.engine.command import parse_command, with_changes
from oomwatch.engine.corrected_command import corrected_command
from oomwatch.engine.flags import effective, effective_mapping
from oomwatch.records.incident import Change
from oomwatch.records.launch import UNREADABLE, Launch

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


def logged_launch(flags, version="0.19.0", **more):
    return Launch(**{"version": version, "model": "m", "flags": flags, "flags_complete": True} | more)


def test_rebuilds_the_command_from_a_log():
    flags = {"--use-tqdm-on-load": "false", "--served-model-name": "a b", "-x;": "1"}
    expected = "vllm serve 'my model' --no-use-tqdm-on-load --served-model-name a b --gpu-memory-utilization 0.9"
    assert corrected_command(logged_launch(flags, model="my model"), [LOWER]) == expected


@pytest.mark.parametrize(
    "launch",
    [
        Launch(),
        logged_launch({}, flags_complete=False, resolved={"--tensor-parallel-size": "2"}),
        logged_launch({"--kv-transfer-config": UNREADABLE}),
    ],
)
def test_no_command_is_rebuilt_that_would_differ_from_the_users(launch):
    assert corrected_command(launch, [LOWER]) is None


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.5.0", "python -m vllm.entrypoints.openai.api_server --model m --limit-mm-per-prompt image=2"),
        ("0.6.3", "vllm serve m --enable-chunked-prefill=False --limit-mm-per-prompt image=2"),
        (
            "0.7.3",
            "vllm serve m --no-enable-prefix-caching --enable-chunked-prefill=False --limit-mm-per-prompt image=2",
        ),
        (
            "0.8.5",
            """vllm serve m --no-enable-prefix-caching --no-enable-chunked-prefill --limit-mm-per-prompt '{"image": 2}'""",
        ),
    ],
)
def test_flags_are_spelled_as_their_release_takes_them(version, expected):
    flags = {"--enable-prefix-caching": "false", "--enable-chunked-prefill": "false"}
    launch = logged_launch(flags | {"--limit-mm-per-prompt": '{"image": 2}'}, version)
    assert corrected_command(launch, [EAGER]) == f"{expected} --enforce-eager"


@pytest.mark.parametrize(
    "draft",
    [
        """--speculative-config '{"model": "d", "num_speculative_tokens": 3}'""",
        """-sc='{"model": "d", "num_speculative_tokens": 3}'""",
        "--speculative_config.model d -sc.num_speculative_tokens=3",
        "--spec-model d --spec-tokens=3",
        "--spec_model d --speculative-config.num_speculative_tokens 3",
    ],
)
def test_a_draft_model_is_read_and_dropped_in_every_spelling(draft):
    launch, drop = parse(f"vllm serve m {draft} -tp 2"), Change("--speculative-config", direction="unset")
    assert effective_mapping(launch, "--speculative-config") == {"model": "d", "num_speculative_tokens": 3}
    assert corrected_command(launch, [drop]) == "vllm serve m -tp 2"
    assert with_changes(launch, [drop]).flags == {"--tensor-parallel-size": "2"}
    other = Change("--speculative-config", None, "{}", "set")
    assert parse(corrected_command(launch, [other])).flags == with_changes(launch, [other]).flags


@pytest.mark.parametrize("name", ["--speculative-config", "--speculative-model"])
def test_an_old_releases_draft_model_goes_with_all_its_flags(name):
    launch = parse("vllm serve m --speculative-model [ngram] --num-speculative-tokens 3 --ngram-prompt-lookup-max 4")
    assert corrected_command(launch, [Change(name, direction="unset")]) == "vllm serve m"


@pytest.mark.parametrize("name", ["--gpu-memory-utilization", "--device-memory-utilization", "--device_mem"])
def test_the_utilization_keeps_the_users_spelling_and_can_be_unset(name):
    launch, unset = parse(f"vllm serve m {name} 0.95"), Change("--gpu-memory-utilization", 0.95, None, "unset")
    launch.version, launch.resolved = "0.35.0", {"--gpu-memory-utilization": "0.95"}
    assert launch.flags == {"--gpu-memory-utilization": "0.95"}
    assert corrected_command(launch, [LOWER]) == f"vllm serve m {name} 0.9"
    assert corrected_command(launch, [unset]) == "vllm serve m"
    assert effective(with_changes(launch, [unset]), "--gpu-memory-utilization") == "1.0"


def test_a_switchs_opposite_turns_it_off_and_gives_way_to_a_change():
    launch, on = parse("vllm serve m --disable-chunked-prefill"), Change("--enable-chunked-prefill", False, True, "set")
    assert effective(launch, "--enable-chunked-prefill") == "false"
    assert corrected_command(launch, [on]) == "vllm serve m --enable-chunked-prefill"
    assert with_changes(launch, [on]).flags == {"--enable-chunked-prefill": "true"}


def test_a_value_from_a_config_file_cannot_be_unset_on_the_command_line():
    launch = parse("vllm serve --config a.yaml")
    launch.flags["--gpu-memory-utilization"] = "0.5"
    assert corrected_command(launch, [Change("--gpu-memory-utilization", 0.5, None, "unset")]) is None


@pytest.mark.parametrize(
    ("version", "change", "outdated"),
    [
        ("0.35.0", Change("--max-num-seqs", 256, 8, "down"), {"--max-cudagraph-capture-size"}),
        ("0.35.0", Change("--speculative-config", direction="unset"), {"--max-cudagraph-capture-size"}),
        ("0.35.0", Change("--kv-cache-memory-bytes", None, 9, "set"), {"--gpu-memory-utilization"}),
        ("0.35.0", Change("--max-model-len", 9, 8, "down"), set()),
        ("0.6.3", Change("--max-model-len", 9, 8, "down"), {"--max-num-batched-tokens"}),
    ],
)
def test_a_change_drops_the_reported_values_that_follow_it(version, change, outdated):
    reported = {"--max-cudagraph-capture-size", "--gpu-memory-utilization", "--max-num-batched-tokens", change.name}
    launch = logged_launch({}, version, resolved=dict.fromkeys(reported, "1"))
    assert reported - with_changes(launch, [change]).resolved.keys() == outdated | {change.name}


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

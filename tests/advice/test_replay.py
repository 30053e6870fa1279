import dataclasses
import subprocess

import pytest

from oomwatch.advice.replay import add_replays, replay_command
from oomwatch.engine.command import parse_script
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.origin import Replica
from tests.support import reports

LEAD = "oomwatch rehearse --replay ab12 -- "


def command(launch, origin="ab12", data_dir=None, **changes):
    return replay_command(reports.incident(launch=launch, **changes), origin, data_dir)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("vllm serve a/b -tp 2 --max_model_len=8K", LEAD + "vllm serve a/b -tp 2 --max_model_len=8K"),
        ("/opt/env/bin/vllm serve ~/m --seed $SEED", LEAD + "/opt/env/bin/vllm serve ~/m --seed $SEED"),
        ("nohup vllm serve a/b > out.log 2>&1 &", LEAD + "vllm serve a/b"),
        ("vllm serve a/b --api-key sk-secret --seed 1", LEAD + "vllm serve a/b --seed 1"),
        ("python3 -m vllm.entrypoints.openai.api_server --seed 1 --model a/b", LEAD + "vllm serve a/b --seed 1"),
        ("vllm serve --model='my model'", LEAD + "vllm serve 'my model'"),
        ("vllm serve '--model=my model'", LEAD + "vllm serve 'my model'"),
        ("vllm serve --config c.yaml", LEAD + "vllm serve --config c.yaml"),
        ("--model a/b --max-num-seqs 8", LEAD + "vllm serve a/b --max-num-seqs 8"),
        ("A='x y' vllm serve a/b", f"A='x y' {LEAD}vllm serve a/b"),
        ("""sh -c 'A=1 vllm serve a/b -O "{}"'""", f'A=1 {LEAD}vllm serve a/b -O "{{}}"'),
        (
            "docker run --gpus all -e VLLM_USE_V1=1 -p 80:80 vllm/vllm-openai:v0.9.2 --model a/b --enforce-eager",
            f"VLLM_USE_V1=1 {LEAD}vllm serve a/b --enforce-eager",
        ),
        ("docker run img /usr/local/bin/vllm serve a/b", LEAD + "vllm serve a/b"),
    ],
)
def test_the_server_is_a_plain_command_in_the_users_spelling(typed, expected):
    assert command(parse_script(typed)) == expected


def test_a_log_with_every_flag_is_enough():
    flags = "--gpu-memory-utilization 0.95 --max-num-batched-tokens 8192"
    assert command(reports.launch()) == f"{LEAD}vllm serve acme/chat-7b {flags}"


def test_what_was_not_seen_has_a_placeholder():
    assert command(Launch()) == LEAD + "vllm serve MODEL YOUR_FLAGS"
    assert command(dataclasses.replace(reports.launch(), flags_complete=False)).endswith("acme/chat-7b YOUR_FLAGS")


def test_names_reach_the_shell_as_they_are():
    odd = "a b'$(echo x);*"
    script = 'oomwatch() { printf "%s\\n" "$@"; }; ' + command(Launch(model=odd), odd, odd)
    words = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    assert words == ["rehearse", "--replay", odd, "--data-dir", odd, "--", "vllm", "serve", odd, "YOUR_FLAGS"]


@pytest.mark.parametrize(
    ("provenance", "name", "card"),
    [("simulated", "NVIDIA A10", "A10"), ("simulated", "Test GPU", None), ("real", "NVIDIA A10", None)],
)
def test_only_a_simulated_failure_names_its_card(provenance, name, card):
    found = command(Launch(), provenance=provenance, gpus=[GpuState(0, name=name)])
    assert found.split(" -- ")[0].partition("--gpu-memory ")[2] == (card or "")


@pytest.mark.parametrize(
    "changes", [{"phase": "load", "cause": "other_process"}, {"cause": "killed"}, {"launch": Launch(embedded=True)}]
)
def test_what_no_request_can_reproduce_has_no_command(changes):
    assert replay_command(reports.incident(**changes), "ab12") is None


def test_an_earlier_incident_of_a_file_is_named_by_its_id():
    incidents = [reports.incident(id="first"), reports.incident(id="last"), reports.incident(phase="load")]
    add_replays(incidents, "vllm.log")
    assert [each.replay and each.replay.split()[3] for each in incidents] == ["'vllm.log#first'", "vllm.log", None]


def test_a_replica_on_several_nodes_cant_be_rehearsed():
    launch = parse_script("vllm serve a/b -tp 2 --nnodes 2")
    assert command(launch) and command(launch, replica=Replica("10.0.0.1:29501", 0, 2)) is None

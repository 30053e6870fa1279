"""Whole rehearsals of a stand-in server."""

import os
import signal
from pathlib import Path

import pytest

from oomwatch.records.units import GIB
from tests.support import vllm_log
from tests.support.daemon import eventually

TIGHT = "vllm serve example/model --gpu-memory-utilization 0.98"


def test_a_safe_command_survives_on_a_private_server_that_is_none_of_the_users(bench):
    (bench.folder / "vllm.yaml").write_text("uds: /run/vllm.sock\napi_key: in-a-file\nmax-num-seqs: 8\n")
    command = (
        "A=b vllm serve example/model --host 0.0.0.0 --port=80 --api-key one two --ssl-keyfile k --config vllm.yaml"
    )
    own = {
        "OOMWATCH_DATA_DIR": str(bench.folder / "data"),
        "OOMWATCH_WEBHOOK_URL": "unusable",
        "http_proxy": "://",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    status, result, err = bench.run(command, "--concurrency", "4", **own)
    assert (status, result["survived"], result["simulated"], result["incidents"], err) == (0, True, False, [], "")
    assert result["command"] == command.replace("one two", "REDACTED REDACTED")
    assert [(load["name"], load["survived"]) for load in result["loads"]][:2] == [
        ("long-prompt", True),
        ("full-step", None),
    ]
    assert result["ledger"]["weights_bytes"] == 14.25 * GIB
    assert "Model loading took" in Path(result["attempts"][0]["log"]).read_text()
    assert any("narrowed to --concurrency 4," in note for note in result["notes"])
    assert any("NVML" in note for note in result["notes"])

    (start,) = bench.events("argv")
    assert [word for word in start["argv"] if word.startswith("--")] == ["--config", "--host", "--port"]
    assert (start["argv"][-3], start["config"], start["environment"]["A"]) == ("127.0.0.1", "max-num-seqs: 8\n", "b")
    assert not own.keys() & start["environment"].keys() - {"http_proxy"}
    assert not (bench.folder / "data").exists()
    requests = bench.events("prompt_tokens")
    assert max(each["prompt_tokens"] for each in requests) == 8191
    assert all(each["authorized"] for each in requests)


def test_a_tight_command_fails_with_fixes_in_the_users_spelling(bench):
    bench.as_simulated()
    status, result, _ = bench.run(f"{TIGHT} --port 9000", STAND_IN="tight")
    (incident,), load = result["incidents"], result["loads"][0]
    assert (status, result["survived"], result["simulated"], incident["provenance"]) == (1, False, True, "simulated")
    assert result["summary"] == "Runs out of memory in prefill, at 1 prompt of 8,191 tokens."
    assert (load["survived"], load["phase"], incident["cause"]) == (False, "prefill", "prefill_activations")
    assert incident["launch"]["argv"] == f"{TIGHT} --port 9000".split()
    commands = [fix["command"] for fix in incident["fixes"] if fix["command"]]
    assert commands and all("--port 9000" in command and "--host" not in command for command in commands)
    replay = incident["replay"]
    assert f"--replay {result['attempts'][0]['log']} " in replay and replay.endswith(f" -- {TIGHT} --port 9000")


def test_a_rehearsal_without_any_load_passes_no_gate(bench):
    status, result, err = bench.run(TIGHT, "--skip", "long-prompt", STAND_IN="doomed")
    assert (status, result) == (2, "") and "none of the loads. Left out with --skip" in err


def test_fix_restarts_with_the_secret_and_prints_the_proven_command_without_it(bench):
    status, result, _ = bench.run(f"HF_TOKEN=hidden {TIGHT}", "--fix", STAND_IN="tight")
    assert (status, result["survived"], result["incidents"], result["fix"]["checked"]) == (0, True, [], "restart")
    assert [attempt["survived"] for attempt in result["attempts"]] == [False, True]
    last = bench.events("argv")[-1]
    assert (
        result["command"]
        == result["fix"]["command"]
        == f'HF_TOKEN="${{HF_TOKEN:?}}" vllm {" ".join(last["argv"][:-4])}'
    )
    assert last["environment"]["HF_TOKEN"] == "hidden" and "hidden" not in str(result)


def test_fix_gives_up_without_trying_a_command_twice(bench):
    status, result, _ = bench.run(TIGHT, "--fix", STAND_IN="doomed")
    commands = [attempt["command"] for attempt in result["attempts"]]
    assert (status, result["survived"], result["fix"], result["command"]) == (1, False, None, commands[-1])
    assert 2 <= len(set(commands)) == len(commands) == len(bench.events("argv")) <= 4
    assert any("gave up" in note for note in result["notes"])


def test_a_fix_that_breaks_something_else_leaves_the_verdict_as_it_was(bench):
    status, result, _ = bench.run(TIGHT, "--fix", STAND_IN="fussy")
    assert (status, result["fix"], result["attempts"][1]["cause"]) == (1, None, "not_memory")
    assert result["incidents"][0]["cause"] == "prefill_activations"


@pytest.mark.parametrize(
    ("behaviour", "status", "ending"),
    [
        ("doomed", 1, "at 1 prompt of 2,048 tokens, for a step of 2,048."),
        ("", 0, "the incident's own requests were not sent."),
    ],
)
def test_a_server_does_not_pass_a_replay_just_by_refusing_it(bench, behaviour, status, ending):
    (bench.folder / "old.log").write_text(vllm_log.start_up() + vllm_log.ready() + vllm_log.prefill_oom())
    command = "vllm serve example/model --max-model-len 4096"
    ended, result, _ = bench.run(command, "--replay", "old.log", STAND_IN=behaviour)
    assert ended == status and result["summary"].endswith(ending)
    assert any("was not replayed" in note for note in result["notes"])


def test_another_failure_is_not_called_out_of_memory(bench):
    status, result, _ = bench.run(TIGHT, "--fix", STAND_IN="broken")
    assert (status, result["survived"], len(result["attempts"])) == (1, False, 1)
    assert result["incidents"][0]["cause"] == "not_memory" and result["summary"].startswith("Fails")


@pytest.mark.parametrize(
    ("behaviour", "options", "words"),
    [
        ("unsimulated", (), "the simulation failed: cudaMallocAsync is not simulated"),
        ("broken", (), "the simulation is at fault"),
        ("silent", (), "no verdict"),
        ("misspelt", (), "unrecognized arguments: --prt 1 --api-key REDACTED"),
        ("slow", ("--timeout", "1"), "didn't serve within 1 s"),
        ("refusing", (), "took none of the loads"),
        ("erring", (), "Nothing shows a lack of memory"),
    ],
)
def test_a_failure_that_may_not_be_the_servers_gives_no_verdict(bench, behaviour, options, words):
    bench.as_simulated()
    status, result, err = bench.run(TIGHT, *options, STAND_IN=behaviour)
    assert (status, result) == (2, "")
    assert words in err and Path(err.split()[-1]).is_file()


@pytest.mark.parametrize(
    ("behaviour", "number", "status"),
    [("slow", signal.SIGINT, 130), ("busy", signal.SIGTERM, 143), ("busy", signal.SIGKILL, -9)],
)
def test_a_signal_leaves_no_process_behind(bench, behaviour, number, status):
    process = bench.launch(STAND_IN=behaviour)
    bench.wait_started()
    if behaviour == "busy":
        eventually(lambda: any(each["prompt_tokens"] > 1 for each in bench.events("prompt_tokens")), "the load")
    assert {each.pid for each in bench.left_running()} >= set(bench.events("argv")[0]["pids"])
    process.send_signal(number)
    assert (process.communicate()[0], process.returncode) == ("", status)
    if number == signal.SIGKILL:
        eventually(lambda: not bench.left_running(), "the keeper to end them")
    assert not bench.left_running()


def test_progress_shows_on_a_terminal(bench):
    terminal, other_end = os.openpty()
    bench.launch(stderr=other_end, STAND_IN="slow")
    os.close(other_end)
    with open(terminal, "rb", buffering=0) as screen:
        eventually(lambda: b"starting vLLM (weights)" in screen.read(4096), "the stage")


def test_a_gpu_that_others_use_is_refused_unless_told(bench):
    bench.gpus.hide(3 * GIB, gpu=1)
    choices = ("CUDA_VISIBLE_DEVICES=1 {}", "nice env CUDA_VISIBLE_DEVICES=1, {}", "{} -tp 2", "{} --device-ids 1")
    for command in choices:
        status, _, err = bench.run(command.format("vllm serve example/model"))
        assert status == 2 and "GPU 1 is in use (3 GiB)" in err and "--share-gpu" in err
    assert not bench.events("argv") and not list(bench.folder.glob("oomwatch-rehearsal-*"))
    assert bench.run("CUDA_VISIBLE_DEVICES=1 vllm serve example/model", "--share-gpu")[0] == 0

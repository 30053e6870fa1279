import json
import subprocess
import sys

import pytest

from oomwatch.cli.log_input import read_runs
from oomwatch.records.batch import Batch
from oomwatch.records.units import GIB, MIB
from oomwatch.store.store import Store
from oomwatch.tracking.explanation import explain_runs
from tests.support import model_configs as models
from tests.support import vllm_log
from tests.support.command_line import runner
from tests.support.gpus import FakeGpus
from tests.support.hub import isolate, reread_variables, safetensors_header, serve_hub

ON_A10 = ("--gpu-memory", "A10", "--vllm-version", "0.19.0")
SERVED = vllm_log.start_up(arguments="'gpu_memory_utilization': 0.9, 'max_model_len': 8192") + vllm_log.ready()


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    isolate(monkeypatch, tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    models.write_model(tmp_path / "qwen", models.QWEN25_7B)
    models.write_model(tmp_path / "llama", models.LLAMA31_8B)
    (tmp_path / "served.log").write_text(SERVED)
    oomwatch = runner(monkeypatch, capsys)
    return lambda *arguments: oomwatch("plan", *arguments)


@pytest.fixture
def plan(run):
    def plan(*arguments):
        result = run("--format", "json", *arguments)
        assert result.status in (0, 1), result.err
        answer = json.loads(result.out)
        assert result.status == (answer["fits"] is False)
        return answer

    return plan


def test_a_command_that_starts(run, plan):
    text = run(*ON_A10, "--", "vllm", "serve", "qwen").out
    assert text.startswith("It will start: ") and "Longest context   32,768 tokens" in text
    assert "Where the memory would go" in text and "went" not in text and "  Weights " in text
    answer = plan(*ON_A10, "--", "vllm", "serve", "qwen")
    assert (answer["fits"], answer["cause"], answer["fixes"], answer["longest_context"]) == (True, None, [], 32768)
    assert set(answer["ledger"]["basis"].values()) == {"estimated"}


@pytest.mark.parametrize(
    ("options", "flags", "title", "strict_status"),
    [
        ("--vllm-version 0.19.0", "", "It will start: ", 0),
        (
            "--vllm-version 0.7.3",
            "--gpu-memory-utilization 0.995 --enforce-eager",
            "It will start, and is expected to run out",
            1,
        ),
        ("--vllm-version 0.19.0 --concurrency 100", "", "It will start, but misses its goal", 1),
    ],
)
def test_the_first_line_and_strict_tell_a_start_that_falls_short(run, options, flags, title, strict_status):
    arguments = ("--gpu-memory", "L40S", *options.split(), "--", "vllm", "serve", "qwen", *flags.split())
    result = run(*arguments)
    assert result.out.startswith(title) and (result.status, run("--strict", *arguments).status) == (0, strict_status)
    assert ("oomwatch explain" in " ".join(result.out.split())) == (strict_status == 0)


def test_a_command_that_wont_start_is_corrected_in_its_own_form(run):
    command = "docker run --gpus all vllm/vllm-openai:v0.11.0 --model llama --api-key hunter2 --max_model_len=100000"
    result = run("--gpu-memory", "24GiB", command)
    assert result.status == 1 and result.out.startswith("It won't start (context_exceeds_kv)")
    assert "vLLM 0.11.0" in result.out and "hunter2" not in result.out
    assert "docker run --gpus all vllm/vllm-openai:v0.11.0 --model llama --api-key" in result.out
    assert "--max_model_len=" in result.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["--hf-token", "s3cret", "--", "vllm", "serve", "org/gated"],
        ["--hf-token", "other", "--", "vllm", "serve", "org/gated", "--hf-token", "s3cret"],
        ["--", "vllm serve org/gated --hf_token=$MY_OWN"],
        ["--", "docker run -e HF_TOKEN=s3cret vllm/vllm-openai --model org/gated"],
        ["--from", "served.log", "--", "vllm", "serve", "org/gated", "--hf-token=s3cret"],
        ["c.yaml"],
    ],
)
def test_the_token_reaches_the_hub_and_is_never_printed(run, monkeypatch, tmp_path, arguments):
    (tmp_path / "c.yaml").write_text("model: org/gated\nhf-token: s3cret\n")
    with serve_hub() as hub:
        hub.files["/org/gated/resolve/main/config.json"] = json.dumps(models.LLAMA31_8B).encode()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("MY_OWN", "s3cret")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        reread_variables()
        result = run(*ON_A10, "--format", "json", *arguments)
    assert {headers["Authorization"] for _, headers in hub.requests} == {"Bearer s3cret"}
    assert json.loads(result.out)["ledger"]["weights_bytes"] and "s3cret" not in result.out + result.err


def test_the_daemon_does_not_import_the_hubs_library():
    code = "import sys, oomwatch.cli.watch, oomwatch.daemon.service; sys.exit('huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_yaml_config_under_the_command_line(plan, tmp_path):
    text = (
        "model: llama\nmax_model_len: 8K\nenforce-eager: true\ngpu-memory-utilization: 0.5\napi-key: hunter2\nseed:\n"
    )
    (tmp_path / "c.yaml").write_text(text)
    alone = plan(*ON_A10, "c.yaml")
    assert (alone["cause"], alone["max_model_len"], alone["ledger"]["cuda_graph_bytes"]) == ("no_kv_budget", 8192, 0)
    assert "hunter2" not in json.dumps(alone)
    assert alone["fixes"][0]["command"].startswith("vllm serve --config c.yaml --gpu-memory-utilization 0.")
    assert plan(*ON_A10, "--", *alone["fixes"][0]["command"].split())["fits"]
    assert "vLLM ignores --config=FILE" in str(plan(*ON_A10, "--", "vllm", "serve", "--config=c.yaml")["notes"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `flag: value` lines"),
        ("a: [", "line 1, is not YAML"),
        ("a: &a [*a]", "is not YAML"),
        ("a: &a [1]\nb: [" + "*a," * 20 + "]", "aliases"),
        pytest.param("a: " + "[" * 50_000, "nested more than 32 levels", id="deep lists"),
        pytest.param("- " * 50_000, "nested more than 32 levels", id="deep blocks"),
        pytest.param("a: [" + "1," * 400_000, "10,000 values", id="long list"),
        ("a: !!bool maybe", "is not YAML"),
        ("a: !!python/object:os.getcwd {}", "is not YAML"),
        ("max-model-len: 8192", "names no model"),
        ("model: qwen\ngpu-memory-utilization: 90%", "needs a share"),
    ],
)
def test_a_bad_yaml_config(run, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in run(*ON_A10, "c.yaml").refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpu-memory A10", "give the command"),
        ("--gpu-memory A100 -- vllm serve qwen", "A100-40GB or A100-80GB"),
        ("--gpu-memory 24TB -- vllm serve qwen", "a size from 1GiB"),
        ("--gpu-memory A10 --vllm-version new -- vllm serve qwen", "such as 0.19.0"),
        ("--gpu-memory A10 --context long -- vllm serve qwen", "a number of tokens"),
        ("--gpu-memory A10 -- python app.py", "no command that starts a vLLM server"),
        ("--gpu-memory A10 -- vllm serve /no/such/folder", "neither a folder"),
        ("--gpu-memory A10 -- vllm serve .", "there is no config.json"),
        ("--gpu-memory A10 -- vllm serve qwen -tp 0", "a whole number"),
        ("--gpu-memory A10 -- vllm serve qwen --max-model-len", "--max-model-len needs"),
        ("--gpu-memory A10 -- vllm serve qwen --config none.yaml", "no config file"),
        ("--gpu-memory A10 -- vllm serve qwen --kv-cache-dtype int8", "such as auto, fp8"),
        ("--gpu-memory A10 -- vllm serve qwen -q int4", "such as fp8, awq"),
        ("--gpu-memory A10 -- vllm serve qwen --enforce-eager False", "takes no value"),
        ("--gpu-memory A10 -- vllm serve qwen --context 8K", "before the --"),
        ("-- vllm serve qwen --gpu-memory A10", "before the --"),
        ("--from none.log", "none.log"),
    ],
)
def test_bad_arguments_get_one_line(run, arguments, message):
    assert message in run(*arguments.split()).refusal()


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        ("24", 24),
        ("NVIDIA A10G", 22.06),
        ("23028MiB", 22.49),
        ("NVIDIA GeForce RTX 4090", 23.53),
        ("a100-sxm4-40gb", 39.49),
        ("H100 80GB HBM3", 79.19),
    ],
)
def test_a_gpu_by_size_or_name(plan, text, gib):
    assert plan("--gpu-memory", text, "qwen")["ledger"]["total_bytes"] / GIB == pytest.approx(gib, abs=0.005)


def test_awq_for_a_checkpoint_that_is_not(plan, tmp_path):
    (tmp_path / "qwen/model.safetensors").write_bytes(safetensors_header({"model.layers.0.w": ("BF16", [10**9])}))
    answer = plan(*ON_A10, "--", "vllm", "serve", "qwen", "-q", "awq")
    assert (answer["cause"], answer["fixes"][0]["command"]) == ("not_memory", "vllm serve qwen")


def test_a_models_name_stays_text(run, tmp_path):
    models.write_model(tmp_path / "a\x1b[2Jb", models.LLAMA31_8B)
    assert "\x1b" not in run(*ON_A10, "--", "vllm", "serve", "a\x1b[2Jb").out


def on_fake_gpus(gpus, *command):
    arguments = [sys.executable, "-m", "oomwatch", "plan", "--vllm-version", "0.19.0", "--format", "json", "--"]
    return subprocess.run([*arguments, *command], env=gpus.env, capture_output=True, text=True)


def test_this_machines_gpus_with_their_neighbours(run, tmp_path):
    gpus = FakeGpus(tmp_path, count=2)
    gpus.hide(10 * GIB, gpu=1)
    first = json.loads(on_fake_gpus(gpus, "vllm", "serve", "qwen").stdout)
    second = json.loads(on_fake_gpus(gpus, "CUDA_VISIBLE_DEVICES=1", "vllm", "serve", "qwen").stdout)
    assert (first["fits"], first["ledger"]["total_bytes"]) == (True, gpus.total_bytes)
    assert (second["cause"], second["ledger"]["gpu"]) == ("other_process", 1)
    assert second["ledger"]["other_processes_bytes"] == 10 * GIB
    assert second["fixes"][0]["changes"][0]["name"] == "action:free_gpu"
    four = json.loads(on_fake_gpus(gpus, "vllm", "serve", "qwen", "-tp", "4").stdout)
    assert four["cause"] == "not_memory" and "needs 4 GPUs and sees 2" in four["summary"]


def test_only_a_pinned_pool_needs_no_gpu(run, tmp_path):
    gpus = FakeGpus(tmp_path, count=0)
    assert "give --gpu-memory" in on_fake_gpus(gpus, "vllm", "serve", "qwen").stderr
    pinned = ("vllm", "serve", "llama", "--kv-cache-memory-bytes", "1G", "--max-model-len")
    fitting, long = (json.loads(on_fake_gpus(gpus, *pinned, length).stdout) for length in ("8192", "8193"))
    assert (fitting["fits"], fitting["longest_context"], fitting["ledger"]["kv_tokens"]) == (None, 8192, 8192)
    assert (long["fits"], long["cause"]) == (False, "context_exceeds_kv")


def test_a_what_if_without_changes_is_the_log(plan):
    answer = plan("--from", "served.log")
    ledger = answer["ledger"]
    assert (answer["fits"], ledger["kv_tokens"], ledger["weights_bytes"]) == (True, 100_000, 14.25 * GIB)
    assert [ledger["basis"][part] for part in ("weights_bytes", "kv_pool_bytes", "cuda_graph_bytes")] == [
        "measured",
        "measured",
        "estimated",
    ]
    assert "its budget suggests" in " ".join(answer["notes"])


def test_a_what_if_keeps_a_range_around_a_measured_pool(plan):
    least, most = plan("--from", "served.log", "--", "--max-model-len", "4096")["kv_pool_range_bytes"]
    assert least < 5.34 * GIB < most < least + 1.5 * GIB


def test_a_what_if_moves_only_what_the_flag_moves(plan):
    def after(*flags):
        return plan("--from", "served.log", "--gpu-memory", "24GiB", "--", *flags)

    fp8 = after("--kv-cache-dtype", "fp8")["ledger"]
    assert (fp8["basis"]["kv_pool_bytes"], fp8["basis"]["kv_tokens"]) == ("measured", "estimated")
    assert fp8["kv_tokens"] == pytest.approx(200_000, abs=32)
    lower = after("--gpu-memory-utilization", "0.8")["ledger"]
    assert lower["kv_pool_bytes"] == pytest.approx((5.34 - 2.4) * GIB, abs=8 * MIB)
    assert (lower["basis"]["kv_pool_bytes"], lower["basis"]["weights_bytes"]) == ("estimated", "measured")
    assert [after("--max-model-len", length)["fits"] for length in ("85000", "115000")] == [True, False]


def test_a_whole_command_names_a_copy_of_the_model_or_another_one(plan):
    command = ("--from", "served.log", "--gpu-memory", "24GiB", "--", "vllm", "serve")
    copy, other = plan(*command, "qwen"), plan(*command, "llama")
    assert (copy["ledger"]["basis"]["weights_bytes"], copy["longest_context"]) == ("measured", 32768)
    assert other["ledger"]["basis"]["weights_bytes"] == "estimated" and "another model" in other["notes"][-1]


def test_a_tip_is_tested_against_a_stored_incident(plan, run, tmp_path):
    (tmp_path / "crash.log").write_text(SERVED + vllm_log.prefill_oom())
    (report,) = explain_runs(read_runs(["crash.log"])[0], lambda model: None).reports
    with Store.open(tmp_path / "data", 3600, 2**30) as store:
        store.write(Batch(reports=[report]))
    for origin in (report.incident.id[:6], "latest", "crash.log"):
        options = ("--data-dir", "data", "--from", origin, "--")
        useless = plan(*options, "--kv-cache-dtype", "fp8")
        assert useless["serves"] is False and "while serving" in useless["summary"]
        assert plan(*options, "--gpu-memory-utilization", "0.75")["serves"]
    assert "no incident 'ffffffff'" in run("--data-dir", "data", "--from", "ffffffff").refusal()


def test_a_log_that_measured_too_little(run, tmp_path):
    (tmp_path / "early.log").write_text(vllm_log.start_up())
    assert "too little was measured" in run("--from", "early.log").refusal()


def test_a_key_of_a_yaml_config_is_removed_there(plan, tmp_path):
    (tmp_path / "c.yaml").write_text("model: qwen\nswap-space: 4\n")
    (fix,) = plan(*ON_A10, "c.yaml")["fixes"]
    assert fix["command"] is None and "c.yaml" in fix["why"]


def test_a_containers_model_is_found_through_its_volume(plan, tmp_path):
    command = ("docker", "run", "-v", f"{tmp_path}:/models:ro", "vllm/vllm-openai", "--model", "/models/llama")
    assert "--model /models/llama --max-model-len" in plan(*ON_A10, "--", *command)["fixes"][0]["command"]


def test_without_its_config_a_windowed_models_longer_context_is_not_refused(plan, tmp_path):
    model = read_runs(["served.log"])[0][0].launch.model
    (tmp_path / "gemma.log").write_text(SERVED.replace(model, "/models/gemma-3-12b-it"))
    answer = plan("--from", "gemma.log", "--gpu-memory", "24GiB", "--", "--max-model-len", "120000")
    assert answer["fits"] is None and "sliding windows" in answer["summary"]


def test_a_what_if_on_another_version_refuses_only_flags_that_are_gone(plan, tmp_path):
    (tmp_path / "old.log").write_text(SERVED.replace("'max_model_len'", "'swap_space': 8, 'own': 1, 'max_model_len'"))
    answer = plan("--from", "old.log", "--vllm-version", "0.30.0")
    assert answer["fits"] is False and "--swap-space" in answer["summary"] and "--own" not in answer["summary"]


def test_a_close_call_gives_the_command_that_rehearses_it(run, plan):
    assert plan(*ON_A10, "--", "vllm", "serve", "llama", "--max-model-len", "4096")["rehearse"] is None
    longest = str(plan(*ON_A10, "--", "vllm", "serve", "llama")["longest_context"])
    command = ["--", "vllm", "serve", "llama", "--api-key", "secret", "--max-model-len", longest]
    expected = f"oomwatch rehearse --gpu-memory A10 --concurrency 1 -- vllm serve llama --max-model-len {longest}"
    answer = plan(*ON_A10, "--concurrency", "1", *command)
    assert (answer["fits"], answer["rehearse"]) == (None, expected)
    assert f"\n  {expected}\n" in run(*ON_A10, "--concurrency", "1", *command).out

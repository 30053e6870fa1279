import pytest
import yaml

from oomwatch.engine.command import container_command
from oomwatch.engine.corrected_command import corrected_container
from oomwatch.records.incident import Change
from oomwatch.records.launch import ContainerCommand, Launch
from oomwatch.records.observation import PodSurvey
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.container import container_yaml
from oomwatch.report.render import render_report
from oomwatch.tracking.explanation import explain_runs
from tests.support import logs, vllm_log
from tests.support.analysis import Scripted

SHORTER = Change("--max-model-len", None, 4096, "down")
SERVE = ["vllm", "serve"]


def pasted(command, args, *changes):
    container = corrected_container(Launch(container=container_command(command, args)), list(changes or [SHORTER]))
    return container and yaml.safe_load("\n".join([*container_yaml(container), ""]))


@pytest.mark.parametrize(
    ("command", "args", "expected"),
    [
        ([], ["--model", "a/b", "--max-model-len=9"], {"args": ["--model", "a/b", "--max-model-len=4096"]}),
        (SERVE, ["$(MODEL)", "on", ""], {"args": ["$(MODEL)", "on", "", "--max-model-len", "4096"]}),
        ([*SERVE, "m"], [], {"args": ["--max-model-len", "4096"]}),
        ([*SERVE, "m", "--max-model-len", "9"], ["-tp", "2"], {"command": [*SERVE, "m", "--max-model-len", "4096"]}),
        (
            ["sh", "-c", "vllm serve $M | cat"],
            [],
            {"command": ["sh", "-c", "vllm serve $M --max-model-len 4096 | cat"]},
        ),
        (
            ["sh", "-c"],
            ["if x; then\n  y\nfi\nvllm serve '$(M)' \\\n  --max-model-len 9 # long\n"],
            {"args": ["if x; then\n  y\nfi\nvllm serve '$(M)' \\\n  --max-model-len 4096 # long\n"]},
        ),
        (["/start.sh"], [], None),
        (
            ["sh", "-c"],
            ["if a; then vllm serve m >log; else vllm serve m --headless; fi & vllm serve other"],
            {
                "args": [
                    "if a; then vllm serve m --max-model-len 4096 >log;"
                    " else vllm serve m --headless --max-model-len 4096; fi & vllm serve other"
                ]
            },
        ),
    ],
)
def test_only_the_flag_changes(command, args, expected):
    assert pasted(command, args) == expected


@pytest.mark.parametrize("word", ['"\x1b[2J', "a\n b\n\n", " a\nb", "é\u2028#: [", "a\n\tb"])
def test_any_word_survives_in_printable_lines(word):
    container = corrected_container(Launch(container=container_command(SERVE, ["m", word])), [SHORTER])
    lines = container_yaml(container)
    assert all(map(str.isprintable, lines)) and yaml.safe_load("\n".join(lines))["args"][1] == word


@pytest.mark.parametrize(
    ("args", "are_vllms"),
    [(["--config", "a.yaml"], True), (["qwen"], True), (["$(MODEL)"], True), (["start"], False), (["--own"], False)],
)
def test_args_without_a_command_change_only_if_vllm_got_them(args, are_vllms):
    launch = Launch(model="qwen", flags={"--config": "a.yaml"}, container=container_command([], args))
    expected = ContainerCommand(None, [*args, "--max-model-len", "4096"])
    assert corrected_container(launch, [SHORTER]) == (expected if are_vllms else None)


def test_a_variable_goes_to_env_unless_the_script_sets_it():
    change = Change("env:PYTORCH_CUDA_ALLOC_CONF", None, "b", "set")
    assert pasted(SERVE, ["m"], change) == {"env": [{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "b"}]}
    script = "export PYTORCH_CUDA_ALLOC_CONF={}; vllm serve m"
    assert pasted(["sh", "-c"], [script.format("a")], change) == {"args": [script.format("b")]}


def test_a_secret_and_more_gpus_are_pointed_out():
    launch = Launch(container=container_command(SERVE, ["m", "--api-key", "hunter2", "--hf-token", "$(TOKEN)"]))
    text = "\n".join(container_yaml(corrected_container(launch, [Change("--tensor-parallel-size", 1, 2, "up")])))
    assert "hunter2" not in text and "$(TOKEN)" in text and "your own secret" in text and "to 2." in text


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_a_watched_pods_report_shows_the_args(format):
    server = Scripted()
    server.observe(PodSurvey(0, running=True, container=container_command(SERVE, ["a/b", "--port", "$(PORT)"])))
    (incident,) = (
        server.log(vllm_log.start_up() + vllm_log.ready()).serve().log(vllm_log.prefill_oom()).second(9).incidents
    )
    fix = incident.fixes[0]
    assert fix.container.args[:3] == ["a/b", "--port", "$(PORT)"] and fix.changes[0].name in fix.container.args
    assert "args: [" in render_report(PostMortem(incident), format)


@pytest.mark.parametrize(
    "paste",
    [
        "        command: [vllm, serve]\n        args:\n        - example/chat-8b\n",
        "  server:\n    Container ID: a\n    Command:\n      vllm\n      serve\n    Args:\n      example/chat-8b\n",
    ],
)
def test_a_paste_gives_args_with_the_flags_that_only_the_log_shows(paste):
    (report,) = explain_runs(logs.read(paste + logs.start() + logs.refusal())[0], lambda _: None).reports
    args = report.incident.fixes[0].container.args
    assert args[0] == "example/chat-8b" and {"--max-model-len", "--gpu-memory-utilization"} <= set(args)

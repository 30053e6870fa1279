import gzip
import io
import json
import os
import pty
import shlex
import subprocess
import sys

import pytest

from oomwatch.cli.incident_input import read_incident
from oomwatch.engine.logs.blocks import MAX_LINE_BYTES
from oomwatch.logs import parser
from oomwatch.records.codec import from_json
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import incident_line
from oomwatch.report.render import render_report
from oomwatch.report.terminal import brief
from tests.support import deployed_log, logs, reports, vllm_log
from tests.support.command_line import runner
from tests.support.logs import ACCESS, crash, logged, serving, stats
from tests.support.starts import start_log


@pytest.fixture
def oomwatch(monkeypatch, capsys):
    return runner(monkeypatch, capsys)


@pytest.fixture
def explain(oomwatch, monkeypatch):
    def run(log, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(log.encode() if isinstance(log, str) else log)))
        return oomwatch("explain", "-", *arguments)

    return run


@pytest.fixture
def explained(explain):
    def run(log):
        result = explain(log, "--format", "json")
        assert (result.status, result.err) == (0, "")
        return json.loads(result.out)

    return run


def test_a_healthy_log_has_a_ledger_and_no_incident(explained):
    found = explained(serving())
    assert (found["incidents"], found["served"]) == ([], True)
    assert (found["ledger"]["weights_bytes"], found["ledger"]["kv_tokens"]) == (15 * 2**30, 40960)


def test_a_failure_while_serving_is_replayed_from_the_file_that_holds_it(oomwatch, explained, tmp_path):
    log = deployed_log.LOADING + deployed_log.SERVING + deployed_log.PROMPT_LOGPROBS_OOM
    (tmp_path / "my log").write_text(log)
    (tmp_path / "command").write_text("vllm serve example/model --max-model-len 8192\n")
    text = oomwatch("explain", tmp_path / "command", tmp_path / "my log").out
    origin = shlex.quote(str(tmp_path / "my log"))
    assert f"  oomwatch rehearse --replay {origin} -- vllm serve example/model --max-model-len 8192\n" in text
    [piped] = explained(log)["incidents"]
    assert piped["replay"] == "oomwatch rehearse --replay YOUR_FILE -- vllm serve example/model YOUR_FLAGS"


def test_each_replay_command_finds_its_own_incident(oomwatch, tmp_path):
    (tmp_path / "log").write_text(serving() + crash(100) + serving(200) + crash(300))
    incidents = json.loads(oomwatch("explain", tmp_path / "log", "--format", "json").out)["incidents"]
    origins = [shlex.split(incident["replay"])[3] for incident in incidents]
    assert [read_incident(origin, tmp_path).id for origin in origins] == [incident["id"] for incident in incidents]
    assert len(set(origins)) == 2
    with open(tmp_path / "log", "a") as log:
        log.write(incident_line(reports.report()) + "\n")
    assert read_incident(origins[0], tmp_path).id == incidents[0]["id"]


def test_a_log_that_ends_during_load_is_not_called_healthy(explained):
    found = explained(logs.start())
    assert (found["incidents"], found["served"]) == ([], False)
    assert found["notes"] == ["The log ends during start-up, in the weights stage."]


def test_repeats_changed_flags_and_time_down(explained):
    longer = "'gpu_memory_utilization': 0.95, 'max_model_len': 131072"
    loop = "".join(logs.start(n, longer) + logs.sized(n + 20) + logs.refusal(n + 26) for n in (100, 200))
    first, second = explained(serving() + logs.SHUTDOWN + loop + serving(300))["incidents"]
    assert first["fingerprint"] == second["fingerprint"]
    assert first["id"] != second["id"]
    assert (first["repeat"]["count"], second["repeat"]["count"]) == (1, 2)
    assert second["repeat"]["changed_flags"] == [
        {"name": "--max-model-len", "from": "8192", "to": "131072", "direction": "up"}
    ]
    assert second["impact"]["down_seconds"] == 338 - 226
    assert [event["text"] for event in second["events"]][:2] == ["Started", "Loading the weights"]


def test_the_timeline_is_drawn_from_the_stats_lines(explained):
    lines = stats(50, 0, 0, 0, 0.0, 0.0) + stats(60) + stats(70, 50, prompt=0.0) + stats(80, 95) + stats(90, 80, 2)
    timeline = explained(serving() + lines + crash(95))["incidents"][0]["timeline"]
    spans = [
        (span["start"] - timeline["start"], span["end"] - span["start"], span["phase"]) for span in timeline["phases"]
    ]
    assert spans == [(0, 38, "load"), (40, 10, "idle"), (50, 10, "prefill"), (60, 10, "decode"), (70, 20, "kv_growth")]
    assert (timeline["relative"], timeline["end"] - timeline["start"]) == (True, 95)
    assert [peak["kv_usage"] for peak in timeline["peaks"]] == [0.95]


@pytest.mark.parametrize("format_", ["text", "markdown", "html", "json"])
def test_no_secret_and_no_prompt_is_printed(explain, format_):
    command = "$ HF_TOKEN=private vllm serve example/chat-8b --api-key private\n"
    request = logged("Received request a: prompt: 'private', prompt_token_ids: [31337]", 99)
    error = logs.torch_oom() + " Request: prompt='private', https://me:private@host/"
    log = (
        command
        + serving(arguments="'api_key': ['private']")
        + request
        + logs.rank_crash(0, error=error)
        + logs.engine_crash()
    )
    result = explain(log, "--format", format_)
    assert result.status == 0
    assert "448" in result.out
    assert "private" not in result.out.replace("private pools", "")
    assert "31337" not in result.out


@pytest.mark.parametrize("before", ["", ACCESS * 1500], ids=["at the head", "deep in the log"])
@pytest.mark.parametrize(
    "log",
    [
        serving() + crash(),
        serving() + stats(50, 95, 3) + stats(60, 97, 9),
        logs.start() + logs.sized() + logs.refusal(),
    ],
    ids=["crash", "pressure", "refusal"],
)
def test_its_own_output_in_the_log_changes_nothing(explained, log, before):
    expected = explained(before + log)
    report = PostMortem(from_json(Incident, expected["incidents"][0]))
    own = f"{brief(report.incident, color=True)}\n{incident_line(report)}\n{render_report(report, 'text')}"
    assert explained(before + log + own) == expected
    assert len(explained(before + log + own + serving(500) + own)["incidents"]) == len(
        explained(before + log + serving(500))["incidents"]
    )


@pytest.mark.parametrize(
    "id",
    [
        "ERROR 01-15 08:00:00 [core.py:1] torch.OutOfMemoryError: CUDA out of memory.",
        "Traceback (most recent call last):",
        "x" * 90 + " $ vllm serve other/model",
        "[rank0]:torch.OutOfMemoryError:",
        "2026-01-15T08:00:00Z",
    ],
)
def test_a_requests_id_in_its_own_output_cannot_pass_for_a_line_of_vllm(explained, id):
    assert explained(serving() + render_report(reports.probed_report(id), "text")) == explained(serving())


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("", "is empty"),
        ("\ufeff \r\n\n", "is empty"),
        (gzip.compress(b"", mtime=0), "is empty"),
        ('10.0.0.7 - - [04/Mar/2026:10:00:00 +0000] "GET /index.html HTTP/1.1" 200 612\n' * 9, "nothing of vLLM"),
        (bytes(range(256)) * 9, "nothing of vLLM"),
        (b"\x1f\x8bnot gzip at all", "damaged"),
    ],
)
def test_input_without_vllm_is_refused(explain, log, words):
    assert words in explain(log).refusal()


def test_an_error_of_another_program_is_not_blamed_on_vllm(explained):
    found = explained(logs.traceback("manage.py:<module>", "KeyError: 'name'"))
    assert (found["incidents"], found["served"]) == ([], False)
    assert "nothing of vLLM" in found["notes"][0]


@pytest.mark.parametrize(
    "excerpt",
    [
        logs.SHUTDOWN,
        '  File "/opt/env/starlette/routing.py", line 7, in app',
        "UserWarning: resource_tracker: There appear to be 1 leaked shared_memory objects",
        "flashinfer.jit: [Autotuner]: OOM detected, falling back to default tactic",
        "No available shared memory broadcast block found in 60 seconds.",
    ],
)
def test_a_harmless_excerpt_that_does_not_name_vllm_is_read(explained, excerpt):
    assert explained(excerpt)["incidents"] == []


def test_files_that_cannot_be_read(oomwatch, tmp_path):
    assert "No such file" in oomwatch("explain", tmp_path / "absent.log").refusal()
    assert "Is a directory" in oomwatch("explain", tmp_path).refusal()
    assert "more than the 64" in oomwatch("explain", *range(65)).refusal()


def test_an_archive_that_was_cut_short_is_read_as_far_as_it_goes(explained):
    found = explained(gzip.compress((serving() + crash() + ACCESS * 9).encode())[:-12])
    assert len(found["incidents"]) == 1
    assert "damaged or incomplete" in found["notes"][0]


def test_only_the_latest_incidents_that_were_survived_are_explained(explained, monkeypatch):
    monkeypatch.setattr(parser, "KEPT_SURVIVED", 2)
    episodes = [stats(at, 95, 3) + stats(at + 10, 97, 9) + stats(at + 90) for at in (50, 200, 550, 700)]
    found = explained(serving() + "".join(episodes[:2]) + crash(400) + serving(500) + "".join(episodes[2:]))
    assert [(each["fatal"], each["stamp"]) for each in found["incidents"]] == [
        (True, logs.stamp(400)),
        (False, logs.stamp(550)),
        (False, logs.stamp(700)),
    ]
    assert found["notes"][0].startswith("2 earlier incidents")


def test_a_huge_line_is_cut_with_a_note_and_keeps_both_ends(explained):
    log = (serving() + crash()).replace("block_ids=([1, ", "block_ids=([" + "1, " * MAX_LINE_BYTES)
    found = explained(log)
    assert found["incidents"][0]["summary"] == explained(serving() + crash())["incidents"][0]["summary"]
    assert found["notes"] == ["In stdin, 1 line was longer than 512 KiB. Both ends were kept."]


def test_a_long_log_with_its_newest_line_first(explained):
    log = serving() + "".join(stats(second) + ACCESS * 20 for second in range(50, 3000)) + crash(3000)
    forward, backward = explained(log), explained("\n".join(reversed(log.split("\n"))))
    assert [each["id"] for each in backward["incidents"]] == [each["id"] for each in forward["incidents"]] != []
    assert backward["ledger"] == forward["ledger"]


def test_progress_is_shown_only_on_a_terminal(tmp_path):
    path = tmp_path / "long.log"
    path.write_text(serving() + ACCESS * 130_000)
    command = [sys.executable, "-m", "oomwatch", "explain", path]
    terminal, its_end = pty.openpty()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=its_end, check=True)
    shown = os.read(terminal, 4096).decode()
    os.close(terminal)
    os.close(its_end)
    assert "long.log: 8" in shown
    assert shown.endswith("\r\x1b[K")
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize("format", ["text", "markdown", "html", "json"])
def test_several_starts_are_listed_with_what_has_shrunk_in_every_format(explain, format):
    one, two = start_log(), start_log("0.19.1", "06-01", weights=15.25, pool=5)
    text = " ".join(explain(one + two, "--format", format).out.split())
    assert "03-04 10:00:00" in text and "06-01 10:00:00" in text and "What grew: the weights by 1 GiB" in text
    assert "from 0.19.0 to 0.19.1" in text
    assert ("03-04 10:00:00" in explain(one, "--format", format).out) == (format == "json")


def test_the_report_of_a_failure_after_an_upgrade_says_what_had_shrunk(explain):
    log = (
        start_log()
        + start_log("0.19.1", "06-01", pool=5, stops=False)
        + vllm_log.prefill_oom().replace("03-04", "06-01")
    )
    assert "The KV pool is 1 GiB smaller" in explain(log).out.partition("\nFix")[0]

import json
from dataclasses import replace

import pytest

from oomwatch.report.record import read_reports
from oomwatch.report.rehearsal import render_rehearsal
from tests.support import reports
from tests.support.html_tree import Page
from tests.support.rehearsals import cured, failed

FOR_PEOPLE = ("text", "markdown", "html")


def words(rehearsal, format):
    text = render_rehearsal(rehearsal, format)
    return Page(text).text if format == "html" else " ".join(text.replace("`", "").replace("\\", "").split())


def test_json_has_the_contract_s_fields_and_its_incidents_can_be_read_back():
    text = render_rehearsal(failed(), "json")
    answer = json.loads(text)
    assert {"survived", "simulated", "command", "ledger", "loads", "incidents", "attempts"} <= answer.keys()
    assert {"name", "survived", "phase", "working_bytes", "headroom_bytes"} <= answer["loads"][0].keys()
    assert "reports" not in answer and read_reports([text]) == failed().reports


@pytest.mark.parametrize("format", FOR_PEOPLE)
def test_a_failure_has_its_line_its_loads_and_its_post_mortem(format):
    text = words(failed(), format).replace("| ", "")
    parts = [
        "Runs out of memory in prefill",
        "long-prompt survived prefill 512 MiB 1.25 GiB 3 s 1 prompt of 32,767 tokens",
        "full-batch refused - - - <1 s",
        "prompt-logprobs failed prefill",
        "full-pool not sent",
        "/logs/attempt-1/vllm.log",
        "Out of GPU memory during prefill, GPU 0",
        "Where the memory went",
        "Tried to allocate",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and text.count("Where the memory went") == 1 and "Attempts" not in text
    assert "status 400" in text


@pytest.mark.parametrize("format", FOR_PEOPLE)
def test_a_cure_has_the_proven_command_the_attempts_and_the_ledger(format):
    text = words(cured(), format).replace("→", "->")
    assert reports.COMMAND in text and "Checked by a restart" in text and "Where the memory went" in text
    assert "Your command: failed under the load prompt-logprobs (logprobs)." in text
    assert "--gpu-memory-utilization 0.95 -> 0.9: survived." in text


def test_a_simulated_result_says_so_in_its_first_line_and_a_real_one_nowhere():
    for format in ("text", "markdown"):
        assert "simulated" in render_rehearsal(cured(), format).splitlines()[0]
    assert "<title>[simulated] Survives" in render_rehearsal(cured(), "html")
    assert "[simulated] Runs out" in render_rehearsal(failed(), "text").partition("In short")[2]
    assert not any("simulated" in words(replace(cured(), simulated=False), each).lower() for each in FOR_PEOPLE)


@pytest.mark.parametrize("rehearsal", [failed(), cured()])
def test_foreign_text_stays_text(rehearsal):
    plain, hostile = reports.poisoned(rehearsal, "x " * reports.HOSTILE.count(" ")), reports.poisoned(rehearsal)
    assert render_rehearsal(hostile, "text").replace("\n", "").isprintable()
    assert "img" not in [tag for tag, _ in Page(render_rehearsal(hostile, "html")).elements]
    tables = [[line for line in render_rehearsal(each, "markdown").splitlines() if line.startswith("|")] for each in (plain, hostile)]  # fmt: skip
    assert len(tables[0]) == len(tables[1])
    assert [line.replace("\\|", "").count("|") for line in tables[1]] == [line.count("|") for line in tables[0]]

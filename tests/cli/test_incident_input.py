import gzip
import json
import os

import pytest

from oomwatch.cli.incident_input import read_incident
from oomwatch.records.batch import Batch
from oomwatch.records.errors import UserError
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.report.record import incident_line
from oomwatch.report.render import render_explanation, render_report
from oomwatch.store.store import Store
from tests.drills.test_replay import lines
from tests.support import vllm_log
from tests.support.reports import START, incident

REPORTS = [
    PostMortem(incident(id="aa11", time=START)),
    PostMortem(incident(id="bb22", time=START + 1)),
    PostMortem(incident(id="cc33", time=START + 2, cause="no_kv_budget", phase="load")),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_id_its_start_or_latest_come_from_the_store(tmp_path):
    with Store.open(tmp_path / "data") as store:
        store.write(Batch(reports=REPORTS))
    assert [read_incident(id, tmp_path / "data").id for id in ("aa11", "b", "latest")] == ["aa11", "bb22", "cc33"]
    with pytest.raises(UserError, match="no incident 'dd'"):
        read_incident("dd", tmp_path / "data")


@pytest.mark.parametrize(
    "text", [render_explanation(Explanation(REPORTS), "json"), "\n".join(["noise", *map(incident_line, REPORTS)])]
)
def test_a_file_stands_for_its_last_incident_that_can_be_replayed(tmp_path, text):
    (tmp_path / "saved").write_text(text)
    assert [read_incident(origin, tmp_path).id for origin in ("saved", "saved#aa", "saved#cc33")] == ["bb22", "aa11", "cc33"]  # fmt: skip


@pytest.mark.parametrize("name", ["beef", "report#1.json"])
def test_a_file_wins_over_an_id(tmp_path, name):
    (tmp_path / name).write_text(render_report(REPORTS[2], "json"))
    assert read_incident(name, tmp_path).id == "cc33"


def test_a_raw_log_is_explained(tmp_path):
    log = "".join(event["log"] for event in map(json.loads, lines("4-bit-logprobs-0.19.0")) if "log" in event)
    (tmp_path / "vllm.log.gz").write_bytes(gzip.compress(log.encode()))
    found = read_incident("vllm.log.gz", tmp_path)
    assert (found.cause, found.requests[0].prompt_tokens) == ("logprobs", 7000)
    assert read_incident(f"vllm.log.gz#{found.id}", tmp_path) == found


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        ("gone.log", "cannot read gone.log"),
        ("healthy.log", "no incidents in healthy.log"),
        ("notes.txt", "Found nothing of vLLM"),
        ("pipe", "regular file"),
        ("-", "regular file"),
    ],
)
def test_what_holds_no_incident_is_refused(tmp_path, origin, words):
    (tmp_path / "healthy.log").write_text(vllm_log.start_up() + vllm_log.ready())
    (tmp_path / "notes.txt").write_text("Buy milk.\n")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match=words):
        read_incident(origin, tmp_path)

import gzip
import json
import os
import shlex
import subprocess
import sys

import pytest

from oomwatch.records.batch import Batch
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import incident_line
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.command_line import runner

OLD = reports.report(id="aa11", title="The old one")
NEW = reports.report(id="aa22", title="The new one", time=reports.START + 900, provenance="simulated")


@pytest.fixture
def run(monkeypatch, capsys):
    return runner(monkeypatch, capsys)


@pytest.fixture(params=["daemon running", "daemon gone", "log"])
def origin(request, tmp_path):
    if request.param == "log":
        (tmp_path / "log").write_text(f"starting\n{incident_line(OLD)}\nINFO\n{incident_line(NEW)}\n")
        yield ["--from", tmp_path / "log"]
        return
    with Store.open(tmp_path) as store:
        store.write(Batch(reports=[OLD, NEW]))
        if request.param == "daemon gone":
            store.close()
        yield ["--data-dir", tmp_path]


def test_incidents_are_listed_newest_first(run, origin):
    lines = run("report", *origin).out.splitlines()
    assert lines[1].split() == ["aa22", "2026-05-28", "20:41:40", "UTC", "fatal", "[simulated]", "The", "new", "one"]
    assert lines[2].startswith("aa11")
    listed = json.loads(run("report", *origin, "--format", "json").out)
    assert [incident["id"] for incident in listed["incidents"]] == ["aa22", "aa11"]


def test_one_is_chosen_by_id_by_its_start_or_as_the_latest(run, origin):
    assert run("report", "aa11", *origin).out.startswith("The old one\n")
    assert run("report", "aa1", *origin, "--format", "markdown").out.startswith("# The old one\n")
    latest = json.loads(run("report", "latest", *origin, "--format", "json").out)
    assert latest["id"] == "aa22"
    assert latest["timeline"]["samples"]
    assert "<h1>The new one</h1>" in run("report", *origin, "--format", "html").out


def test_an_unknown_or_ambiguous_id_is_refused(run, origin):
    assert "no incident 'zz'" in run("report", "zz", *origin).refusal()
    assert "2 incidents' ids start with 'aa'" in run("report", "aa", *origin).refusal()


def test_a_long_list_is_cut_for_people_and_whole_for_programs(run, tmp_path):
    with Store.open(tmp_path) as store:
        store.write(Batch(reports=[PostMortem(reports.incident(id=f"id{number}")) for number in range(230)]))
    text = run("report", "--data-dir", tmp_path).out
    assert text.count("\nid") == 50
    assert "the latest 50" in text
    listed = json.loads(run("report", "--data-dir", tmp_path, "--format", "json").out)["incidents"]
    assert len({incident["id"] for incident in listed}) == 230


def test_an_empty_store_and_a_missing_one_differ(run, tmp_path):
    assert "no store in" in run("report", "--data-dir", tmp_path / "absent").refusal()
    assert not (tmp_path / "absent").exists()
    Store.open(tmp_path).close()
    assert run("report", "--data-dir", tmp_path).out == "No incidents.\n"
    assert "no incidents" in run("report", "latest", "--data-dir", tmp_path).refusal()


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.encode("utf-16"), lambda text: gzip.compress(text.encode())]
)
def test_a_files_only_incident_is_rendered(run, tmp_path, encode):
    (tmp_path / "log").write_bytes(encode(f"starting\r\n{incident_line(OLD)}\r\n"))
    assert run("report", "--from", tmp_path / "log").out.startswith("The old one\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"INFO vLLM\n", "oomwatch explain"), (bytes(range(256)), "no oomwatch incident"), (gzip.compress(b"x" * 99, mtime=0)[:-9], "cannot read")],
)  # fmt: skip
def test_unusable_files_are_refused(run, tmp_path, content, cause):
    (tmp_path / "log").write_bytes(content)
    assert cause in run("report", "--from", tmp_path / "log").refusal()


def test_a_missing_file_a_folder_and_an_endless_line_are_refused(run, tmp_path):
    assert "No such file" in run("report", "--from", tmp_path / "absent").refusal()
    assert "Is a directory" in run("report", "--from", tmp_path).refusal()
    assert "a line of over 64 MiB" in run("report", "--from", "/dev/zero").refusal()


def test_from_wins_over_the_data_dir_variable_but_not_over_its_flag(run, tmp_path, monkeypatch):
    (tmp_path / "log").write_text(incident_line(OLD))
    assert "not both" in run("report", "--from", tmp_path / "log", "--data-dir", tmp_path).refusal()
    monkeypatch.setenv("OOMWATCH_DATA_DIR", str(tmp_path))
    assert run("report", "--from", tmp_path / "log").out.startswith("The old one")


def test_standard_input_is_read_and_any_locale_is_written():
    result = subprocess.run(
        [sys.executable, "-m", "oomwatch", "report", "--from", "-"],
        input=incident_line(reports.report(title="模型")).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert result.stdout.decode().startswith("模型\n"), result.stderr


@pytest.mark.parametrize(
    ("script", "status", "complaint"),
    [
        ('"$@" <log >/dev/full', 2, "cannot write the result: No space left on device"),
        ('ulimit -f 1; PYTHONUNBUFFERED=1 "$@" <log >cut', 2, "cannot write the result: File too large"),
        ('"$@" <&-', 2, "no oomwatch incident in standard input"),
        ('"$@" <log >&-', 0, ""),
    ],
)
def test_a_full_or_closed_stream_gets_one_line_at_most(tmp_path, script, status, complaint):
    (tmp_path / "log").write_text(incident_line(OLD))
    command = ["sh", "-c", script, "sh", sys.executable, "-B", "-m", "oomwatch", "report", "--from", "-"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (status, bool(complaint)), result.stderr
    assert complaint in result.stderr


def test_the_replay_command_names_where_the_incident_was_read(run, tmp_path, monkeypatch):
    def options(*arguments):
        replay = json.loads(run("report", "aa11", "--format", "json", *arguments).out)["replay"]
        return shlex.split(replay.split(" -- ")[0])[3:]

    monkeypatch.chdir(tmp_path)
    with Store.open(tmp_path / "oomwatch") as store:
        store.write(Batch(reports=[OLD]))
    assert options("--data-dir", "oomwatch") == ["aa11", "--data-dir", str(tmp_path / "oomwatch")]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert options() == ["aa11"]
    (tmp_path / "one.log").write_text(incident_line(OLD))
    (tmp_path / "two.log").write_text(f"{incident_line(NEW)}\n{incident_line(OLD)}")
    assert options("--from", "one.log") == ["one.log"]
    assert options("--from", "two.log") == ["two.log#aa11"]

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oomwatch.notify import notifier as notifier_module
from oomwatch.notify.background_queue import MAX_JOBS
from oomwatch.notify.notifier import Notifier
from oomwatch.records.batch import Batch
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.units import MIB
from oomwatch.report.record import read_reports, report_from_json
from oomwatch.report.terminal import brief
from oomwatch.store import store as store_module
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.daemon import eventually
from tests.support.history import folder_bytes, refusing_writes

REPORT = reports.report()
ID = REPORT.incident.id


class Stream(io.StringIO):
    def __init__(self):
        super().__init__()
        self.writes = []

    def write(self, text):
        self.writes.append(text)
        return super().write(text)


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path, retention_bytes=4 * MIB) as opened:
        yield opened


def notifier_of(store, out=None, err=None, **options):
    return Notifier(store, out=out or Stream(), err=err or Stream(), **options)


def announce(notifier, store, report, first=True):
    store.write(Batch(reports=[report]))
    notifier.publish(report, first)


def saved(store, id_=ID):
    return report_from_json(json.loads((store.data_dir / f"reports/{id_}.json").read_text()))


def test_an_incident_arrives_as_files_a_summary_and_one_line(store):
    out, err = Stream(), Stream()
    notifier = notifier_of(store, out, err, public_url=lambda: "https://ops.test/a/")
    announce(notifier, store, REPORT)
    notifier.close(60)
    assert sorted(os.listdir(store.data_dir / "reports")) == [f"{ID}.html", f"{ID}.json", f"{ID}.md"]
    assert saved(store) == REPORT
    assert brief(REPORT.incident).rstrip() in err.getvalue()
    assert f"https://ops.test/a/api/v1/incidents/{ID}/report" in err.getvalue()
    (line,) = out.writes
    assert line.index("\n") == len(line) - 1
    assert [report.incident for report in read_reports([line])] == [REPORT.incident]


def test_a_revision_updates_files_and_line_and_is_announced_only_if_the_verdict_changes(store):
    out, err = Stream(), Stream()
    notifier = notifier_of(store, out, err)
    announce(notifier, store, REPORT)
    revised = reports.incident(summary="More is known.")
    announce(notifier, store, PostMortem(revised), first=False)
    notifier.close(60)
    assert saved(store) == PostMortem(revised, REPORT.timeline)
    assert read_reports(out.writes[-1:])[0].incident == revised and read_reports(out.writes[-1:])[0].timeline
    assert len(err.writes) == 1
    announce(notifier, store, PostMortem(reports.incident(cause="other_process")), first=False)
    notifier.close(60)
    assert len(err.writes) == 2 and "revised" in err.writes[1]
    announce(notifier, store, PostMortem(reports.incident(cause="other_process", fatal=False)), first=False)
    notifier.close(60)
    assert len(err.writes) == 3 and "not fatal" in err.writes[2]


def test_an_id_cannot_name_a_file_elsewhere(store):
    notifier = notifier_of(store)
    announce(notifier, store, PostMortem(reports.incident(id="../../x")))
    notifier.close(60)
    assert saved(store, "______x").incident.id == "../../x"


def test_a_crash_loop_s_files_stay_within_the_limit(store):
    notifier = notifier_of(store)
    for number in range(8):
        announce(notifier, store, reports.report(id=f"loop{number}"))
    notifier.close(60)
    assert folder_bytes(store.data_dir / "reports") <= 4 * MIB / 8
    assert saved(store, "loop7").timeline == REPORT.timeline
    kept = {path.name: path.stat().st_mtime_ns for path in store.data_dir.glob("reports/*")}
    assert "loop0.html" not in kept
    notifier_of(store).close(60)
    assert {path.name: path.stat().st_mtime_ns for path in store.data_dir.glob("reports/*")} == kept


def test_on_a_full_disk_the_streams_go_on_and_the_files_follow(store, monkeypatch):
    monkeypatch.setattr(notifier_module, "FILE_RETRY_SECONDS", 0.05)
    out, err = Stream(), Stream()
    notifier = notifier_of(store, out, err)
    with refusing_writes():
        announce(notifier, store, REPORT)
        eventually(lambda: out.writes and "cannot write report files" in err.getvalue())
        assert not list(store.data_dir.glob("reports/[!.]*"))
    eventually((store.data_dir / f"reports/{ID}.json").exists)
    notifier.close(60)
    assert saved(store) == REPORT and len(os.listdir(store.data_dir / "reports")) == 3
    assert err.getvalue().count("cannot write") == 1


def test_trouble_with_the_store_is_said_once_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "RETRY_SECONDS", 0)
    (tmp_path / "oomwatch.db").write_text("garbage" * 200)
    err = Stream()
    with Store.open(tmp_path) as store:
        notifier = notifier_of(store, err=err)
        with refusing_writes():
            for _ in range(3):
                store.write(Batch(memos={"a": "b"}))
        notifier.close(60)
        store.write(Batch())
        notifier.close(60)
    corrupt, full, recovered = err.writes
    assert "set aside as oomwatch.db.corrupt-" in corrupt and "can't be written" in full and "again" in recovered


def test_files_that_a_kill_prevented_are_written_at_the_next_start(tmp_path):
    store = Store.open(tmp_path)
    notifier = notifier_of(store)
    for id_ in ("whole", "revised", "half"):
        announce(notifier, store, reports.report(id=id_))
    notifier.close(60)
    folder = store.data_dir / "reports"
    untouched = (folder / "whole.html").stat().st_ino
    (folder / "half.md").rename(folder / ".half.md.part")
    later = [reports.report(id="revised", summary="More is known."), reports.report(id="a"), reports.report(id="b")]
    store.write(Batch(reports=later))
    out, err = Stream(), Stream()
    notifier_of(store, out, err).close(60)
    store.close()
    assert [saved(store, report.incident.id) for report in later] == later
    assert "More is known." in (folder / "revised.html").read_text()
    assert (len(os.listdir(folder)), (folder / "half.md").exists()) == (15, True)
    assert (folder / "whole.html").stat().st_ino == untouched and out.writes == err.writes == []


@pytest.mark.parametrize("broken", ["out", "err"])
@pytest.mark.parametrize("fault", ["reader gone", "closed", "blocked"])
def test_a_broken_stream_harms_nothing_else(store, broken, fault):
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "w") as stream:
        if fault == "blocked":
            os.set_blocking(writing, False)
            os.write(writing, bytes(MIB))
            os.set_blocking(writing, True)
        else:
            (reader if fault == "reader gone" else stream).close()
        sound = Stream()
        notifier = notifier_of(store, **{"out": sound, "err": sound, broken: stream})
        for id_ in ("first", "second"):
            announce(notifier, store, PostMortem(reports.incident(id=id_)))
        eventually(lambda: len(sound.writes) == 2 and (store.data_dir / "reports/second.json").exists())
        notifier.close(0.01)
        reader.close()
        notifier.close(60)


def test_a_blocked_stream_keeps_a_bounded_backlog_and_gets_whole_lines_later(store, monkeypatch):
    monkeypatch.setattr(notifier_module, "FILE_FORMATS", {})
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with open(reading) as reader, open(writing, "w") as stream:
        notifier = notifier_of(store, stream)
        for number in range(2 * MAX_JOBS):
            notifier.publish(PostMortem(reports.incident(id=str(number))), True)
        found = []
        while str(2 * MAX_JOBS - 1) not in found:
            found.append(json.loads(reader.readline())["oomwatch_incident"]["id"])
        notifier.close(60)
    assert MAX_JOBS <= len(found) < 2 * MAX_JOBS


def test_a_process_whose_output_is_blocked_still_exits(tmp_path):
    script = """
import sys
from pathlib import Path
from oomwatch.notify.notifier import Notifier
from oomwatch.store.store import Store
from tests.support import reports
notifier = Notifier(Store.open(Path(sys.argv[1])), out=sys.stdout, err=sys.stderr)
notifier.publish(reports.report(summary="long " * 30000), True)
notifier.close(1)
sys.stdout.flush()
"""
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.wait(60) == 0

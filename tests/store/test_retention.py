import math
import os
import sqlite3
from contextlib import closing

from oomwatch.records.batch import Batch
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import PhaseSpan, Sample
from oomwatch.records.units import MIB
from oomwatch.store import disk
from oomwatch.store import store as store_module
from oomwatch.store.folder import write_report_file
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.history import START, busy, folder_bytes, record

LIMIT = MIB
TIMELINE = reports.timeline()


def crash(number, fingerprint="loop"):
    incident = reports.incident(id=f"{fingerprint}{number}", fingerprint=fingerprint, time=START + number)
    return Batch(reports=[PostMortem(incident, TIMELINE)])


def test_history_expires_and_an_incident_keeps_its_timeline(folder):
    with Store.open(folder, retention_seconds=600) as store:
        store.write(Batch(reports=[reports.report()]))
        record(store, START, START + 1500, trace_every=100)
        store.write(Batch(samples=[Sample(START + 899, "idle", running=9999)]))
        store.prune(START + 1500)
        kept = busy(START + 900, START + 1500, trace_every=100)
        timeline = store.timeline(0, math.inf)
        assert (timeline.samples, timeline.phases) == (kept.samples, kept.phases)
        assert (timeline.peaks, timeline.traces) == (kept.peaks, kept.traces)
        assert store.timeline(0, math.inf, max_samples=1).samples[0].running < 9999
        store.prune(START + 400 * 86400)
        assert store.timeline(0, math.inf).samples == []
        assert store.report(reports.incident().id) == reports.report()


def test_a_span_that_reaches_past_the_age_limit_is_cut_there(folder):
    with Store.open(folder, retention_seconds=600) as store:
        store.write(Batch(phases=[PhaseSpan(START, START + 6000, "idle")]))
        store.prune(START + 6000)
        assert store.timeline(0, math.inf).phases == [PhaseSpan(START + 5400, START + 6000, "idle")]


def test_the_folder_never_exceeds_the_size_limit_and_the_newest_stays(folder):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        for second in range(START, START + 2400, 10):
            store.write(busy(second, second + 10, gpus=8, trace_every=10))
            assert folder_bytes(folder) <= LIMIT
        assert store.state().size_bytes == folder_bytes(folder)
        assert store.timeline(START, START + 300).samples == []
        assert store.timeline(START + 1800, START + 2400).samples == busy(START + 1800, START + 2400, gpus=8).samples


def test_traces_give_way_before_samples(folder):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        record(store, START, START + 1800, seconds_at_once=10, trace_every=3)
        assert store.timeline(START, START + 60).traces == []
        assert len(store.timeline(START, START + 59).samples) == 60
        assert store.timeline(START + 1700, START + 1800).traces


def test_after_the_clock_is_set_back_the_future_goes_first(folder):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        record(store, START + 86400, START + 86400 + 1800, gpus=8)
        record(store, START, START + 900, gpus=8)
        assert len(store.timeline(START, START + 900).samples) == 900
        assert store.timeline(START + 86400, START + 86400 + 900).samples == []


def test_a_crash_loop_pushes_out_neither_other_incidents_nor_history_and_is_still_counted(folder):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        record(store, START, START + 600)
        store.write(crash(0, "other"))
        for number in range(200):
            store.write(crash(number))
            assert folder_bytes(folder) <= LIMIT
        kept = [incident.id for incident in store.incidents(1000)]
        assert len(kept) < 200
        assert kept[:3] == ["loop199", "loop198", "loop197"]
        assert {"loop0", "other0"} < set(kept)
        assert store.repeats("loop") == (200, START)
        assert len(store.timeline(START, START + 600).samples) == 600


def test_different_incidents_go_oldest_first(folder):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        for number in range(300):
            incident = reports.incident(id=str(number), fingerprint=str(number), time=START + number)
            store.write(Batch(reports=[PostMortem(incident)]))
        kept = [int(incident.id) for incident in store.incidents(1000)]
        assert 20 < len(kept) < 300
        assert kept == list(range(299, 299 - len(kept), -1))


def test_a_lower_limit_shrinks_the_folder_a_little_with_each_write(folder, monkeypatch):
    monkeypatch.setattr(disk, "SHRINK_BYTES", LIMIT // 16)
    with Store.open(folder) as store:
        record(store, START, START + 4200, gpus=8)
    assert folder_bytes(folder) > LIMIT
    with Store.open(folder, retention_bytes=LIMIT) as store:
        store.prune(START + 4200)
        assert folder_bytes(folder) > LIMIT
        for second in range(START + 4200, START + 4230):
            store.write(busy(second, second + 1))
        assert folder_bytes(folder) <= LIMIT
        assert len(store.timeline(START + 3600, START + 4199).samples) == 600


def test_report_files_keep_to_their_share_and_a_user_s_own_files_stay(folder):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        for number in range(10):
            for extension in ("html", "md"):
                write_report_file(folder, f"r{number}", extension, b"x" * 24576)
                os.utime(folder / f"reports/r{number}.{extension}", (number, number))
        (folder / "reports/notes.txt").write_text("mine")
        store.trim_report_files()
    assert sorted(os.listdir(folder / "reports")) == ["notes.txt", "r8.html", "r8.md", "r9.html", "r9.md"]


def test_a_reader_that_never_lets_go_cannot_grow_the_log(folder, monkeypatch):
    with Store.open(folder, retention_bytes=LIMIT) as store:
        with closing(sqlite3.connect(folder / "oomwatch.db", isolation_level=None)) as outsider:
            outsider.execute("BEGIN")
            outsider.execute("SELECT * FROM recent").fetchall()
            record(store, START, START + 400, seconds_at_once=1)
            assert folder_bytes(folder) <= LIMIT
            assert "locked by a reader" in store.state().reason
        monkeypatch.setattr(store_module.time, "monotonic", lambda: math.inf)
        store.write(Batch())
        assert store.state().writable
        assert len(store.timeline(START, START + 400).samples) == 400

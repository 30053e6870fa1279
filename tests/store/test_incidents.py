import math
import time

from oomwatch.records.batch import Batch
from oomwatch.records.postmortem import PostMortem
from oomwatch.store import incidents
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.history import START


def add(store, id, **fields):
    store.write(Batch(reports=[PostMortem(reports.incident(id=id, **fields))]))


def ids(found):
    return [incident.id for incident in found]


def test_a_report_and_memos_survive_a_restart(folder):
    report = reports.poisoned(reports.report())
    report.incident.id, report.incident.fingerprint = "a1", "f1"
    with Store.open(folder) as store:
        store.write(Batch(reports=[report], memos={"kept": reports.HOSTILE, "removed": "1", "empty": ""}))
        store.write(Batch(memos={"removed": None}))
    with Store.open(folder) as store:
        assert store.report("a1") == report
        assert [store.memo(key) for key in ("kept", "removed", "empty", "never")] == [reports.HOSTILE, None, "", None]
        assert store.report("a1' OR 1=1 --") is store.report("\udc80") is None


def test_a_revision_keeps_the_timeline_and_counts_once(store):
    report = reports.report(id="a", fingerprint="early")
    store.write(Batch(reports=[report]))
    add(store, "a", summary="Better.", fingerprint="late")
    assert [incident.summary for incident in store.incidents()] == ["Better."]
    assert store.report("a").timeline == report.timeline
    assert (store.repeats("early"), store.repeats("late")) == ((0, None), (1, report.incident.time))


def test_an_incident_without_a_time_sorts_by_when_it_was_first_stored(store):
    add(store, "future", time=time.time() + 1e6)
    add(store, "first", time=None)
    add(store, "second", time=None)
    add(store, "past", time=1000)
    add(store, "first", time=None, summary="Revised.")
    assert ids(store.incidents()) == ["future", "second", "first", "past"]
    assert ids(store.incidents(10, before=1001)) == ["past"]
    assert store.incidents(10, before=1000) == store.incidents(10, before="unknown") == []


def test_paging_by_id_loses_nothing_among_equal_and_missing_times(store):
    for number in range(20):
        add(store, f"i{number}", time=(1000, None, math.nan, 2000)[number % 4])
    paged = store.incidents(3)
    while page := store.incidents(3, before=paged[-1].id):
        paged += page
    assert ids(paged) == ids(store.incidents())
    assert len(set(ids(paged))) == 20


def test_marks_are_those_that_touch_the_range(store):
    add(store, "before", time=START - 900, end=START - 900)
    add(store, "abandoned", time=START - 800, end=None, fatal=False)
    add(store, "reaching in", time=START - 700, end=START + 1, fatal=False)
    add(store, "open", time=START - 10, end=None, fatal=False)
    add(store, "inside", time=START + 5, end=START + 5)
    add(store, "after", time=START + 11, end=START + 11)
    add(store, "timeless", time=None, end=None)
    assert ids(store.timeline(START, START + 10).incidents) == ["reaching in", "open", "inside"]
    assert store.timeline(START + 5, START + 5).incidents[-1] == reports.mark(store.report("inside").incident)


def test_marks_are_bounded(store, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_MARKS", 3)
    for number in range(5):
        add(store, str(number), time=START + number)
    assert ids(store.timeline(START, START + 9).incidents) == ["2", "3", "4"]


def test_an_incident_in_a_later_release_s_words_is_passed_over_and_harms_nothing(store):
    for number, cause in enumerate(["killed", "a_later_cause", "a_later_cause", "killed"]):
        add(store, str(number), time=START + number, cause=cause)
    assert ids(store.incidents(2)) == ["3", "0"]
    assert ids(store.timeline(START, START + 9).incidents) == ["0", "3"]
    assert store.state().reason is None

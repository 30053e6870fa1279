import dataclasses
import json
import re

import httpx
import pytest

from oomwatch.records.batch import Batch
from oomwatch.records.incident import Change, Comparison, Forecast
from oomwatch.records.machine import HostState, Workload
from oomwatch.records.observation import SourceState
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.snapshot import Snapshot, StorageState
from oomwatch.report.live_view import pressing_incident
from tests.support import reports
from tests.support.history import kept_start
from tests.support.html_tree import Page
from tests.support.page_server import page_server


@pytest.fixture
def server(tmp_path):
    with page_server(tmp_path) as server:
        yield server


def get(server, path="/"):
    return Page(httpx.get(server.url + path, trust_env=False, timeout=60).raise_for_status().text)


def test_a_crash_loop_takes_one_row_of_the_starts_and_links_to_its_report(server):
    upgrade = Comparison("s1", [Change("version", "0.19.0", "0.35.0", "set")])
    failed = {
        "served": False,
        "outcome": "failed",
        "cause": "no_kv_budget",
        "incident_id": "f00d",
        "comparison": upgrade,
    }
    server.store.write(Batch(starts=[kept_start(1), *(kept_start(n, "0.35.0", **failed) for n in range(2, 42))]))
    page = get(server, "/?part=now")
    for phrase in ["failed to start after 90 s: no_kv_budget", "last of 40 starts", "0.19.0 → 0.35.0", "KV pool 6 GiB"]:
        assert phrase in page.text
    assert ("a", {"href": "api/v1/incidents/f00d/report?format=html"}) in page.elements


def test_the_page_shows_the_present_and_the_past(server):
    server.record(reports.report())
    text = get(server).text
    for phrase in [
        "Out of GPU memory during prefill, GPU 0 20 s ago",
        "Fix: --gpu-memory-utilization 0.95 → 0.9",
        "Phase decode",
        "GPU headroom 128 MiB",
        "KV pool in use 62%",
        "4 running 2 waiting, 3 preemptions",
        "Only 128 MiB were left at the worst peak",
        "GPU 0 memory peak 23.9 GiB of 24 GiB",
        "+22 GiB +896 MiB +64 MiB",
        "No log is followed. Pass --log FILE.",
    ]:
        assert phrase in text


def test_every_link_is_relative_and_leads_somewhere(server):
    server.record(reports.report())
    targets = {target for target in get(server).values("href") if not target.startswith("data:")}
    assert "api/v1/incidents/a1b2c3d4/report?format=html" in targets
    for target in targets:
        assert target.startswith(("api/", "?"))
        assert "Out of GPU memory" in get(server, f"/{target}").text


def test_a_daemon_that_knows_nothing_shows_no_zero(server):
    server.current = Snapshot(reports.START, sources=[SourceState("nvml", "down", "No driver", "Install it", 90)])
    text = get(server).text
    for label in ("Phase", "GPU headroom", "KV pool in use", "Requests", "Host memory"):
        assert f"{label} unknown" in text
    assert "Nothing has been recorded" in text
    assert "No driver. Last read 90 s ago. Install it." in text
    assert not re.search(r"None|\b0 B|\b0%", text)


def test_figures_of_a_dead_server_say_why_they_are_missing(server):
    server.advance(0, phase="down", workload=Workload(), host=HostState())
    text = get(server).text
    assert "KV pool in use unknown vLLM is down" in text
    assert "Where the memory went" not in text
    assert "GPU 0: Xorg (PID 77, another process) holds 768 MiB" in text


def test_a_full_disk_is_a_warning_at_the_top(server):
    server.advance(0, storage=StorageState(False, 0, "No space left", "Free some"))
    text = get(server).text
    assert text.index("Nothing is being saved to disk. No space left. Free some.") < text.index("Timeline")


def test_a_stall_comes_first_and_once(server):
    server.advance(0, phase="unknown", warnings=[Forecast("stalled", "Stalled: <b> is stopped.", "Restart.")])
    text = get(server).text
    assert text.count("Stalled: <b> is stopped.") == 1
    assert text.index("Stalled: <b> is stopped. Restart.") < text.index("Phase unknown stalled")


def test_the_range_decides_what_is_drawn(server):
    server.record(reports.report())
    seconds = [
        json.loads(get(server, f"/?part=timeline&range={name}").values("data-hover")[0])["seconds"]
        for name in ("2m", "7d")
    ]
    assert seconds == [120, 220]
    assert httpx.get(server.url + "/?range=9y", trust_env=False).status_code == 422


def test_a_new_incident_appears_at_once(server):
    server.record(reports.report())
    get(server)
    new = reports.incident(id="new", title="Another failure", time=reports.START + 215)
    server.record(PostMortem(new))
    server.advance(0, last_incident=reports.mark(new))
    assert "Another failure" in get(server, "/?part=timeline").text
    assert "oomwatch-new.html" in get(server, "/?part=now").values("download")


def test_many_viewers_share_one_reading_of_the_store(server, monkeypatch):
    server.record(reports.report())
    reads, read = [], server.store.timeline
    monkeypatch.setattr(server.store, "timeline", lambda *arguments: reads.append(arguments) or read(*arguments))
    for _ in range(3):
        get(server, "/?part=timeline")
    assert len(reads) == 1
    server.advance(2)
    get(server, "/?part=timeline")
    assert len(reads) == 2


@pytest.mark.parametrize("path", ["/", "/?part=now", "/?part=timeline"])
def test_simulated_data_is_marked_in_every_part(server, path):
    server.record(reports.report(provenance="simulated"))
    server.advance(0, provenance="simulated")
    assert "Simulated" in get(server, path).text


def test_foreign_text_stays_text(tmp_path):
    pages = []
    for text in (reports.HOSTILE.replace("\ud800", ""), "x"):
        with page_server(tmp_path / str(len(pages))) as server:
            server.record(reports.poisoned(reports.report(), text))
            server.current = reports.poisoned(reports.snapshot(provenance="replay", notice="Demo"), text)
            pages.append(get(server))
    assert pages[0].shape() == pages[1].shape()
    assert '<img src=x onerror="alert(1)">\\x1b' in pages[0].text


@pytest.mark.parametrize(
    ("age", "phase", "fatal", "ended", "shown"),
    [(60, "idle", True, True, True), (7200, "idle", True, True, False), (7200, "down", True, True, True),
     (7200, "kv_growth", False, False, True), (7200, "idle", False, True, False)],
)  # fmt: skip
def test_an_incident_heads_the_page_while_it_matters(age, phase, fatal, ended, shown):
    mark = dataclasses.replace(reports.mark(reports.incident()), time=100, end=100 if ended else None, fatal=fatal)
    assert (pressing_incident(Snapshot(100 + age, phase, last_incident=mark)) is not None) == shown

import math
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from oomwatch.records.batch import Batch
from oomwatch.records.errors import UserError
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import PhaseSpan
from oomwatch.records.units import KIB
from oomwatch.store import store as store_module
from oomwatch.store.store import Store
from tests.store.killed_writer import INCIDENT_EVERY
from tests.support import reports
from tests.support.history import START, busy, record, refusing_writes, without_write_access

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(store_module, "RETRY_SECONDS", 0)


@contextmanager
def writer(folder, first):
    command = [sys.executable, "-m", "tests.store.killed_writer", folder, str(first)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_kill_at_any_moment_loses_nothing_that_was_readable(folder):
    draw, following = random.Random(1), START
    for _ in range(8):
        with writer(folder, following) as process:
            lines = [process.stdout.readline() for _ in range(draw.randrange(40))]
            time.sleep(draw.random() * (0.01 if lines else 0.2))
            process.kill()
            confirmed = max(map(int, [following - 1, *lines, *process.stdout]))
        with Store.open(folder) as store:
            following = int(store.memo("last") or START - 1) + 1
            assert following > confirmed
            assert store.state().reason is None
            recent = max(START, following - 900)
            assert store.timeline(recent, math.inf).samples == busy(recent, following, gpus=8).samples
            assert [int(one.id) for one in store.incidents(1000)][::-1] == list(range(START, following, INCIDENT_EVERY))


def test_a_second_daemon_is_refused_until_the_first_is_gone(folder):
    with writer(folder, START) as process:
        process.stdout.readline()
        with pytest.raises(UserError, match="another oomwatch is using"):
            Store.open(folder)
    Store.open(folder).close()


def test_an_unusable_folder_gets_one_line(folder):
    (folder / "file").touch()
    for path, reason in [(folder / "file", "Not a folder"), (folder / "file/below", "Not a directory")]:
        with pytest.raises(UserError, match=reason):
            Store.open(path)
    with without_write_access(folder):
        for path in (folder, folder / "new"):
            with pytest.raises(UserError, match=r"^cannot write to the data folder .*Permission denied[^\n]*$"):
                Store.open(path)
    (folder / "oomwatch.db").mkdir()
    with pytest.raises(UserError, match=r"cannot write to .*oomwatch\.db"):
        Store.open(folder)


def test_reading_beside_a_running_daemon(folder):
    with writer(folder, START) as process:
        process.stdout.readline()
        reader = Store.open_read_only(folder)
        for _ in range(20):
            second = int(process.stdout.readline())
            assert reader.timeline(second, second).samples == busy(second, second + 1, gpus=8).samples


@pytest.mark.parametrize("ending", ["stopped", "killed", "killed, and copied without its index"])
def test_reading_a_folder_that_cannot_be_written(folder, ending):
    with writer(folder, START) as process:
        process.stdout.readline()
    if ending == "stopped":
        Store.open(folder).close()
    elif "copied" in ending:
        (folder / "oomwatch.db-shm").unlink()
    with without_write_access(folder), Store.open_read_only(folder) as reader:
        assert reader.incidents(1000)[-1].id == str(START)


def test_reading_changes_nothing(folder):
    with pytest.raises(UserError, match="no store in"):
        Store.open_read_only(folder)
    Store.open(folder).close()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with Store.open_read_only(folder) as reader:
        reader.write(Batch(reports=[reports.report()]))
        assert reader.incidents() == []
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_while_the_disk_refuses_reads_include_memory_and_then_it_recovers(folder):
    stored = reports.report(id="stored", time=START + 10)
    revised = PostMortem(reports.incident(id="stored", time=START + 10, summary="Revised."))
    held = reports.report(id="held", time=START + 20)
    written = busy(START, START + 400, trace_every=50)

    def assert_whole(store):
        timeline = store.timeline(START, START + 400)
        assert (timeline.samples, timeline.peaks, timeline.traces) == (written.samples, written.peaks, written.traces)
        assert timeline.phases == [
            *written.phases[:90],
            PhaseSpan(START + 90, START + 110, "idle"),
            *written.phases[110:],
        ]
        assert [mark.id for mark in timeline.incidents] == ["stored", "held"]
        merged = store.timeline(START, START + 400, max_samples=1).samples[0]
        assert merged.host_bytes == max(sample.host_bytes for sample in written.samples)
        assert store.incidents() == [held.incident, revised.incident]
        assert store.incidents(5, before="held") == [revised.incident]
        assert store.report("stored") == PostMortem(revised.incident, stored.timeline)
        assert store.repeats("f1") == (2, START + 10)
        assert (store.memo("changed"), store.memo("removed")) == ("new", None)

    with Store.open(folder) as store:
        record(store, START, START + 100, trace_every=50)
        store.write(Batch(reports=[stored], memos={"changed": "old", "removed": "old"}))
        with refusing_writes():
            record(store, START + 100, START + 400, seconds_at_once=10, trace_every=50)
            store.write(Batch(phases=[PhaseSpan(START + 90, START + 110, "idle")], reports=[revised, held]))
            store.write(Batch(memos={"changed": "new", "removed": None}))
            store.prune(START + 400)
            state = store.state()
            assert_whole(store)
        assert not state.writable and "can't be written" in state.reason and str(folder) in state.remedy
        store.write(Batch())
        assert store.state().writable and store.state().reason is None
        assert_whole(store)
    assert_whole(Store.open_read_only(folder))


def test_what_is_held_in_memory_is_bounded_and_incidents_outlast_samples(store, monkeypatch):
    monkeypatch.setattr(store_module, "HELD_BYTES", 256 * KIB)
    with refusing_writes():
        store.write(Batch(reports=[reports.report()]))
        record(store, START, START + 2400, gpus=8)
        assert store.timeline(START, START + 60).samples == []
        assert len(store.timeline(START + 2100, START + 2400).samples) == 300
        assert store.incidents() == [reports.incident()]


def test_closing_saves_what_was_held(folder):
    with Store.open(folder) as store:
        with refusing_writes():
            store.write(Batch(reports=[reports.report()]))
        assert not store.state().writable
    assert Store.open_read_only(folder).incidents() == [reports.incident()]


def test_a_real_file_system_that_fills_and_turns_read_only(folder):
    isolated = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4m none "$0" && "$@"',
        folder,
    ]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system in a private namespace")
    script = [sys.executable, "-m", "tests.store.small_disk", folder]
    result = subprocess.run([*isolated, *script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Read-only file system" in result.stdout


def test_a_deleted_folder_is_made_again(store, folder):
    record(store, START, START + 10)
    shutil.rmtree(folder)
    store.write(Batch(reports=[reports.report()]))
    assert Store.open_read_only(folder).incidents() == [reports.incident()]


def overwrite(path, offset, length):
    # By another process: closing the file in this one would drop SQLite's locks.
    command = ["dd", f"of={path}", "oflag=seek_bytes", f"seek={offset}", "conv=notrunc", "status=none"]
    subprocess.run(command, input=random.Random(0).randbytes(length), check=True)


def fill_and_close(folder):
    with Store.open(folder) as store:
        store.write(Batch(reports=[reports.report()], memos={"cursor": "7"}))
        record(store, START, START + 1200, gpus=8)
    return folder / "oomwatch.db"


def another_program_s_file(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE songs (title); PRAGMA user_version = 1")


DAMAGES = {
    "header": lambda path: overwrite(path, 0, 100),
    "middle": lambda path: overwrite(path, 200_000, 30_000),
    "cut short": lambda path: os.truncate(path, 50_000),
    "another program's": another_program_s_file,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_corrupt_store_is_set_aside_untouched(folder, damage):
    path = fill_and_close(folder)
    DAMAGES[damage](path)
    damaged = path.read_bytes()
    with Store.open(folder) as store:
        (aside,) = folder.glob("oomwatch.db.corrupt-*Z")
        assert aside.read_bytes() == damaged
        assert store.state().writable and aside.name in store.state().reason
        record(store, START, START + 5)
        assert len(store.timeline(0, math.inf).samples) == 5
        if damage == "middle":
            assert (store.report(reports.incident().id), store.memo("cursor")) == (reports.report(), "7")


def test_corruption_found_by_a_read_is_set_aside_too(folder):
    path = fill_and_close(folder)
    with Store.open(folder) as store:
        DAMAGES["middle"](path)
        for start in range(START, START + 1200, 600):
            store.timeline(start, start + 600)
        assert "corrupt" in store.state().reason
        assert store.incidents() == [reports.incident()]


def test_corruption_found_by_a_write_loses_not_even_that_write(folder):
    path = fill_and_close(folder)
    with Store.open(folder) as store:
        overwrite(path, 4096, path.stat().st_size - 4096)
        record(store, START, START + 100)
        assert "corrupt" in store.state().reason
        assert len(store.timeline(START, START + 99).samples) == 100


def test_two_corrupt_stores_in_one_second_are_both_kept(folder):
    for text in ("first" * 200, "second" * 200):
        (folder / "oomwatch.db").write_text(text)
        with pytest.raises(UserError, match="cannot read"):
            Store.open_read_only(folder)
        Store.open(folder).close()
    assert sorted(path.read_text()[:5] for path in folder.glob("*corrupt*")) == ["first", "secon"]


def test_readers_see_whole_batches_while_the_disk_comes_and_goes(store):
    seen, done = [], threading.Event()

    def read():
        while not done.wait(0.002):
            timeline = store.timeline(START, START + 999)
            seen.append([sample.time for sample in timeline.samples] == [span.start for span in timeline.phases])
            seen.append(not timeline.samples or timeline.samples[-1].time == START + len(timeline.samples) - 1)

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    for second in range(START, START + 240, 40):
        record(store, second, second + 20, seconds_at_once=2)
        with refusing_writes():
            record(store, second + 20, second + 40, seconds_at_once=2)
    done.set()
    for reader in readers:
        reader.join()
    assert seen and all(seen)
    assert len(store.timeline(START, START + 999).samples) == 240


def test_a_read_that_had_to_wait_sees_what_went_to_memory_meanwhile(store, monkeypatch):
    reading = store._disk.reading

    def after_a_failure():
        with refusing_writes():
            record(store, START, START + 10)
        return reading()

    monkeypatch.setattr(store._disk, "reading", after_a_failure)
    assert len(store.timeline(START, START + 99).samples) == 10


def test_a_new_folder_is_its_owners_alone_and_one_that_exists_keeps_its_mode(tmp_path):
    data = tmp_path / "state/data"
    with Store.open(data) as store:
        assert data.stat().st_mode & 0o777 == 0o700
        shutil.rmtree(data)
        store.write(Batch(memos={"a": "b"}))
        assert data.stat().st_mode & 0o777 == 0o700
    data.chmod(0o775)
    Store.open(data).close()
    assert data.stat().st_mode & 0o777 == 0o775

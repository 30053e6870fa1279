import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.records.units import MIB
from oomwatch.sources.log_file import CHUNK_BYTES, RELEASE_AFTER_SECONDS, LogFileSource
from oomwatch.sources.process import procfs
from oomwatch.sources.source import Unavailable


class Follower:
    def __init__(self, path, cursor=None):
        self.now, self.chunks, self.trouble = 0.0, [], None
        self.source = LogFileSource(path, cursor, lambda: self.now)

    def read(self):
        """What has come since the last call."""
        known, self.trouble = len(self.chunks), None
        self.now += 1
        try:
            while self.source.poll(self.chunks.append) == 0:
                pass
        except Unavailable as error:
            self.trouble = error
        return b"".join(chunk.data for chunk in self.chunks[known:])

    def having(self, **marks):
        fitting = [each for each in self.chunks if all(getattr(each, name) == mark for name, mark in marks.items())]
        return b"".join(chunk.data for chunk in fitting)

    @property
    def cursor(self):
        return [chunk.cursor for chunk in self.chunks if chunk.cursor][-1]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "vllm[0].log"


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def holds_deleted(path):
    return f"{path} (deleted)" in procfs.open_files(os.getpid())


def copy_and_truncate(path, suffix=".log.1"):
    shutil.copy(path, path.with_suffix(suffix))
    os.truncate(path, 0)


def test_what_was_there_is_backlog_and_what_an_earlier_daemon_read_is_seen(log):
    append(log, b"old\n")
    first = Follower(log)
    append(log, b"new\n")
    assert first.read() == b"old\nnew\n" and first.having(backlog=True) == b"old\n" and first.read() == b""

    append(log, b"missed\n")
    second = Follower(log, first.cursor)
    second.read()
    assert second.having(seen=True, backlog=True) == b"old\nnew\n"
    assert second.having(seen=False, backlog=True) == b"missed\n"


@pytest.mark.parametrize("cursor", ["", "nonsense", "file:99999:1:2", "file:4:1:2", '{"pod": 1}'])
def test_a_cursor_of_another_log_marks_nothing_as_seen(log, cursor):
    append(log, b"one\ntwo\n")
    follower = Follower(log, cursor)
    assert follower.read() == follower.having(seen=False) == b"one\ntwo\n"


def test_rereading_never_moves_the_cursor_back(log):
    append(log, b"line\n" * CHUNK_BYTES)
    first = Follower(log)
    first.read()
    second = Follower(log, first.cursor)
    second.read()
    assert {chunk.cursor for chunk in second.chunks} == {None, first.cursor}


@pytest.mark.parametrize("rotate", [lambda path: path.rename(path.with_suffix(".log.1")), copy_and_truncate])
def test_rotation_while_the_daemon_was_away(log, rotate):
    append(log, b"started\n")
    first = Follower(log)
    first.read()
    append(log, b"crashed\n")
    rotate(log)
    append(log, b"started again\n")
    second = Follower(log, first.cursor)
    second.read()
    assert (second.having(seen=True), second.having(seen=False)) == (b"started\n", b"crashed\nstarted again\n")


@pytest.mark.parametrize("rotate", [lambda path: path.rename(path.with_suffix(".log.1")), copy_and_truncate])
def test_rotation_in_the_middle_of_a_traceback(log, rotate):
    append(log, b"Traceback (most recent call last):\n")
    follower = Follower(log)
    follower.read()
    append(log, b'  File "worker.py"\ntorch.OutOf')
    rotate(log)
    append(log, b"MemoryError: CUDA out of memory, and a line longer than all that came before it\n")
    assert follower.read().startswith(b'  File "worker.py"\ntorch.OutOfMemoryError: CUDA')
    assert follower.having(backlog=True) == b"Traceback (most recent call last):\n"


def test_a_writer_that_keeps_the_renamed_file_is_still_followed(log):
    with open(log, "ab", buffering=0) as writer:
        follower = Follower(log)
        follower.read()
        log.rename(log.with_suffix(".old"))
        log.touch()
        follower.read()
        follower.now += 2 * RELEASE_AFTER_SECONDS
        follower.read()
        writer.write(b"fatal\n")
        assert follower.read() == b"fatal\n"


def test_a_deleted_log_is_read_while_it_is_written_and_let_go_later(log):
    with open(log, "ab", buffering=0) as writer:
        follower = Follower(log)
        follower.read()
        log.unlink()
        assert follower.read() == b"" and follower.trouble.state == "waiting"
        writer.write(b"fatal\n")
        assert follower.read() == b"fatal\n"
    follower.now += 2 * RELEASE_AFTER_SECONDS
    follower.read()
    assert not holds_deleted(log)
    append(log, b"again\n")
    assert follower.read() == b"again\n" and follower.trouble is None


def test_a_rotated_log_that_is_deleted_does_not_hold_its_disk_space(log):
    append(log, b"old\n")
    follower = Follower(log)
    follower.read()
    log.unlink()
    append(log, b"new\n")
    follower.read()
    assert holds_deleted(log)
    follower.now += 100
    follower.read()
    assert not holds_deleted(log)


def test_a_log_created_later_is_no_backlog(tmp_path):
    path = tmp_path / "later" / "vllm.log"
    follower = Follower(path)
    assert follower.read() == b"" and follower.trouble.state == "waiting"
    path.parent.mkdir()
    append(path, b"first\n")
    assert follower.read() == follower.having(backlog=False) == b"first\n"


@pytest.mark.parametrize("anew", [b"2\n", b"second run, longer than the first\n", b"same size\n"])
def test_truncation_and_regrowth_between_polls(log, anew):
    append(log, b"cut off in")
    follower = Follower(log)
    follower.read()
    log.write_bytes(anew)
    os.utime(log, (1, 1))
    assert follower.read() == b"\n" + anew


def test_the_hole_left_by_a_writer_that_does_not_append_is_skipped(log):
    with open(log, "wb", buffering=0) as writer:
        writer.write(b"early\n" * 100_000)
        follower = Follower(log)
        follower.read()
        os.truncate(log, 0)
        writer.write(b"later\n")
        assert follower.read() == b"later\n"


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_takes_the_name_and_is_no_file_is_shown(log, make):
    follower = Follower(log)
    make(log)
    assert follower.read() == b"" and follower.trouble.state == "down"


def test_a_flood_comes_whole_in_bounded_chunks(log):
    follower = Follower(log)
    flood = b"".join(b"request %d\n" % number for number in range(800_000))
    append(log, flood)
    assert follower.read() == flood and max(len(chunk.data) for chunk in follower.chunks) <= CHUNK_BYTES


@pytest.mark.parametrize("served", [0, 2 * MIB, 20 * MIB])
def test_of_a_huge_backlog_the_last_start_up_and_the_end_are_read(log, served, caplog):
    filler = b"INFO 200 OK " + b"." * 87 + b"\n"
    start_up = b"non-default args: {}\nInitializing a V1 LLM engine (v0.32.0) with config\nGPU KV cache size: 9\n"
    append(log, b"Initializing a V1 LLM engine (v0.9.0) with config\n" + filler * (10 * MIB // 100))
    append(log, start_up + filler * (served // 100) + b"the end\n")
    read = Follower(log).read()
    assert len(read) < 9 * MIB and read.replace(filler, b"") == start_up + b"the end\n"
    assert "skipped" in caplog.text


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["write", "write", "read", "rename", "copy"]), max_size=25))
def test_every_line_comes_once_and_in_order(tmp_path_factory, steps):
    log = tmp_path_factory.mktemp("log") / "vllm.log"
    written, rotations, unread_rotation = b"start\n", 0, False
    append(log, written)
    follower = Follower(log)
    follower.read()
    for number, step in enumerate(steps):
        if step == "read":
            follower.read()
            unread_rotation = False
        elif step != "write" and not unread_rotation:
            rotations, unread_rotation = rotations + 1, True
            if step == "rename":
                log.rename(log.with_suffix(f".log.{rotations}"))
            else:
                copy_and_truncate(log, f".log.{rotations}")
        if step != "read":
            append(log, b"line %d\n" % number)
            written += b"line %d\n" % number
    follower.read()
    assert follower.having() == written

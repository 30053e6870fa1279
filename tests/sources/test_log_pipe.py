import json
import os
import socket
import subprocess
import time

import pytest

from oomwatch.records.errors import UserError
from oomwatch.records.units import MIB
from oomwatch.sources.log_choice import LogSource, check_log
from oomwatch.sources.source import Unavailable
from tests.support import vllm_log
from tests.support.daemon import PATIENCE_SECONDS


class Reader:
    def __init__(self, log):
        check_log(str(log))
        self.chunks, self.drops, self.trouble = [], [], None
        self.source = LogSource(str(log), None, time.time, self.drops.append)

    @property
    def data(self):
        return b"".join(chunk.data for chunk in self.chunks)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.trouble
            try:
                self.source.poll(self.chunks.append)
                self.trouble = None
            except Unavailable as trouble:
                self.trouble = trouble


def stamped(text, age=0):
    return f"{time.time() - age:.6f} box vllm[7]: {text}\n".encode()


@pytest.mark.parametrize("make", [os.pipe, lambda: [end.detach() for end in socket.socketpair()]])
def test_the_last_line_comes_without_its_newline_and_then_the_source_is_down(make):
    ours, theirs = make()
    reader = Reader(f"/dev/fd/{ours}")
    os.write(theirs, b"one\ntwo")
    os.close(theirs)
    reader.until(lambda: reader.trouble)
    assert (reader.data, reader.trouble.state) == (b"one\ntwo\n", "down")
    assert "has ended" in reader.trouble.reason


@pytest.mark.parametrize("made_anew", [False, True])
def test_a_named_pipe_that_comes_late_gets_one_writer_after_another(tmp_path, made_anew):
    path, lines = tmp_path / "pipe", b""
    reader = Reader(path)
    os.mkfifo(path)
    for text, reason in (("one", "nothing has been written"), ("two", "has ended")):
        reader.until(lambda reason=reason: reader.trouble and reason in reader.trouble.reason)
        if made_anew:
            os.mkfifo(tmp_path / "new")
            os.replace(tmp_path / "new", path)
        lines += stamped(text, age=0 if lines else 60)
        with open(path, "wb", buffering=0) as writer:
            writer.write(lines)
            reader.until(lambda lines=lines: reader.data == lines and not reader.trouble)
    assert [chunk.backlog for chunk in reader.chunks] == [True, False]


def test_a_flood_that_nobody_analyses_blocks_no_writer_and_keeps_the_error():
    ours, theirs = os.pipe()
    reader, flood, error = Reader(f"/dev/fd/{ours}"), (b"x" * 999 + b"\n") * 8000, vllm_log.prefill_oom().encode()
    with open(theirs, "wb") as writer:
        writer.write(stamped("live", age=-1) + flood + error + flood)
    reader.until(lambda: reader.trouble)
    assert reader.drops and error in reader.data and len(reader.data) < 8 * MIB


def test_a_long_history_comes_whole(tmp_path):
    history = stamped("x" * 999, age=600) * 8000
    (tmp_path / "log").write_bytes(history)
    with subprocess.Popen(["cat", tmp_path / "log"], stdout=subprocess.PIPE) as writer:
        reader = Reader(f"/dev/fd/{writer.stdout.fileno()}")
        reader.until(lambda: reader.trouble)
    assert reader.data == history and all(chunk.backlog for chunk in reader.chunks)


def test_the_journals_lists_of_bytes_become_text():
    ours, theirs = os.pipe()
    reader = Reader(f"/dev/fd/{ours}")
    os.write(theirs, json.dumps({"MESSAGE": list(b"\x1b[1mred")}).encode())
    os.close(theirs)
    reader.until(lambda: reader.trouble)
    assert json.loads(reader.data) == {"MESSAGE": "\x1b[1mred"}


def test_what_is_no_log_of_ours_is_refused(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        (tmp_path / "link").symlink_to(f"/proc/{other.pid}/fd/1")
        for log, reason in ((tmp_path, "directory"), (os.devnull, "neither"), (tmp_path / "link", "take lines away")):
            with pytest.raises(UserError, match=reason):
                check_log(str(log))

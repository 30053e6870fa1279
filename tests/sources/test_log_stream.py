import bz2
import csv
import gzip
import io
import json
import re
import shutil
import subprocess
import tarfile
import tracemalloc
import zipfile

import pytest

from oomwatch.records.errors import UserError
from tests.support import logs
from tests.support.envelopes import ENVELOPES
from tests.support.logs import ACCESS, crash, only_failure, read, serving

LOG = serving() + crash()
# Each line with its Unix time in nanoseconds, newest first.
ENTRIES = [(str(1772614800 * 10**9 + n * 10**6), line) for n, line in enumerate(LOG.split("\n")[:-1])][::-1]
GRAFANA = [{"line": line, "timestamp": time, "fields": {"pod": "chat-0"}} for time, line in ENTRIES]
STREAMS = [{"stream": {"stream": name}, "values": ENTRIES[n::2]} for n, name in enumerate(("stdout", "stderr"))]
LOKI = {"status": "success", "data": {"resultType": "streams", "result": STREAMS}}
JOURNAL = [{"__REALTIME_TIMESTAMP": time[:16], "MESSAGE": line} for time, line in reversed(ENTRIES)]
PRETTY_JOURNAL = "\n".join(json.dumps(entry, indent="\t", separators=(",", " : ")) for entry in JOURNAL)
CURSOR = f"s={'a' * 32};i=1"


def tar(format_):
    data, entry = io.BytesIO(), tarfile.TarInfo("vllm.log")
    entry.size = len(LOG.encode())
    with tarfile.open(fileobj=data, mode="w", format=format_) as archive:
        archive.addfile(entry, io.BytesIO(LOG.encode()))
    return data.getvalue()


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("vllm.log", LOG)
    return data.getvalue()


def table(header, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(ENTRIES)
    return f"{header}\r\n{text.getvalue()}"


def gzipped(data, times=1):
    return gzipped(gzip.compress(data), times - 1) if times else data


NAMED = {
    "tar": (tar(tarfile.PAX_FORMAT), "a tar archive"),
    "GNU tar.gz": (gzipped(tar(tarfile.GNU_FORMAT)), "a tar archive"),
    "zip": (zipped(), "a zip archive"),
    "zip.gz": (gzipped(zipped()), "a zip archive"),
    "zstd in gzip": (gzipped(b"\x28\xb5\x2f\xfd" + LOG.encode()), "a zstd archive"),
    "lz4": (b"\x04\x22\x4d\x18" + LOG.encode(), "an lz4 archive"),
    "five times": (gzipped(LOG.encode(), 5), "compressed more than 4 times"),
    "journal file": (b"LPKSHHRH\0\0MESSAGE=" + LOG.encode(), "a binary file of journald"),
    "journal export": ("".join(f"__CURSOR={CURSOR}\nMESSAGE={line}\n\n" for _, line in ENTRIES), "export or verbose"),
    "journal verbose": (f"Wed 2026-03-04 09:00:00.123456 UTC [{CURSOR}]\n    _PID=1\n", "export or verbose"),
    "journal pretty": (PRETTY_JOURNAL, "json-pretty"),
    "grafana": (json.dumps(GRAFANA, separators=(",", ":")), "Grafana's JSON"),
    "grafana, indented, in UTF-16": (json.dumps(GRAFANA, indent=2).encode("utf-16"), "Grafana's JSON"),
    "grafana, cut short": (json.dumps(GRAFANA)[:3000], "Grafana's JSON"),
    "grafana csv": ("\ufeff" + table('"Time","Line"'), "a CSV export"),
    "csv for Excel": (table("sep=;\r\nTime;Line", ";"), "a CSV export"),
    "cloudwatch csv": (table("@timestamp,@message"), "a CSV export"),
    "loki": (json.dumps(LOKI), "Loki's API"),
    "loki under its command": ("$ curl -G loki:3100\n" + json.dumps(LOKI, indent=2), "Loki's API"),
    "data frame": (json.dumps({"data": {"values": list(zip(*ENTRIES, strict=True))}}), "JSON in an unknown layout"),
    "cloudwatch": (json.dumps({"events": [{"message": line} for _, line in ENTRIES]}, indent=4), "unknown layout"),
    "unknown key": ("\n".join(json.dumps({"_msg": line}) for _, line in ENTRIES), "unknown layout"),
}


@pytest.mark.parametrize("form", NAMED)
def test_a_form_that_cannot_be_read_is_named_even_beside_a_healthy_log(form):
    data, words = NAMED[form]
    with pytest.raises(UserError, match=words):
        read(serving(), data)


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
@pytest.mark.parametrize("form", ["journal pretty", "grafana", "loki"])
def test_the_conversion_that_a_refusal_names_gives_the_failure(form):
    with pytest.raises(UserError) as refusal:
        read(NAMED[form][0])
    command = re.search("(jq .*) FILE", str(refusal.value))[1]
    converted = subprocess.run(command, shell=True, input=NAMED[form][0].encode(), capture_output=True, check=True)
    assert only_failure(converted.stdout).frames == only_failure(LOG).frames


@pytest.mark.parametrize(
    "above", ['{\n  "model": "a",\n  "log": "b"\n}\n', '["--port", "8000"]\n', "Hello, message, and log follow\n"]
)
def test_a_log_may_begin_like_an_export(above):
    assert only_failure(above + LOG).kind == "gpu_allocation"
    assert only_failure(LOG, '{\n  "hidden_size": 64\n}\n').kind == "gpu_allocation"


@pytest.mark.parametrize("envelope", ["journald json with colour", "logcli", "grafana txt", "gzip in xz in gzip"])
def test_a_failure_is_found_deep_in_an_export(envelope):
    log = serving() + "".join(logs.stats(second) + ACCESS * 100 for second in range(50, 90)) + crash()
    assert only_failure(ENVELOPES[envelope](log)).frames == only_failure(log).frames


@pytest.mark.parametrize(
    "envelope", ["journald with-unit", "journald unix", "journald monotonic", "rsyslog", "logcli", "grafana txt"]
)
def test_a_traceback_without_vllms_prefixes_is_read_in_an_export(envelope):
    log = logs.traceback(logs.STEP_FRAMES, logs.torch_oom()) + "\n"
    exported, clean = only_failure(ENVELOPES[envelope](log)), only_failure(log)
    assert (exported.message, exported.frames) == (clean.message, clean.frames)


def test_the_journals_own_times_give_the_order_and_the_time():
    entries = [
        {"__REALTIME_TIMESTAMP": str(1772614800 * 10**6 + n * 1000), "MESSAGE": line}
        for n, line in enumerate(["$ vllm serve a/b \\", "  --max-model-len 99", logs.torch_oom()])
    ]
    [run], _ = read("\n".join(map(json.dumps, reversed(entries))))
    assert (run.launch.flags, run.failures[0].time) == ({"--max-model-len": "99"}, pytest.approx(1772614800, abs=0.1))


@pytest.mark.parametrize("gap", ["Mar 04 09:00:00 node1 serve.sh[812]: [1.2K blob data]\n", '{"MESSAGE":null}\n'])
def test_lines_that_journalctl_left_out_are_counted(gap):
    assert "journalctl left out 2 of the lines" in read(serving() + gap * 2)[1][0]


@pytest.mark.parametrize("packing", ["gzip", "xz", "bzip2 -1"])
def test_a_compressed_part_after_plain_lines_is_named(packing):
    assert "is a compressed archive, and wasn't read" in read(serving().encode() + ENVELOPES[packing](LOG))[1][0]


def test_files_that_wait_for_their_turn_hold_no_memory():
    packed = bz2.compress((serving() + "." * 600_000).encode())
    tracemalloc.start()
    try:
        read(*[packed] * 12)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # One bzip2 decompressor takes 3.6 MB.
    assert peak < 20 * 10**6


COMMANDS = [
    "export CUDA_LAUNCH_BLOCKING=1\nvllm serve a/b \\\n  --max-num-seqs 7 \\\n  -tp 8\n",
    "export CUDA_LAUNCH_BLOCKING=1\nvllm serve a/b --max-num-seqs 7 \\\n-tp 8\n",
    "CUDA_VISIBLE_DEVICES=0 \\\r\nvllm serve \\\r\na/b \\ \r\n--max-num-seqs 7 -tp 8\r\n",
    "docker run \\\n  --gpus all \\\n  vllm/vllm-openai:latest \\\n  --model a/b \\\n  --max-num-seqs 7 -tp 8\n",
]


def newest_first(text):
    return "".join(reversed(text.splitlines(keepends=True)))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "paste",
    [
        lambda command: command + newest_first(crash()),
        lambda command: newest_first(crash()) + command,
        lambda command: newest_first(command + crash()),
    ],
    ids=["above", "below", "reversed with the log"],
)
def test_a_command_beside_a_newest_first_log_keeps_its_flags(command, paste):
    (run,), notes = read(paste(command))
    assert "newest line first" in notes[0]
    assert (run.launch.model, run.launch.flags) == ("a/b", {"--max-num-seqs": "7", "--tensor-parallel-size": "8"})
    assert "export" not in run.launch.argv


def test_an_error_quoted_between_a_command_and_a_frame_does_not_reverse_the_log():
    frame = '(VllmWorker rank=1 pid=7) ERROR 07-29 19:10:52 [executor.py:590]   File "/vllm/a.py", line 1, in forward\n'
    assert read(f"{COMMANDS[0]}RuntimeError: CUDA error: out of memory\n{frame}")[1] == []

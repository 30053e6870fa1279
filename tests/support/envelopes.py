"""The ways in which a log reaches people: each takes its clean text and returns what they have."""

import bz2
import gzip
import json
import lzma
import re
import textwrap

_VLLM_LINE = re.compile(
    r"(?:\((.*?) pid=(\d+)\) )?([A-Z]+) (\d\d-\d\d \d\d:\d\d:\d\d) \[?([\w./]+):(\d+)\] ?(.*)", re.S
)
TIME = "2026-03-04T09:00:00.123456789Z"
LABELS = '{container="vllm", pod="chat-7d9f-x2k", stream="stderr"}'
GRAFANA_TITLE = 'Common labels: {"app":"chat"}\nLine limit: "1000 (212 returned)"\nTotal bytes processed: "48 kB"\n\n\n'


def _lines(log):
    return log.removesuffix("\n").split("\n")


def _each(change):
    return lambda log: "".join(change(line) + "\n" for line in _lines(log))


def _prefixed(prefix):
    return _each(lambda line: prefix + line)


def _coloured(escape):
    def colour(line):
        line = re.sub(r"^(\([^()]* pid=\d+\))", lambda match: f"{escape}[1;36m{match[1]}{escape}[0;0m", line)
        return re.sub(r"\b(INFO|ERROR|WARNING)(?= \d)", lambda match: f"{escape}[31m{match[1]}{escape}[0m", line)

    return _each(colour)


def _pieces(line, width):
    return [line[start : start + width] for start in range(0, len(line), width)] or [""]


def _cri_in_parts(line):
    *parts, last = _pieces(line, 150)
    return "".join(f"{TIME} stderr P {part}\n" for part in parts) + f"{TIME} stderr F {last}"


def _json_logging(line):
    match = _VLLM_LINE.fullmatch(line)
    if not match:
        return line
    name, pid, level, stamp, file, number, message = match.groups()
    record = {"asctime": stamp, "levelname": level, "filename": file, "lineno": int(number), "message": message}
    return json.dumps(record | ({"processName": name, "process": int(pid)} if name else {}))


def _word_wrapped(width):
    return _each(lambda line: "\n".join(textwrap.wrap(line, width, break_on_hyphens=False, replace_whitespace=False)))


def _then(*steps):
    def enclose(log):
        for step in steps:
            log = step(log)
        return log

    return enclose


def _reversed(log):
    return "".join(line + "\n" for line in reversed(_lines(log)))


@_each
def _journal_json(line):
    message = line if line.isprintable() else list(line.encode())
    fields = {"__CURSOR": "s=" + "0" * 400, "_CMDLINE": "/bin/sh serve.sh", "MESSAGE": message, "PRIORITY": "6"}
    return json.dumps(fields, separators=(",", ":"))


_docker = _each(lambda line: json.dumps({"log": line + "\n", "stream": "stderr", "time": TIME}, separators=(",", ":")))

ENVELOPES = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "no last newline": lambda log: log.rstrip("\n"),
    "blank lines between": lambda log: log.replace("\n", "\n\n"),
    "trailing spaces": _each(lambda line: line + "  "),
    "indented": _prefixed("    "),
    "utf-8 mark": lambda log: log.encode("utf-8-sig"),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big end": lambda log: b"\xfe\xff" + log.encode("utf-16-be"),
    "utf-16 unmarked": lambda log: log.encode("utf-16-le"),
    "windows-1252": lambda log: log.encode("cp1252", "replace"),
    "broken bytes": lambda log: b"\xff\xc3\x28 \x80\n" + log.encode().replace(b"\n", b"\n\xe2\x82\xfe\n", 1),
    "holes": lambda log: b"\0" * 5000 + log.encode(),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip of powershell": lambda log: gzip.compress(log.encode("utf-16")),
    "xz": lambda log: lzma.compress(log.encode(), preset=0),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "colour": _coloured("\x1b"),
    "colour as ^[": _coloured("^["),
    "colour as #033": _coloured("#033"),
    "colour as \\x1b": _coloured("\\x1b"),
    "colour without escape": _coloured(""),
    "docker": _docker,
    "docker with colour": _then(_coloured("\x1b"), _docker),
    "cri": _prefixed(f"{TIME} stdout F "),
    "cri in parts": _each(_cri_in_parts),
    "kubectl timestamps": _prefixed(f"{TIME} "),
    "kubectl prefix": _prefixed("[pod/chat-7d9f-x2k/server] "),
    "compose": _prefixed("server-1  | "),
    "compose with time": _prefixed(f"server-1  | {TIME} "),
    "journald": _prefixed("Mar 04 09:00:00 node1 serve.sh[812]: "),
    "journald iso": _prefixed("2026-03-04T09:00:00+0000 node1 serve.sh[812]: "),
    "journald json": _each(lambda line: json.dumps({"_PID": "812", "MESSAGE": line})),
    "journald without host": _prefixed("Mar 04 09:00:00 serve.sh[812]: "),
    "journald iso without host": _prefixed("2026-03-04T09:00:00.123456+00:00 serve.sh[812]: "),
    "journald with-unit": _prefixed("Wed 2026-03-04 09:00:00 CET node1 user@0.service/vllm.service[812]: "),
    "journald monotonic": _prefixed("[ 8123.456789] node1 serve.sh[812]: "),
    "journald delta": _prefixed("[ 8123.456789 <    0.000012 >] node1 serve.sh[812]: "),
    "journald unix": _prefixed("1772614800.123456 node1 serve.sh[812]: "),
    "rsyslog": _prefixed("2026-03-04T09:00:00.123456+01:00 node1 vllm: "),
    "journald json with colour": _then(_coloured("\x1b"), _journal_json),
    "journald json newest first": _then(_journal_json, _reversed),
    "journald json of systemd 239": _each(lambda line: f'{{ "_PID" : "812", "MESSAGE" : {json.dumps(line)} }}'),
    "journald json-sse": _then(_journal_json, _each(lambda line: f"data: {line}\n")),
    "journald json-seq": _then(_journal_json, _prefixed("\x1e")),
    "logcli": _then(_prefixed(f"2026-03-04T09:00:00Z {LABELS}   "), _reversed),
    "logcli with many labels": _prefixed(f'2026-03-04T09:00:00Z {{path="{"x" * 500}", stream="stderr"}} '),
    "logcli without labels": _then(_prefixed("2026-03-04T10:00:00+01:00 {} "), _reversed),
    "logcli jsonl": _then(
        _each(lambda line: json.dumps({"labels": {"pod": "a"}, "line": line, "timestamp": TIME})), _reversed
    ),
    "grafana txt": _then(_prefixed("1772614800123\t2026-03-04T09:00:00.123Z\t"), _reversed, GRAFANA_TITLE.__add__),
    "grafana txt of version 9": _then(_prefixed("2026-03-04 09:00:00.123\t"), _reversed, GRAFANA_TITLE.__add__),
    "grafana txt of cri": _then(_prefixed(f"1772614800123\t2026-03-04T09:00:00.123Z\t{TIME} stderr F "), _reversed),
    "grafana txt of docker": _then(_docker, _prefixed("1772614800123\t2026-03-04T09:00:00.123Z\t"), _reversed),
    "bzip2 -1": lambda log: bz2.compress(log.encode(), 1),
    "lzma": lambda log: lzma.compress(log.encode(), lzma.FORMAT_ALONE, preset=0),
    "gzip in xz in gzip": lambda log: gzip.compress(lzma.compress(gzip.compress(log.encode()), preset=0)),
    "utf-16 big end unmarked": lambda log: log.encode("utf-16-be"),
    "utf-32": lambda log: log.encode("utf-32"),
    "ray": _prefixed("\x1b[36m(ServeReplica:chat pid=900, ip=10.0.0.2)\x1b[0m "),
    "slurm": _prefixed("0: "),
    "json logging": _each(_json_logging),
    "json logging in docker": _then(_each(_json_logging), _docker),
    "quoted": _prefixed("> "),
    "quoted twice": _prefixed("> > "),
    "fenced": lambda log: f"It fails like this:\n\n```text\n{log}\n```\n",
    "wrapped at 80": _each(lambda line: "\n".join(_pieces(line, 80))),
    "wrapped at 133": _each(lambda line: "\n".join(_pieces(line, 133))),
    "wrapped and trimmed": _each(lambda line: "\n".join(piece.rstrip() for piece in _pieces(line, 120))),
    "wrapped at words": _word_wrapped(100),
    "wrapped and quoted": _then(_word_wrapped(110), _prefixed("> ")),
    "newest first": _reversed,
    "newest first from docker": _then(_docker, _reversed),
}

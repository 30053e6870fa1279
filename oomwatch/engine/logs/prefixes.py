"""Takes off what loggers, Ray, Compose, journald, kubectl and quoting put before a message."""

import re

from oomwatch.engine.logs.line import Line

_HEAD = 400
_LEVEL = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
VLLM_PREFIX = re.compile(
    rf"({_LEVEL}) +(\d\d-\d\d \d\d:\d\d(?::\d\d)?)(?:[.,]\d{{1,6}})? +\[?([\w./-]{{1,200}}):\d{{1,6}}\] ?", re.ASCII
)
_PLAIN = re.compile(rf"(?:\(([A-Za-z][\w =-]{{0,80}}) pid=(\d{{1,10}})\) )?{VLLM_PREFIX.pattern}", re.ASCII)
# A paste often loses its first character.
_PROCESS = re.compile(r"(?:\(|^)([A-Za-z][^()]{0,80}?) pid=(\d{1,10})(?:, ip=[^()]{1,50})?\)|\[(rank\d{1,5})\]:")
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:[ ]?(?:Z|UTC|[+-]\d\d:?\d\d))?"
# journalctl's short, short-full, short-monotonic and short-unix forms. rsyslog's own has microseconds and an offset.
_JOURNAL_TIME = (
    rf"[A-Z][a-z]{{2}}\ (?:[ \d]\d\ \d\d:\d\d:\d\d(?:\.\d+)?|{_DATE}(?:\ [A-Z+\d-]{{3,5}})?)|\[[\d .<>*]{{8,40}}\]"
    r"|\d{10}\.\d{6}|[\dT:-]{19}\.\d{6}[+-]\d\d:\d\d(?=\ \S+\ [a-z])"
)
_OUTER = re.compile(
    rf"""(?:
        \ {{0,8}}>(?:\ |$|(?=>))                                          # quoted in a reply
      | (?:{_DATE}|{_JOURNAL_TIME})\ (?:[\w.-]{{1,64}}\ )?[^\s:]{{1,80}}\[\d+\]:(?:\ |$)          # journald
      | (?:{_JOURNAL_TIME})\ \S{{1,64}}\ [^\s:]{{1,80}}:(?:\ |$)              # syslog
      | (?:\d{{13}}\t)?\[?{_DATE}\]?:?(?:[ \t]|$)                          # Grafana puts Unix time first
      | \[\ {{0,8}}\d{{1,9}}\.\d{{3,6}}\]\                                 # dmesg
      | (?:stdout|stderr)\ [FP](?:\ |$)
      | [A-Za-z][\w.-]{{0,80}}\ {{1,40}}\|(?:\ |$)                         # Compose
      | \[(?:pod/[^\]]{{1,200}}|rank\d{{1,5}}|default\d{{1,3}})\]:?\ ?
      | (?:\(|^)[A-Za-z][^()]{{0,80}}?\ pid=\d{{1,10}}(?:,\ ip=[^()]{{1,50}})?\)\ ?
      | \ {{2,8}}\|\ (?!.*\|\s*$)                                          # an exception group
      | \d{{1,4}}:\                                                       # srun --label
      | E\ {{3}}                                                          # pytest
    ){{0,8}}""",
    re.VERBOSE | re.ASCII,
)
_OTHER_LEVEL = re.compile(
    rf"[^\"'(]{{0,80}}?(?:(?<![\w=])(?<!NCCL )({_LEVEL}|WARN|FATAL)(?![\w=])|\[([IWE])\d{{3,4}} \d\d:)"
)
_LEVEL_NAMES = {"I": "INFO", "W": "WARNING", "WARN": "WARNING", "E": "ERROR", "FATAL": "CRITICAL"}
# The end of a frame or the start of an error: whatever holds one is a line of its own.
_NO_PREFIX = re.compile(r'\.py", line \d|[a-z]Error: ')
_REPEAT_NOTE = re.compile(r" \[repeated \d+x across cluster\].*")


def take_apart(text: str) -> Line:
    if " across cluster]" in text:
        text = _REPEAT_NOTE.sub("", text)
    if own := VLLM_PREFIX.search(text, 0, _HEAD):
        line = Line(text[own.end() :], text[: own.end()], level=own[1], stamp=own[2], origin=own[3])
    else:
        outer = _OUTER.match(text[:_HEAD])
        end = outer.end() if outer else 0
        line = Line(text[end:], text[:end])
        if level := _OTHER_LEVEL.match(line.text):
            name = level[1] or level[2]
            line.level = _LEVEL_NAMES.get(name, name)
    if "pid=" in line.prefix or "[rank" in line.prefix:
        # Ray and others wrap vLLM's processes: the innermost one with a pid wrote the line.
        for name, pid, rank in _PROCESS.findall(line.prefix):
            if pid:
                line.writer, line.pid = name, int(pid)
            else:
                line.writer = line.writer or rank
    return line


def take_apart_plain(text: str) -> Line | None:
    """The quick way, for a line that has vLLM's prefixes and no other."""
    match = _PLAIN.match(text)
    if match is None:
        return None
    writer, pid, level, stamp, origin = match.groups("")
    return Line(text[match.end() :], match[0], writer, int(pid) if pid else None, level, stamp, origin)


def has_outer_prefix(text: str) -> bool:
    outer = _OUTER.match(text)
    return outer is not None and len(outer[0].strip()) > 1


def split_run_together(text: str) -> list[str]:
    """Log lines that share one line: after a line that was left open, or in a paste that lost its line breaks."""
    starts, previous_end = [], 0
    for match in VLLM_PREFIX.finditer(text):
        start = match.start()
        window = max(previous_end, start - 120)
        process = text.rfind("(", window, start)
        if process >= 0 and _PROCESS.fullmatch(text[process:start].rstrip()):
            start = process
        if previous_end or start > _HEAD - 100 or _NO_PREFIX.search(text, 0, start):
            starts.append(start)
        previous_end = match.end()
    return [text[start:end] for start, end in zip([0, *starts], [*starts, len(text)], strict=True)]

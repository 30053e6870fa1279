"""When a line was written, by the stamp that the journal, Docker or vLLM gave it."""

import contextlib
import functools
import re
import time
from datetime import datetime, timezone
from typing import NamedTuple

from oomwatch.engine.logs.clock import STAMP, unix_time
from oomwatch.engine.logs.prefixes import VLLM_PREFIX

_HEAD_BYTES = 400
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# Compose's service, kubectl's pod or journalctl's weekday may come first.
_ZONED = re.compile(
    r"(?:[\w.-]+ +\| |\[pod/\S+\] |[A-Z][a-z]{2} )?(\d{4}-\d\d-\d\d[T ][\d:.]{8,18} ?(?:Z|UTC|[+-]\d\d:?\d\d)) "
)
_SHORT_UNIX = re.compile(r"(\d{10}\.\d{6}) ")
_SHORT = re.compile(rf"({'|'.join(_MONTHS)}) ([ \d]\d) (\d\d:\d\d:\d\d)")
_JOURNAL_JSON = re.compile(rb'"__REALTIME_TIMESTAMP" ?: ?"(\d{16})"')
_DOCKER_JSON = re.compile(rb'"time":"([^"]{20,40})"\}\s*$')


class Stamp(NamedTuple):
    """A stamp that isn't `exact` names no zone. It is read as UTC, so it is only good for comparing with its like."""

    time: float
    exact: bool

    def is_near(self, now: float, seconds: float) -> bool:
        """Without a zone, it may be this machine's time or, as in most containers, UTC."""
        offsets = (0,) if self.exact else (0, time.localtime(now).tm_gmtoff)
        return any(abs(self.time - offset - now) <= seconds for offset in offsets)


def stamp_of(line: bytes, now: float) -> Stamp | None:
    if line.startswith((b"{", b"data: {")):
        if journal := _JOURNAL_JSON.search(line):
            return Stamp(int(journal[1]) / 1e6, True)
        if (docker := _DOCKER_JSON.search(line)) and (at := unix_time(docker[1].decode("latin-1"))):
            return Stamp(at, True)
    head = line[:_HEAD_BYTES].decode("latin-1")
    if (zoned := _ZONED.match(head)) and (at := unix_time(zoned[1])):
        return Stamp(at, True)
    if unix := _SHORT_UNIX.match(head):
        return Stamp(float(unix[1]), True)
    if short := _SHORT.match(head):
        return _without_year(f"{_MONTHS.index(short[1]) + 1:02}-{int(short[2]):02} {short[3]}", int(now // 86400))
    # journalctl indents the later lines of one message.
    own = VLLM_PREFIX.search(head) if ".py:" in head and not head.startswith(" ") else None
    return _without_year(own[2], int(now // 86400)) if own else None


@functools.lru_cache(maxsize=16)
def _without_year(text: str, today: int) -> Stamp | None:
    """In the latest year in which it isn't in the future, in any zone."""
    limit, match = (today + 2) * 86400, STAMP.match(text)
    month, day, hour, minute, second = map(int, match.groups("0")) if match else (0,) * 5
    year = time.gmtime(limit).tm_year
    for each in (year, year - 1):
        with contextlib.suppress(ValueError):
            if (at := datetime(each, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp()) <= limit:
                return Stamp(at, False)
    return None

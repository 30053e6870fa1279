"""Times as logs print them. vLLM's own has no year and no zone, so it is good for differences only."""

import calendar
import functools
import re

YEAR_SECONDS = 366 * 86400
_LEAP_YEAR = 2000
_ITS_START = calendar.timegm((_LEAP_YEAR, 1, 1, 0, 0, 0))
STAMP = re.compile(r"(\d\d)-(\d\d)[ T](\d\d):(\d\d)(?::(\d\d))?", re.ASCII)
ISO_STAMP = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)[ T](\d\d):(\d\d):(\d\d)([.,]\d{1,9})?(?: ?(Z|UTC|[+-]\d\d:?\d\d)\b)?", re.ASCII
)


@functools.lru_cache(maxsize=64)
def clock_of(stamp: str | None) -> float | None:
    """Seconds since the start of a leap year."""
    match = STAMP.search(stamp or "")
    if match is None or not 1 <= int(match[1]) <= 12:
        return None
    return float(calendar.timegm((_LEAP_YEAR, *map(int, match.groups("0")))) - _ITS_START)


def elapsed(start: float | None, end: float | None) -> float | None:
    """From one clock reading to another, the short way round the year."""
    if start is None or end is None:
        return None
    return (end - start + YEAR_SECONDS / 2) % YEAR_SECONDS - YEAR_SECONDS / 2


def unix_time(text: str) -> float | None:
    """Of the first stamp in `text`, if it has a year and a zone."""
    match = ISO_STAMP.search(text)
    if not match or not match[8] or not 1 <= int(match[2]) <= 12 or int(match[1]) < 1970:
        return None
    zone = match[8].replace(":", "")
    offset = 0 if zone.isalpha() else int(f"{zone[0]}1") * (int(zone[1:3]) * 3600 + int(zone[3:]) * 60)
    fraction = float("0." + match[7][1:]) if match[7] else 0.0
    return calendar.timegm(tuple(map(int, match.groups()[:6]))) + fraction - offset

"""Times as Kubernetes writes them."""

import functools
import re
from datetime import datetime, timezone

NANOSECONDS = 10**9

TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.ASCII)


def parse_nanoseconds(text: object) -> int | None:
    """An RFC 3339 time. A float would merge log lines that are nanoseconds apart."""
    match = TIME.fullmatch(text) if isinstance(text, str) else None
    seconds = _whole_seconds(match[1], match[3]) if match else None
    if match is None or seconds is None:
        return None
    return seconds * NANOSECONDS + int((match[2] or "").ljust(9, "0"))


def parse_time(text: object) -> float | None:
    nanoseconds = parse_nanoseconds(text)
    # The kubelet gives the epoch as the start of a container that never ran.
    return nanoseconds / NANOSECONDS if nanoseconds and nanoseconds > 0 else None


def format_time(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


@functools.lru_cache(maxsize=16)
def _whole_seconds(local: str, zone: str) -> int | None:
    try:
        return int(datetime.fromisoformat(local + zone.replace("Z", "+00:00")).timestamp())
    except ValueError:
        return None

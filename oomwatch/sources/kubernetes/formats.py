"""Times as Kubernetes writes them."""

import contextlib
import re
from datetime import datetime

NANOSECONDS = 10**9

TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.ASCII)


def parse_nanoseconds(text: object) -> int | None:
    """An RFC 3339 time. A float would merge log lines that are nanoseconds apart."""
    if match := TIME.fullmatch(str(text)):
        with contextlib.suppress(ValueError):
            seconds = datetime.fromisoformat(match[1] + match[3].replace("Z", "+00:00")).timestamp()
            return int(seconds) * NANOSECONDS + int((match[2] or "").ljust(9, "0"))
    return None


def parse_time(text: object) -> float | None:
    nanoseconds = parse_nanoseconds(text)
    # The kubelet gives the epoch as the start of a container that never ran.
    return nanoseconds / NANOSECONDS if nanoseconds and nanoseconds > 0 else None

"""An error's words without those that differ between repeats of one failure, or between servers."""

import re

from oomwatch.fleet.workload import RANDOM_CHARACTER

_COMPARED_CHARACTERS = 200
_VARYING = re.compile(
    rf"""/tmp/[^\s'"]+                                                # temporary files and sockets
    | (?<![0-9a-z])[0-9a-f]{{8,}}(?:-[0-9a-f]{{4,12}}){{0,4}}(?![0-9a-z])   # UUIDs, and ids of requests and containers
    | (?:-{RANDOM_CHARACTER}{{7,10}})?-{RANDOM_CHARACTER}{{5}}\b            # the end of a pod's name
    | \b[0-9a-f]{{1,4}}(?::[0-9a-f]{{0,4}}){{2,7}}(?<!:)\b                  # IPv6 addresses
    | 0x[0-9a-f]+ | \d+
    """,
    re.VERBOSE,
)


def steady_words(message: str) -> str:
    # Cut last, so that a longer number doesn't move the cut.
    return _VARYING.sub("", message[: 10 * _COMPARED_CHARACTERS])[:_COMPARED_CHARACTERS]

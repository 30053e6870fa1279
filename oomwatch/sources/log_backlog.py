"""Which parts of a log that already exists are worth reading."""

import os

from oomwatch.records.units import GIB, MIB

# Every version logs "Initializing a[n] .. LLM engine (v..) with config" once per start.
START_MARK = b" LLM engine (v"
TAIL_BYTES = 4 * MIB
# Before the mark lie the version, the arguments and the previous run's end; after it, the memory figures.
BEFORE_START_BYTES, AFTER_START_BYTES = 1 * MIB, 3 * MIB
MAX_SEARCH_BYTES = 2 * GIB
BLOCK_BYTES = MIB // 4
MAX_LINE_BYTES = 64 * 1024


def gaps_to_skip(descriptor: int, size: int) -> list[tuple[int, int]]:
    """The ranges of whole lines to leave out: all but the last start-up and the end of the file."""
    if size <= TAIL_BYTES + BEFORE_START_BYTES + AFTER_START_BYTES:
        return []
    tail = size - TAIL_BYTES
    gaps = [(0, tail)]
    start = _last_start(descriptor, size)
    if start is not None:
        gaps = [(0, min(tail, start - BEFORE_START_BYTES)), (start + AFTER_START_BYTES, tail)]
    return [(_line_start(descriptor, first), _line_start(descriptor, last)) for first, last in gaps if first < last]


def _last_start(descriptor: int, size: int) -> int | None:
    for end in range(size, max(0, size - MAX_SEARCH_BYTES), -BLOCK_BYTES):
        begin = max(0, end - BLOCK_BYTES)
        found = os.pread(descriptor, end - begin + len(START_MARK), begin).rfind(START_MARK)
        if found >= 0:
            return begin + found
    return None


def _line_start(descriptor: int, offset: int) -> int:
    """The first start of a line from `offset` on."""
    if offset == 0:
        return 0
    return offset + max(0, os.pread(descriptor, MAX_LINE_BYTES, offset - 1).find(b"\n"))

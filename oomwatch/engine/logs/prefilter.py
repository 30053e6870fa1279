"""Finds the few lines of a block that are worth reading, without a step of Python for each line."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import accumulate

from oomwatch.engine.logs import dump, errors, lifecycle_lines, node_lines, startup, stats, waits

# Lines that are in no table: tracebacks and other errors, the driver's and sleep mode's, pastes, oomwatch's own output.
_OTHER_MARKS = (
    "rror:|rror(|rror,|ERROR|CRITICAL|Traceback|, line |xception|Interrupt|emory|OOM|xit code|NCCL WARN|NVRM: Xid"
    "|It took |profile run|vllm serve|vllm.entrypoints|docker run|export |LLM(|MiB |Container ID|probe,|confidence: "
    "|oomwatch_incident"
)
# Ordinary lines differ only in their numbers and ids. Without these characters, a block has few distinct lines.
_VARYING = b"0123456789abcdef"
_REQUEST = b"Received request"
_REQUEST_SKELETON = _REQUEST.translate(None, _VARYING)
_HEAD_BYTES = 400


def _needles(*tables: Iterable[str]) -> list[tuple[bytes, bytes]]:
    """Each mark that holds no other, with its skeleton."""
    marks = {mark.encode() for table in tables for mark in table}
    return [(mark, mark.translate(None, _VARYING)) for mark in marks if sum(each in mark for each in marks) == 1]


# Every line that a reader must see holds one of these, or closely follows a line that does.
_TABLES = (startup.START_MARKS, lifecycle_lines.SIGN_MARKS, errors.DEATH_MARKS, stats.WARNING_MARKS, dump.DUMP_MARKS)
_AS_PRINTED = _needles(*_TABLES, node_lines.NODE_MARKS, waits.WAIT_MARKS, _OTHER_MARKS.split("|"))
_SQUEEZED = _needles(errors.ERROR_WORDS)


def notable_starts(block: bytes) -> list[int]:
    """The offsets at which such lines start, in order. A logged request is never one, whatever its prompt says."""
    distinct = set(block.translate(None, _VARYING).split(b"\n"))
    skeleton = b"\n".join([line for line in distinct if _REQUEST_SKELETON not in line[:_HEAD_BYTES]])
    starts = set(_starts_with_any([needle for needle, shape in _AS_PRINTED if shape in skeleton], block))
    skeleton = skeleton.lower().translate(None, _VARYING + b" \t")
    if words := [word for word, shape in _SQUEEZED if shape in skeleton]:
        squeezed = block.lower().translate(None, b" \t")
        offsets = dict(
            zip(*(accumulate(map(len, BytesIO(text)), initial=0) for text in (squeezed, block)), strict=True)
        )
        starts.update(offsets[start] for start in _starts_with_any(words, squeezed))
    return sorted(start for start in starts if _REQUEST not in block[start : start + _HEAD_BYTES].partition(b"\n")[0])


def _starts_with_any(needles: list[bytes], block: bytes) -> Iterator[int]:
    for needle in needles:
        found = block.find(needle)
        while found >= 0:
            yield block.rfind(b"\n", 0, found) + 1
            found = block.find(needle, block.index(b"\n", found))

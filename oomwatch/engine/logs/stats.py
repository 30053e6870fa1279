"""The lines that a serving engine repeats: throughput, single steps, preemption warnings."""

import re
from collections.abc import Iterator

from oomwatch.engine.logs.client_lines import introduces_a_quote
from oomwatch.engine.logs.clock import STAMP, clock_of
from oomwatch.engine.logs.phrases import required_words
from oomwatch.records.machine import Workload
from oomwatch.records.run import StatsLine, Step

STATS_MARK = "Avg generation throughput: "
STEP_MARK = "Iteration("
_MAX_LINE_BYTES = 4000
_RATE = r"(\d{1,12}(?:\.\d{1,6})?)"
_STATS = re.compile(
    rf"(?:Avg prompt throughput: {_RATE} tokens/s, Avg generation throughput: {_RATE} tokens/s, [^%]{{0,200}}?)?"
    r"Running: (\d{1,9}) reqs, (?:Swapped: (\d{1,9}) reqs, )?(?:Waiting|Pending): (\d{1,9}) re(?:qs, "
    r"(?:[^%]{1,300}?, )??(?:Preemptions: (\d{1,9}), )?[A-Z]PU KV cache usage: (\d{1,3}(?:\.\d{1,6})?)%)?",
    re.ASCII,
)
_NEARLY_FULL = re.compile(rb"KV cache usage: (?:9\d|100)")
_OWN_STAMP = re.compile(rf"INFO\S{{0,12}} \S{{0,12}}?({STAMP.pattern})", re.ASCII)
_STEP = re.compile(
    r"Iteration\(\d+\): \d{1,9} context requests, (\d{1,9}) context tokens, \d+ generation requests, "
    rf"(\d{{1,9}}) generation tokens, iteration elapsed time: {_RATE} ms",
    re.ASCII,
)
_PREEMPTED = re.compile(r"is preempted (?:by|in) \S+ mode(?:.{0,600}total_num_cumulative_preemption=(\d{1,12}))?")
_NEVER_FITS = re.compile(r"Input prompt \(\d{1,9} tokens\)[^.]{0,60} exceeds the capacity of block_manager")
WARNING_MARKS = required_words([_PREEMPTED, _NEVER_FITS])


def read_stats(text: str) -> StatsLine | None:
    """`text` may still have its prefixes and envelope."""
    start = text.find("Avg prompt")
    match = _STATS.match(text, start) if start >= 0 else _STATS.search(text)
    if not match or introduces_a_quote(text[: match.start()]):
        return None
    prompt, generated, running, swapped, waiting, preemptions, usage = match.groups()
    start = match.start()
    own_stamp = _OWN_STAMP.search(text, 0, start)
    engine = text[start - 5 : start - 2] if text.endswith("Engine ", 0, max(0, start - 5)) else ""
    workload = Workload(
        int(running),
        int(waiting) + int(swapped or 0),
        float(usage) / 100 if usage else None,
        int(preemptions) if preemptions else None,
    )
    rates = (float(prompt), float(generated)) if prompt else (None, None)
    return StatsLine(clock_of(own_stamp[1] if own_stamp else text), rates[0], rates[1], workload, engine)


def could_show_pressure(block: bytes) -> bool:
    return b"Preemptions: " in block or _NEARLY_FULL.search(block) is not None


def read_step(text: str) -> Step | None:
    match = _STEP.search(text)
    if not match or introduces_a_quote(text[: match.start()]):
        return None
    return Step(int(match[1]), int(match[2]), float(match[3]) / 1000)


def read_preemption(text: str) -> int | None:
    """V0's warning: the count of preemptions so far, or 1 where the line was cut before it."""
    match = _PREEMPTED.search(text) if "is preempted " in text else None
    return int(match[1] or 1) if match else None


def says_prompt_exceeds_pool(text: str) -> bool:
    """V0's warning. Its count is of no use: with chunked prefill it is the first chunk's."""
    return _NEVER_FITS.match(text) is not None


def last_lines_with(mark: bytes, block: bytes, limit: int | None) -> Iterator[tuple[int, str]]:
    """The last `limit` lines of a block that hold `mark`, in order, each with its offset."""
    spans: list[tuple[int, int]] = []
    end = len(block)
    while len(spans) != limit and (found := block.rfind(mark, 0, end)) >= 0:
        end = block.rfind(b"\n", 0, found) + 1
        spans.append((end, min(block.find(b"\n", found), end + _MAX_LINE_BYTES)))
    for start, stop in reversed(spans):
        yield start, block[start:stop].decode("utf-8", "replace")

"""How a whole file was stored or pasted, judged from its first lines: their order, and wrapping."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from oomwatch.engine.logs import tracebacks
from oomwatch.engine.logs.blocks import MAX_LINE_BYTES
from oomwatch.engine.logs.clock import STAMP, clock_of, elapsed
from oomwatch.engine.logs.envelopes import EnvelopeDecoder, without_colour
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.pasted_command import is_in_typed_order
from oomwatch.engine.logs.prefixes import has_outer_prefix
from oomwatch.engine.logs.startup import read_startup
from oomwatch.records.vocabulary import STAGES

_SAMPLE_LINES = 1500
_MIN_WIDTH, _MAX_WIDTH = 40, 400
# One broken line alone proves nothing, unless it is as wide as one of these.
_USUAL_WIDTHS = (72, 79, 80, 100, 120)
_STARTS_A_LINE = re.compile(
    r"""\s*(?:$|File\ "|Traceback\ \(|[|+│╭╰][-=─ ]|(?:data:\ )?\{\ ?"[\w@]+"\ ?:.*\}$)
    |\{"(?:log|asctime|time|message)|\$\ |vllm\ serve[ ]|usage:\ \D|\^C|[\w./-]+:\ (?:error:|line\ \d+:)[ ]
    |\ {2,}(?:-\ |[\w.-]+:(?:\ |$))  # YAML
    |[A-Z][A-Za-z -]{1,18}:\ {2,}\S|(?:Containers|Volumes):$  # kubectl describe
    |Killed\s*$|(?:Bus\ error|Segmentation\ fault|Illegal\ instruction|Aborted)(?:\ \(core|\s*$)
    |\[[IWE]\d{3}|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)(?::|\ \d)|(?:\w+\.){0,8}[A-Z]\w+Error:[ ]""",
    re.VERBOSE,
)
_QUOTE = re.compile(r"^> (?:> ?)*")
_BACKSLASH = re.compile(rb"\\[ \t\r]*\n")
_JOINED_LINES = re.compile(rb"^(?:.*%s)+.*" % _BACKSLASH.pattern, re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Wrapping:
    width: int
    # Lines break between words, and the space is lost.
    at_spaces: bool


def first_clock(sample: bytes) -> float | None:
    return next((line.clock for line in _lines(sample) if line.clock is not None), None)


def is_newest_first(sample: bytes) -> bool:
    """Each pair of neighbours that has an order votes: stamps, the parts of a traceback, start-up stages."""
    lines = list(_lines(sample))
    clocks = [line.clock for line in lines if line.stamp] or [clock_of(line.any_stamp) for line in lines]
    if len(lines) >= _SAMPLE_LINES and len(set(clocks)) < 3:
        text = sample.decode("latin-1")
        clocks = [clock_of(match[0]) for line in text.split("\n") if (match := STAMP.search(line, 0, 200))]
    steps = [elapsed(before, after) or 0 for before, after in pairwise(clock for clock in clocks if clock is not None)]
    # A collector's times have fractions of a second, so they also order the lines of one traceback.
    steps += [after - before for before, after in pairwise(filter(None, (line.time for line in lines)))]
    readings = (read_startup(line.text) for line in lines if not line.stamp)
    stages = [STAGES.index(reading.stage) for reading in readings if reading and reading.stage]
    steps += [after - before for before, after in pairwise(stages)]
    parts = "".join(map(_part_of_traceback, lines))
    forward = sum(step > 0 for step in steps) + parts.count("HF") + parts.count("FE")
    # One vote, so that an error quoted between a command and a frame doesn't turn the whole paste round.
    forward += any(map(is_in_typed_order, _JOINED_LINES.findall(sample)))
    backward = sum(step < 0 for step in steps) + parts.count("FH") + parts.count("EF")
    return backward > 1.5 * forward


def reversed_lines(block: bytes) -> bytes:
    """Return the block's last line first. The lines of a command that was pasted beside the log keep their order."""

    def reverse(text: bytes) -> bytes:
        return b"\n".join(reversed(text.split(b"\n")))

    text = block.removesuffix(b"\n")
    if _BACKSLASH.search(text):
        text = _JOINED_LINES.sub(lambda lines: reverse(lines[0]) if is_in_typed_order(lines[0]) else lines[0], text)
    return reverse(text) + b"\n"


def find_wrapping(sample: bytes) -> Wrapping | None:
    lines = sample.decode("utf-8", "replace").replace("\r\n", "\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    broken = [(line, rest) for line, after in pairwise(lines) if (rest := _continuation(line, after)) is not None]
    lengths = Counter(len(line) for line, _ in broken if _MIN_WIDTH <= len(line) <= _MAX_WIDTH)
    if not lengths:
        return None
    widest = max(map(len, lines))
    width, times = lengths.most_common(1)[0]
    between_words = [line for line, rest in broken if _next_word_would_not_fit(line, rest, widest)]
    if widest <= _MAX_WIDTH and len(between_words) >= 2 and 0.7 * len(between_words) > lengths[widest]:
        return Wrapping(widest, at_spaces=True)
    usual = width == widest and width in _USUAL_WIDTHS
    longer = sum(len(line) > width for line in lines)
    return Wrapping(width, at_spaces=False) if longer <= times // 4 and (times > 1 or usual) else None


def unwrap(blocks: Iterable[bytes], wrapping: Wrapping) -> Iterator[bytes]:
    """Blank lines take the place of the joined ones, so that line numbers stay right."""
    parts: list[str] = []
    previous, size = "", 0
    for block in blocks:
        done = []
        for line in block.decode("utf-8", "replace").replace("\r\n", "\n").split("\n")[:-1]:
            rest = _continuation(previous, line) if parts and size < MAX_LINE_BYTES else None
            glue = None if rest is None else _glue(previous, rest, wrapping)
            if glue is None:
                done.append("".join(parts) + "\n" * len(parts))
                parts, size = [line], 0
            else:
                parts.append(f"{glue}{rest}")
            previous, size = line, size + len(line)
        yield "".join(done).encode()
    yield ("".join(parts) + "\n" * len(parts)).encode()


def _glue(line: str, rest: str, wrapping: Wrapping) -> str | None:
    """What stood where the line was broken. None if it wasn't."""
    if not wrapping.at_spaces:
        # Terminals drop a space at the end of a row.
        return {wrapping.width: "", wrapping.width - 1: " "}.get(len(line))
    if not _next_word_would_not_fit(line, rest, wrapping.width):
        return None
    word_was_split = len(line.rpartition(" ")[2]) + len(rest.partition(" ")[0]) > wrapping.width
    return "" if line.endswith((" ", "-")) or (word_was_split and len(line) == wrapping.width) else " "


def _next_word_would_not_fit(line: str, rest: str, width: int) -> bool:
    return not rest.startswith("  ") and len(line) + 1 + len(rest.partition(" ")[0]) >= width and line.strip() != ""


def _continuation(above: str, line: str) -> str | None:
    """The text of a line that could be the rest of the one above."""
    # Repeats of one message are equally long too.
    if line[:16] == above[:16] and line[:1].isalpha():
        return None
    rest = _QUOTE.sub("", line)
    plain = without_colour(rest[:_MAX_WIDTH])
    return None if _STARTS_A_LINE.match(plain) or has_outer_prefix(plain) else rest


def _lines(sample: bytes) -> Iterator[Line]:
    decoder = EnvelopeDecoder()
    for stored in sample.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]:
        # A record that holds many lines keeps their order, whatever the order of the records.
        yield from decoder.lines(stored[:4000])[:1]


def _part_of_traceback(line: Line) -> str:
    """Header, frame or error. V0 also prints an error's repr before its traceback, which tells no order."""
    if line.of_request:
        return ""
    if tracebacks.is_header(line.text):
        return "H"
    if tracebacks.frames_in(line.text):
        return "F"
    name = tracebacks.error_name(line.text)
    return "E" if name and f"{name}(" not in line.text else ""

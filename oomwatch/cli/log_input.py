"""Reads saved logs and pastes into runs."""

import contextlib
import os
import time
from itertools import pairwise

from oomwatch.engine.logs.blocks import MAX_LINE_BYTES
from oomwatch.engine.logs.clock import YEAR_SECONDS
from oomwatch.logs.parser import KEPT_RUNS, LogParser
from oomwatch.records.errors import UserError
from oomwatch.records.run import Run
from oomwatch.records.units import format_bytes
from oomwatch.sources.log_stream import LogStream, Progress

MAX_FILES = 64
_DAY_SECONDS = 86400
# Logs are rotated monthly at the least.
_LONGEST_GAP_SECONDS = 35 * _DAY_SECONDS
# What journalctl prints in place of a line that is long or holds control characters.
_JOURNAL_GAPS = (b" blob data]", b'"MESSAGE":null')
# The starts of gzip, xz, bzip2 and zstd data. `cat vllm.log*` puts them after plain lines.
_PACKED = (b"\x1f\x8b\x08", b"\xfd7zXZ", b"1AY&SY", b"\x28\xb5\x2f\xfd")


def read_runs(paths: list[str], progress: Progress = lambda *_: None) -> tuple[list[Run], list[str]]:
    """The runs, oldest first, and notes about the input. "-" is standard input."""
    paths = list(dict.fromkeys(paths))
    if len(paths) > MAX_FILES:
        raise UserError(f"{len(paths)} files are more than the {MAX_FILES} that explain can read together")
    parser, notes = LogParser(offline=True), []
    with contextlib.ExitStack() as stack:
        streams = [LogStream(path, stack, progress) for path in paths]
        ordered = _oldest_first(streams)
        for stream in ordered:
            notes += _read(stream, parser)
    parser.finish()
    runs = [*parser.take_finished(), parser.run]
    names = ", ".join(stream.name for stream in streams)
    if all(stream.is_empty for stream in streams):
        raise UserError(" ".join(notes))
    if not parser.saw_vllm and not any(_says_something(run) for run in runs):
        notes.append(f"Found nothing of vLLM in {names}. Pass the server's whole output, with its standard error.")
        if not parser.saw_related:
            raise UserError(" ".join(notes))
        return [Run()], notes
    if ordered != streams and len({run.launch.version for run in runs} - {None}) > 1:
        order = ", ".join(stream.name for stream in ordered)
        notes.append(f"The files were read oldest first: {order}. For another order, join them with cat.")
    if parser.dropped_runs:
        notes.append(f"Only the last {KEPT_RUNS + 1} of {parser.dropped_runs + len(runs):,} starts are explained.")
    if parser.dropped_failures:
        notes.append(f"{parser.dropped_failures:,} earlier incidents that weren't fatal are left out.")
    return runs, notes


def _read(stream: LogStream, parser: LogParser) -> list[str]:
    chunks, gaps, is_mixed = stream.chunks(), 0, False
    parser.begin_file(stream.name, stream.reversed_lines)
    for chunk in chunks:
        parser.feed(chunk)
        gaps += sum(map(chunk.count, _JOURNAL_GAPS))
        is_mixed |= not chunk.isascii() and any(mark in chunk for mark in _PACKED)
    parser.flush()
    notes = stream.notes
    if cut := stream.cut_lines + parser.cut_lines:
        lines = "1 line was" if cut == 1 else f"{cut:,} lines were"
        notes.append(f"In {stream.name}, {lines} longer than {format_bytes(MAX_LINE_BYTES)}. Both ends were kept.")
    if is_mixed:
        notes.append(f"Part of {stream.name} is a compressed archive, and wasn't read. Name each file separately.")
    if gaps:
        notes.append(f"journalctl left out {gaps:,} of the lines in {stream.name}. Export it again with --all.")
    if stream.is_empty and not notes:
        notes.append(f"{stream.name} is empty. After a restart, try kubectl logs --previous.")
    return notes


def _oldest_first(streams: list[LogStream]) -> list[LogStream]:
    """Files without vLLM's stamps, such as pastes, keep their places."""
    stamped = [each for each in streams if each.first_clock]
    ordered = iter(_by_stamps(stamped) or _by_age(stamped))
    return [next(ordered) if stream.first_clock else stream for stream in streams]


def _by_stamps(streams: list[LogStream]) -> list[LogStream] | None:
    """A stamp has no year, so stamps order only files that follow each other closely. They may span a new year."""
    ordered = sorted(streams, key=lambda each: each.first_clock or 0)
    clocks = [each.first_clock or 0 for each in ordered]
    gaps = [later - earlier for earlier, later in pairwise([clock - YEAR_SECONDS for clock in clocks[-1:]] + clocks)]
    if not gaps or sum(gap > _LONGEST_GAP_SECONDS for gap in gaps) != 1:
        return None
    first = gaps.index(max(gaps))
    return ordered[first:] + ordered[:first]


def _by_age(streams: list[LogStream]) -> list[LogStream]:
    """Files that were written or copied on one day stay in the order given."""
    now = time.time()
    written = {each: os.path.getmtime(each.name) if os.path.isfile(each.name) else now for each in streams}
    newest = max(written.values(), default=now)
    return sorted(streams, key=lambda each: -((newest - written[each]) // _DAY_SECONDS))


def _says_something(run: Run) -> bool:
    launch = run.launch
    failed = any(failure.kind != "other_error" for failure in run.failures)
    return failed or run.stage is not None or bool(run.stats or run.gpus or launch.argv or launch.flags)

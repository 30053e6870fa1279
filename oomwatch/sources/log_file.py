"""Follows vLLM's log file through rotation, truncation and deletion."""

import contextlib
import glob
import logging
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from oomwatch.records.observation import LogChunk
from oomwatch.records.units import format_bytes
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.log_backlog import gaps_to_skip
from oomwatch.sources.log_position import Position
from oomwatch.sources.source import Clock, Emit, Unavailable

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
CHUNK_BYTES = 128 * 1024
# A writer that never reopens its log goes on writing to the old file. But an open file keeps its disk space, so a
# deleted one is closed after this long without a line. That happens sooner if a newer file gets the lines now.
RELEASE_AFTER_SECONDS, RELEASE_REPLACED_AFTER_SECONDS = 3600, 60
MAX_OLD_FILES = 4


@dataclass(slots=True)
class OpenLog:
    descriptor: int
    identity: tuple[int, int]
    last_read: float
    position: Position = field(default_factory=Position)
    # The end of what it held when the daemon started, and of what an earlier daemon has read.
    backlog_end: int = 0
    seen_end: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)
    # Size and time of change when it was last read to its end.
    drained: tuple[int, int] | None = None


class LogFileSource:
    name: SourceName = "log"
    deadline_seconds = 4.0

    def __init__(self, path: Path | str, cursor: str | None, clock: Clock) -> None:
        self._path, self._clock = Path(path), clock
        self._resume = Position.from_cursor(cursor)
        # Oldest first.
        self._files: list[OpenLog] = []
        self._inside_line = False
        self._missing_since: float | None = None
        self._at_start: os.stat_result | None = None
        with contextlib.suppress(OSError):
            self._at_start = os.stat(path)

    def poll(self, emit: Emit) -> float:
        trouble = self._look_at_path()
        try:
            behind = self._read_next(emit)
        except OSError as error:
            raise Unavailable(f"can't read {self._path}: {error.strerror}") from None
        if behind:
            return 0
        self._release_old_files()
        if trouble:
            raise trouble
        return POLL_SECONDS

    def _look_at_path(self) -> Unavailable | None:
        """Open the file that has the name now, if it is a new one."""
        try:
            status = os.stat(self._path)
            self._missing_since = None
            if not stat.S_ISREG(status.st_mode):
                remedy = "Give --log a file or a pipe, and restart oomwatch."
                return Unavailable(f"{self._path} is not a regular file", remedy, retry_seconds=POLL_SECONDS)
            if all(file.identity != _identity(status) for file in self._files):
                self._adopt(self._open(self._path))
        except FileNotFoundError:
            if self._missing_since is None:
                self._missing_since = self._clock()
            if self._files and self._files[-1].last_read > self._missing_since:
                return None
            remedy = "Send vLLM's output there: vllm serve ... 2>&1 | tee -a FILE"
            return Unavailable(f"{self._path} doesn't exist", remedy, "waiting", POLL_SECONDS)
        except OSError as error:
            remedy = "Check the path, and that oomwatch's user may read it."
            return Unavailable(f"can't open {self._path}: {error.strerror}", remedy, retry_seconds=POLL_SECONDS)
        return None

    def _open(self, path: Path | str) -> OpenLog:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        return OpenLog(descriptor, _identity(os.fstat(descriptor)), self._clock())

    def _adopt(self, file: OpenLog) -> None:
        resume, self._resume = self._resume, Position()
        if resume.is_in(file.descriptor):
            file.seen_end = resume.offset
        elif rotated := self._find_rotated(resume):
            rotated.seen_end = resume.offset
            self._add(rotated, os.fstat(rotated.descriptor).st_size)
        at_start, self._at_start = self._at_start, None
        was_there = at_start is not None and _identity(at_start) == file.identity
        self._add(file, at_start.st_size if at_start and was_there else 0)

    def _add(self, file: OpenLog, backlog_end: int) -> None:
        self._files.append(file)
        file.backlog_end = max(backlog_end, file.seen_end)
        file.gaps = gaps_to_skip(file.descriptor, file.backlog_end)
        if skipped := sum(max(0, end - max(start, file.seen_end)) for start, end in file.gaps):
            logger.warning("skipped %s of the log's old lines; `oomwatch explain` reads them", format_bytes(skipped))

    def _find_rotated(self, position: Position) -> OpenLog | None:
        """The renamed or copied log that holds `position`: vllm.log.1, vllm-20260101.log and the like."""
        paths = glob.glob(glob.escape(str(self._path.with_suffix(""))) + "*")
        for path in (each for each in paths if each != str(self._path) and os.path.isfile(each)):
            with contextlib.suppress(OSError):
                file = self._open(path)
                if position.is_in(file.descriptor) and all(file.identity != known.identity for known in self._files):
                    return file
                os.close(file.descriptor)
        return None

    def _read_next(self, emit: Emit) -> bool:
        """Send one chunk of the oldest file that has one, and say whether more may be waiting."""
        # Newest first: whatever an old file got before a newer one's lines is then sure to be noticed.
        statuses = [os.fstat(file.descriptor) for file in reversed(self._files)][::-1]
        for file, status in zip(self._files, statuses, strict=True):
            if file.drained == (status.st_size, status.st_mtime_ns):
                continue
            if not self._read_chunk(file, status.st_size, emit):
                self._start_over(file, emit)
                return True
            if file.position.offset < status.st_size:
                return True
            file.drained = (status.st_size, status.st_mtime_ns)
        return False

    def _read_chunk(self, file: OpenLog, size: int, emit: Emit) -> bool:
        """False where the file no longer holds what was read before."""
        start = file.position.offset
        if file.gaps and start >= file.gaps[0][0]:
            start = file.gaps.pop(0)[1]
        if start == 0:
            start = _end_of_hole(file.descriptor, size)
        edges = [file.seen_end, file.backlog_end, *(first for first, _ in file.gaps)]
        end = min(size, start + CHUNK_BYTES, *(edge for edge in edges if edge > start))
        data = os.pread(file.descriptor, max(0, end - start), start)
        reached = Position.of(file.descriptor, start + len(data))
        # Checked after the read, so that a truncation in between can't go unnoticed.
        if size < start or not file.position.is_in(file.descriptor):
            return False
        file.position = reached
        if data := data.lstrip(b"\0"):
            file.last_read = self._clock()
            self._send(data, emit, backlog=start < file.backlog_end, seen=start < file.seen_end)
        return True

    def _start_over(self, file: OpenLog, emit: Emit) -> None:
        """After a truncation. The lines not read in time are in the copy, if one was made."""
        copy = self._find_rotated(file.position) if file.position.offset else None
        index = self._files.index(file)
        self._files[index] = OpenLog(file.descriptor, file.identity, file.last_read)
        if copy:
            file.descriptor, file.identity, file.drained = copy.descriptor, copy.identity, None
            self._files.insert(index, file)
        elif self._inside_line:
            self._send(b"\n", emit, backlog=False, seen=False)

    def _send(self, data: bytes, emit: Emit, *, backlog: bool, seen: bool) -> None:
        self._inside_line = not data.endswith(b"\n")
        cursor = None
        # While reading again what was seen, a cursor would move the mark backwards.
        for file in self._files:
            if file.position.offset:
                cursor = file.position.cursor if file.position.offset >= file.seen_end else None
        emit(LogChunk(self._clock(), data, backlog=backlog, seen=seen, cursor=cursor))

    def _release_old_files(self) -> None:
        old = self._files if self._missing_since is not None else self._files[:-1]
        for rank, file in enumerate(sorted(old, key=lambda file: -file.last_read)):
            newest = self._files[-1]
            replaced = newest is not file and newest.position.offset > 0 and newest.last_read >= file.last_read
            patience = RELEASE_REPLACED_AFTER_SECONDS if replaced else RELEASE_AFTER_SECONDS
            quiet = self._clock() - file.last_read > patience
            if rank >= MAX_OLD_FILES or (quiet and os.fstat(file.descriptor).st_nlink == 0):
                self._files.remove(file)
                os.close(file.descriptor)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _end_of_hole(descriptor: int, size: int) -> int:
    """A writer without O_APPEND keeps its offset through a truncation, and leaves a hole of that size."""
    try:
        return min(size, os.lseek(descriptor, 0, os.SEEK_DATA))
    except OSError:
        return 0

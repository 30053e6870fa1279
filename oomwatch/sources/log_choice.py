"""Which reader suits what `--log` names."""

import os
import re
import stat
from collections.abc import Callable

from oomwatch.records.errors import UserError
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.log_file import LogFileSource
from oomwatch.sources.log_pipe import LogPipeSource
from oomwatch.sources.log_writers import NamedPipe, OneWriter
from oomwatch.sources.source import Clock, Emit, Source

_DESCRIPTOR = re.compile(r"/proc/(\d+)(?:/task/\d+)?/fd/(\d+)")


def is_standard_input(log: str) -> bool:
    return _descriptor(log) == (os.getpid(), 0)


def check_log(log: str) -> None:
    """UserError unless it is a file, a pipe that is meant for us, or nothing yet."""
    mode, (pid, number) = _mode(log), _descriptor(log)
    if not mode or stat.S_ISREG(mode):
        return
    if pid == os.getpid() and number in (1, 2):
        raise UserError(f"{log} leads to oomwatch's own output, not to vLLM's; pipe vLLM's log into --log -")
    if stat.S_ISDIR(mode):
        raise UserError(f"--log needs a file or a pipe, and {log} is a directory")
    if pid not in (None, os.getpid()):
        raise UserError(f"{log} is another process's stream, and reading it would take lines away from its reader")
    if not (stat.S_ISFIFO(mode) or (pid and stat.S_ISSOCK(mode))):
        kind = "a terminal" if is_standard_input(log) and os.isatty(0) else "neither"
        example = "journalctl -f -n all -o short-iso -u vllm | oomwatch watch --log -"
        raise UserError(f"--log needs a file or a pipe, and {_name(log)} is {kind}; for example: {example}")


def is_empty_file(log: str) -> bool:
    """True also where there is nothing yet."""
    return _is_file(log) and not (_mode(log) and os.path.getsize(_path(log)))


class LogSource:
    """Follows a file, until the name turns out to be a pipe's."""

    name: SourceName = "log"
    deadline_seconds = LogFileSource.deadline_seconds

    def __init__(self, log: str, cursor: str | None, clock: Clock, on_drop: Callable[[float], None]) -> None:
        def piped() -> Source:
            pid, number = _descriptor(log)
            return LogPipeSource(OneWriter(number, _name(log)) if pid else NamedPipe(log), cursor, clock, on_drop)

        self._log, self._piped, self._is_missing = log, piped, not _mode(log)
        self._source = LogFileSource(_path(log), cursor, clock) if _is_file(log) else piped()

    def poll(self, emit: Emit) -> float:
        if self._is_missing and (mode := _mode(self._log)):
            self._is_missing = False
            if stat.S_ISFIFO(mode) and _descriptor(self._log)[0] is None:
                self._source = self._piped()
        return self._source.poll(emit)


def _is_file(log: str) -> bool:
    return not _mode(log) or stat.S_ISREG(_mode(log))


def _path(log: str) -> str:
    return "/dev/stdin" if log == "-" else log


def _name(log: str) -> str:
    return "standard input" if is_standard_input(log) else log


def _mode(log: str) -> int:
    """0 where there is nothing to see."""
    try:
        return os.stat(_path(log)).st_mode
    except OSError:
        return 0


def _descriptor(log: str) -> tuple[int | None, int]:
    """The process and its descriptor, where the path leads to one, as /dev/stdin and /dev/fd/63 do."""
    path = _path(log)
    # As many links as Linux follows.
    for _ in range(40):
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if match := _DESCRIPTOR.fullmatch(path):
            return int(match[1]), int(match[2])
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None, -1

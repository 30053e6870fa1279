"""Running vLLM: signals in, output and exit status out, orphans reaped."""

import contextlib
import functools
import json
import math
import os
import signal
import time
from collections.abc import Sequence

from oomwatch.records.units import MIB
from oomwatch.supervisor.channel import REFUSED, SERVER_FAILED, Kind
from oomwatch.supervisor.output import Outlet
from oomwatch.supervisor.signal_targets import descendants_to_signal, is_running
from oomwatch.supervisor.spawn import spawn
from oomwatch.supervisor.watcher import Watcher

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
SIGNALS = {*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD}
# `si_code` of a key press in the terminal.
SENT_BY_KERNEL = 0x80
LONGEST_RESTART_PAUSE_SECONDS = 300
DIAGNOSIS_SECONDS = 20
DESCENDANTS_STOP_SECONDS = 60
# The wait for a reader that takes nothing, and for the watcher once a stop was asked for. Docker kills after 10 s.
STALLED_READER_SECONDS, HURRIED_DIAGNOSIS_SECONDS = 2, 6
# What a stopping vLLM may print although nobody reads it.
SHUTDOWN_OUTPUT_BYTES = 8 * MIB


class Supervisor:
    def __init__(self, command: Sequence[str], settings: dict[str, object]) -> None:
        """Start the command. Where this raises, it has not started."""
        # Blocked, and taken one by one: that works for PID 1 too, and tells who sent each.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        self._command, self._settings = command, settings
        # One outlet where standard output and error go to one place, which keeps their order.
        self._outlets = (out := Outlet(1), out if os.path.sameopenfile(1, 2) else Outlet(2))
        self._watcher = Watcher(self._outlets)
        self._asked_to_stop = False
        self._descendants: list[int] = []
        self._status: int | None = None
        self._watcher_status: int | None = None
        self._restart_at: float | None = None
        self._restart_pause = 1
        # Python would otherwise hold back output that goes to a pipe, and lose it in a crash.
        env = {"PYTHONUNBUFFERED": "1", **os.environ}
        on_lines = functools.partial(self._watcher.send, Kind.OUTPUT)
        self._pid, self._pumps = spawn(command, env, self._outlets, on_lines=on_lines)

    def run(self) -> int:
        """Return the exit status for `oomwatch run`."""
        self._start_watcher()
        while self._status is None:
            self._await_signal(None if self._restart_at is None else self._restart_at - time.monotonic())
            if self._restart_at is not None and time.monotonic() >= self._restart_at:
                self._start_watcher()
        self._await_descendants()
        for outlet in self._outlets:
            outlet.make_room(math.inf)
        for pump in self._pumps:
            pump.drain()
        self._await_diagnosis(self._status)
        self._await_readers()
        if self._status == 0:
            return 1 if self._watcher_status == SERVER_FAILED else 0
        return self._status if self._status > 0 else 128 - self._status

    def _start_watcher(self) -> None:
        self._restart_at = None
        try:
            command = [os.fsencode(word).decode(errors="replace") for word in self._command]
            self._watcher.start({**self._settings, "pid": self._settings["pid"] or self._pid, "command": command})
        except (OSError, RuntimeError) as error:
            self._plan_restart(f"cannot start the watcher: {error}")

    def _plan_restart(self, why: str) -> None:
        text = f"oomwatch: {why}; vLLM goes on, and the watcher starts again in {self._restart_pause} s\n"
        self._outlets[1].write(text.encode(errors="replace"), own_line=True, wait=False)
        self._restart_at = time.monotonic() + self._restart_pause
        self._restart_pause = min(2 * self._restart_pause, LONGEST_RESTART_PAUSE_SECONDS)

    def _await_signal(self, seconds: float | None) -> bool:
        """Return whether somebody asked to stop."""
        received = signal.sigwaitinfo(SIGNALS) if seconds is None else signal.sigtimedwait(SIGNALS, max(0, seconds))
        if received is None or received.si_signo not in SIGNALS:
            return False
        if received.si_signo == signal.SIGCHLD:
            self._reap()
            return False
        if self._status is None:
            self._pass_on(received.si_signo, by_kernel=received.si_code == SENT_BY_KERNEL)
        self._asked_to_stop |= received.si_signo in STOP_SIGNALS
        return received.si_signo in STOP_SIGNALS

    def _pass_on(self, number: int, by_kernel: bool) -> None:
        receivers = [self._pid]
        if number in STOP_SIGNALS:
            self._watcher.send(Kind.STOP_REQUESTED)
            self._descendants = descendants_to_signal(self._pid, number)
            receivers += self._descendants
            for outlet in self._outlets:
                outlet.make_room(SHUTDOWN_OUTPUT_BYTES)
        by_key = by_kernel and number in (signal.SIGINT, signal.SIGQUIT)
        for pid in receivers:
            with contextlib.suppress(PermissionError, ProcessLookupError):
                # The terminal has signalled our whole group, but `timeout` and `setsid` leave that.
                if not by_key or os.getpgid(pid) != os.getpgrp():
                    os.kill(pid, number)

    def _await_descendants(self) -> None:
        """A script dies at once, and the vLLM that it started needs time. As PID 1, leaving would kill it."""
        deadline = time.monotonic() + DESCENDANTS_STOP_SECONDS
        while any(map(is_running, self._descendants)) and time.monotonic() < deadline:
            if self._await_signal(0.1):
                return

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child[0], os.waitstatus_to_exitcode(child[1])
                if pid == self._pid:
                    self._status = status
                elif pid == self._watcher.pid:
                    self._watcher.note_exit()
                    self._watcher_status = status
                    if self._status is None and status != REFUSED:
                        self._plan_restart(f"the watcher ended with status {status}")

    def _await_diagnosis(self, status: int) -> None:
        watcher = self._watcher
        if self._restart_at is not None:
            self._start_watcher()
        watcher.send(Kind.EXITED, json.dumps([self._pid, os.path.basename(self._command[0]), status]).encode())
        deadline = time.monotonic() + DIAGNOSIS_SECONDS
        while watcher.pid is not None and time.monotonic() < deadline:
            if self._asked_to_stop:
                deadline = min(deadline, time.monotonic() + HURRIED_DIAGNOSIS_SECONDS)
            self._await_signal(deadline - time.monotonic())
        if watcher.pid is not None:
            os.kill(watcher.pid, signal.SIGKILL)
        for pump in watcher.pumps:
            pump.drain(5)

    def _await_readers(self) -> None:
        """A slow reader is waited for while it reads on, unless a stop was asked for. `cat` wouldn't outlive PID 1."""
        before, deadline = 0, time.monotonic() + STALLED_READER_SECONDS
        while (unsent := sum(len(outlet.unsent) for outlet in self._outlets)) and time.monotonic() < deadline:
            if unsent != before and not self._asked_to_stop:
                before, deadline = unsent, time.monotonic() + STALLED_READER_SECONDS
            self._await_signal(0.01)
        for outlet in set(self._outlets):
            outlet.hand_over()

"""Running vLLM: signals in, output and exit status out, orphans reaped."""

import contextlib
import functools
import json
import os
import signal
import time
from collections.abc import Sequence

from oomwatch.supervisor.channel import REFUSED, SERVER_FAILED, Kind
from oomwatch.supervisor.output import Pump, open_outlets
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


class Supervisor:
    def __init__(self, command: Sequence[str], settings: dict[str, object]) -> None:
        self._command, self._settings = command, settings
        self._outlets = open_outlets()
        self._watcher = Watcher(self._outlets)
        self._pid = 0
        self._descendants: list[int] = []
        self._status: int | None = None
        self._watcher_status: int | None = None
        self._restart_at: float | None = None
        self._restart_pause = 1

    def run(self) -> int:
        """Return the exit status for `oomwatch run`."""
        # Blocked, and taken one by one: that works for PID 1 too, and tells who sent each.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            pumps = self._start_vllm()
        except (OSError, ValueError) as error:
            self._say(f"cannot run {self._command[0]!r}: {getattr(error, 'strerror', error)}")
            return 2
        self._start_watcher()
        while self._status is None:
            self._await_signal(None if self._restart_at is None else self._restart_at - time.monotonic())
            if self._restart_at is not None and time.monotonic() >= self._restart_at:
                self._start_watcher()
        self._await_descendants()
        self._drain(pumps)
        self._await_diagnosis(self._status)
        if self._status == 0:
            return 1 if self._watcher_status == SERVER_FAILED else 0
        return self._status if self._status > 0 else 128 - self._status

    def _start_vllm(self) -> list[Pump]:
        # Python would otherwise hold back output that goes to a pipe, and lose it in a crash.
        env = {"PYTHONUNBUFFERED": "1", **os.environ}
        on_lines = functools.partial(self._watcher.send, Kind.OUTPUT)
        self._pid, pumps = spawn(self._command, env, self._outlets, on_lines=on_lines)
        return pumps

    def _start_watcher(self) -> None:
        self._restart_at = None
        try:
            self._watcher.start({**self._settings, "pid": self._settings["pid"] or self._pid})
        except (OSError, RuntimeError) as error:
            self._plan_restart(f"cannot start the watcher: {error}")

    def _plan_restart(self, why: str) -> None:
        self._say(f"{why}; vLLM goes on, and the watcher starts again in {self._restart_pause} s")
        self._restart_at = time.monotonic() + self._restart_pause
        self._restart_pause = min(2 * self._restart_pause, LONGEST_RESTART_PAUSE_SECONDS)

    def _say(self, text: str) -> None:
        self._outlets[1].write(f"oomwatch: {text}\n".encode(errors="replace"), own_line=True)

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
        return received.si_signo in STOP_SIGNALS

    def _pass_on(self, number: int, by_kernel: bool) -> None:
        receivers = [self._pid]
        if number in STOP_SIGNALS:
            self._watcher.send(Kind.STOP_REQUESTED)
            self._descendants = descendants_to_signal(self._pid, number)
            receivers += self._descendants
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

    def _drain(self, pumps: list[Pump]) -> None:
        """A slow reader is waited for, as vLLM itself would have, unless somebody asks to stop."""
        for pump in pumps:
            while not pump.drain(0.1):
                if self._await_signal(0):
                    return

    def _await_diagnosis(self, status: int) -> None:
        watcher = self._watcher
        if self._restart_at is not None:
            self._start_watcher()
        watcher.send(Kind.EXITED, json.dumps([self._pid, os.path.basename(self._command[0]), status]).encode())
        deadline = time.monotonic() + DIAGNOSIS_SECONDS
        while watcher.pid is not None and time.monotonic() < deadline:
            if self._await_signal(deadline - time.monotonic()):
                deadline = min(deadline, time.monotonic() + 3)
        if watcher.pid is not None:
            os.kill(watcher.pid, signal.SIGKILL)
        for pump in watcher.pumps:
            pump.drain(5)
